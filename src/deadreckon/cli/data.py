"""deadreckon data info PATH, and deadreckon data collect SOURCE"""

import argparse
import contextlib
import json
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from deadreckon import files
from deadreckon.cli.parsing import Parser, count
from deadreckon.cli.wording import number, printable, typed
from deadreckon.config.settings import ENCODER, ENVIRONMENT
from deadreckon.errors import InputError, require, unknown
from deadreckon.types import Record

if TYPE_CHECKING:
    from deadreckon.envs.episodes import Episodes
    from deadreckon.envs.making import EnvSource

_USAGE = """\
usage: deadreckon data info PATH [--json]
       deadreckon data collect SOURCE --out FILE.hdf5 [--episodes N]

  info     Describe a data set, and check that it can be read
  collect  Record a scripted expert or a trained policy"""
_LISTED = 10


def main(arguments: list[str]) -> None:
    commands = {"info": _info, "collect": _collect}
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_USAGE)
    elif arguments[0] in commands:
        commands[arguments[0]](arguments[1:])
    else:
        raise unknown("data command", arguments[0], commands)


def _info(arguments: list[str]) -> None:
    parser = Parser("data info")
    parser.add_argument("path", type=Path, help="demonstrations or procedures, in any format")
    parser.add_json()
    options = parser.read(arguments)

    from deadreckon.data import procedures

    path = options.path.expanduser()
    facts = procedures.describe(path) if procedures.recognises(path) else _describe(path)
    if options.json:
        print(json.dumps(facts))
        return
    for name, value in facts.items():
        lines = [printable(line) for line in _lines(value)]
        if len(lines) > _LISTED and name not in ("fields", "notes"):
            lines[_LISTED:] = [f"and {len(lines) - _LISTED} more"]
        for row, line in enumerate(lines):
            print(f"{'' if row else name.replace('_', ' ').capitalize():<13} {line}")


def _describe(path: Path) -> Record:
    from deadreckon.data import demos

    found = demos.read(path, warn=False)
    found.check()
    lengths = [len(episode) for episode in found]
    return {
        "format": found.format,
        "episodes": len(found),
        "steps": found.steps,
        "length": {"shortest": min(lengths), "longest": max(lengths)},
        "fps": sorted({episode.fps for episode in found if episode.fps}),
        "fields": {
            name: {"shape": field.shape, "dtype": field.dtype, "episodes": len(found.having(name))}
            for name, field in found.fields.items()
        },
        "cameras": found.cameras,
        "instructions": Counter(t for each in found for t in dict.fromkeys(each.instructions) if t),
        "splits": Counter(split for episode in found for split in episode.splits),
        "notes": found.notes,
    }


def _lines(value: object) -> list[str]:
    if isinstance(value, dict):
        return [f"{key}: {_phrase(item)}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_phrase(item) for item in value]
    return [] if value is None else [_phrase(value)]


def _phrase(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_phrase(item)}" for key, item in value.items())
    return str(list(value)) if isinstance(value, tuple) else number(value)


def _collect(arguments: list[str]) -> None:
    parser = Parser("data collect")
    parser.add_argument(
        "source",
        help="MetaWorld/TASK or BabyAI/LEVEL (add -pixels for images), module:id of an "
        "environment with an expert_action() method, or a run's folder",
    )
    parser.add_argument("--out", type=Path, help="a new HDF5 file, in robomimic's layout")
    parser.add_argument("--episodes", type=count, default=50, help="default: 50")
    parser.add_argument("--seed", type=int, default=0, help="picks the starts")
    parser.add_argument("--env", help="where a run's policy is to act; default: where it trained")
    parser.add_argument("--instruction", help="to follow and record; default: the environment's")
    parser.add_argument("--failures", action="store_true", help="keep episodes that failed too")
    parser.add_argument("--limit", type=count, default=10_000, help="the most steps in an episode")
    parser.add_trust()
    options = parser.read(arguments)
    out = options.out or Path(f"{files.safe_name(options.source)}.hdf5")
    if out.exists():
        raise InputError(f"{out} exists, and is left as it is. Choose another --out.")
    if out.suffix.lower() not in (".hdf5", ".h5"):
        raise InputError(f"Demonstrations are written as HDF5, so end {out} in .hdf5.")
    require("h5py", "data")

    from deadreckon.data import demos
    from deadreckon.envs.experts import expert_of, record
    from deadreckon.envs.making import make_env

    act, name, source = None, options.source, options.source
    if Path(name).exists():
        act, name, source = _policy(Path(name), options)
    elif options.env:
        raise InputError(f"--env goes with a run's folder, and {name} does not exist.")
    with contextlib.redirect_stdout(sys.stderr), make_env(source) as env:
        episodes = record(
            env,
            act or expert_of(env, name),
            options.episodes,
            seed=options.seed,
            limit=options.limit,
            failures=options.failures,
        )
        extra = {"instruction": options.instruction} if options.instruction else {}
        fps = env.metadata.get("render_fps")
        demos.write(out, (episode | extra for episode in episodes), env=name, fps=fps)
    print(f"Recorded {options.episodes} episodes of {printable(name)}.\n")
    print(f"File  {typed(out)}\nNext  deadreckon train diffusion-policy --data {typed(out)}")


def _policy(
    folder: Path, options: argparse.Namespace
) -> tuple[Callable[["Episodes"], object], str, "EnvSource"]:
    """How a run's policy acts, and the name and the source of the environment for it."""
    from deadreckon.agents.catalogue import open_policy
    from deadreckon.agents.cloning import corpus
    from deadreckon.agents.cloning.config import CloningConfig
    from deadreckon.config.training import RLConfig
    from deadreckon.train.environment import maker_for

    env, instruction = options.env, options.instruction
    using = [ENCODER] if env else [ENCODER, ENVIRONMENT]
    saved = open_policy(folder, trust=options.trust, using=using)
    actor = saved.recipe.deploy(saved, seed=options.seed)
    env = env or getattr(saved.config, "env", None)
    if isinstance(env, tuple) and len(set(env)) == 1:
        env = env[0]
    if not isinstance(env, str) or not hasattr(actor, "act"):
        raise InputError(f"Say with --env where the {saved.agent} policy in {folder} is to act.")

    def act(episode: "Episodes") -> object:
        if episode.length == 0:
            actor.reset()
        asked = instruction or episode.instruction
        return actor.act(episode.observation, legal=episode.legal, instruction=asked)

    if isinstance(saved.config, RLConfig) and not options.env:
        return act, env, maker_for(saved.config)
    if isinstance(saved.config, CloningConfig) and not options.env:
        return act, env, corpus.maker_for(saved.config) or env
    return act, env, env
