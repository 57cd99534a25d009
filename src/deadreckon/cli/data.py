"""deadreckon data info, data collect and data convert"""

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
from deadreckon.config.settings import ENCODER, ENVIRONMENT
from deadreckon.errors import InputError, require, unknown
from deadreckon.types import Record
from deadreckon.wording import number, printable, typed

if TYPE_CHECKING:
    from deadreckon.envs.episodes import Episodes
    from deadreckon.envs.making import EnvSource

_USAGE = """\
usage: deadreckon data info PATH [--json]
       deadreckon data collect SOURCE --out PATH [--episodes N] [--format lerobot]
       deadreckon data convert SOURCE PATH [--format lerobot]

  info     Describe a data set, and check that it can be read
  collect  Record a scripted expert or a trained policy
  convert  Write a data set as HDF5 or LeRobot, and rebuild a raw robosuite file's observations"""
_OUT = "a new HDF5 file, or a new folder for --format lerobot"
_LISTED = 10


def main(arguments: list[str]) -> None:
    commands = {"info": _info, "collect": _collect, "convert": _convert}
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
        "endings": Counter(name for each in found for name, flag in each.ending.items() if flag),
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
    parser.add_argument("--out", type=Path, help=_OUT)
    parser.add_argument("--episodes", type=count, default=50, help="default: 50")
    parser.add_argument("--seed", type=int, default=0, help="picks the starts")
    parser.add_argument("--env", help="where a run's policy is to act; default: where it trained")
    parser.add_argument("--instruction", help="to follow and record; default: the environment's")
    parser.add_argument("--failures", action="store_true", help="keep episodes that failed too")
    parser.add_argument("--sample", action="store_true", help="let a policy draw its actions")
    parser.add_argument("--limit", type=count, default=10_000, help="the most steps in an episode")
    parser.add_trust()
    _add_output(parser)
    options = parser.read(arguments)
    suffix = ".hdf5" if options.format == "hdf5" else ""
    out = _checked(options.out or Path(files.safe_name(options.source) + suffix), options)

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
        demos.write(
            out,
            (episode | extra for episode in episodes),
            format=options.format,
            env=name,
            fps=env.metadata.get("render_fps") if options.fps is None else options.fps,
            overwrite=options.overwrite,
        )
    learner = "iql" if options.failures else "diffusion-policy"  # Failures are not to be imitated.
    _report(f"Recorded {options.episodes} episodes of {printable(name)}.", out, learner)


def _convert(arguments: list[str]) -> None:
    parser = Parser("data convert")
    parser.add_argument(
        "source", type=Path, help="demonstrations in any format, or a run with a replay"
    )
    parser.add_argument("out", type=Path, help=_OUT)
    why = "to draw for a raw robosuite file, such as agentview robot0_eye_in_hand"
    parser.add_argument("--cameras", nargs="+", default=[], metavar="NAME", help=why)
    size, why = ("HEIGHT", "WIDTH"), "of those cameras; default: 84 84"
    parser.add_argument("--size", nargs=2, type=count, default=[84, 84], metavar=size, help=why)
    _add_output(parser)
    options = parser.read(arguments)
    out = _checked(options.out, options)

    from deadreckon.data import demos
    from deadreckon.data.demos.rebuilding import rebuilt
    from deadreckon.data.demos.recorded_env import env_args

    found = demos.read(options.source, warn=False)
    for note in found.notes:
        if "deadreckon data convert" not in note:
            print(printable(note), file=sys.stderr)
    env, *others = map(env_args, {episode.source for episode in found})
    with contextlib.redirect_stdout(sys.stderr):
        demos.write(
            out,
            rebuilt(found, dict.fromkeys(options.cameras, options.size)),
            format=options.format,
            env=env if env and all(other == env for other in others) else "",
            fps=options.fps,
            overwrite=True,  # So that half a copy never passes for the whole.
        )
    _report(f"Converted {len(found)} episodes of {typed(options.source)}.", out)


def _add_output(parser: Parser) -> None:
    why = "robomimic's HDF5 layout, which is the default, or LeRobot v3 with video"
    parser.add_argument("--format", choices=["hdf5", "lerobot"], default="hdf5", help=why)
    parser.add_argument("--fps", type=float, help="the frame rate to state; default: the source's")
    why = "replace an existing data set, once the new one is whole"
    parser.add_argument("--overwrite", action="store_true", help=why)


def _checked(out: Path, options: argparse.Namespace) -> Path:
    """Before any slow work."""
    from deadreckon.data.demos.writing import check_destination

    if options.format == "hdf5" and out.suffix.lower() not in (".hdf5", ".h5"):
        raise InputError(f"For HDF5, end {out} in .hdf5. For a folder, add --format lerobot.")
    require("h5py" if options.format == "hdf5" else "pyarrow", "data")
    check_destination(out := out.expanduser(), options.format, options.overwrite)
    return out


def _report(done: str, out: Path, agent: str = "diffusion-policy") -> None:
    print(f"{done}\n\nData  {typed(out)}")
    print(f"Next  deadreckon train {agent} --data {typed(out)}")


def _policy(
    folder: Path, options: argparse.Namespace
) -> tuple[Callable[["Episodes"], object], str, "EnvSource"]:
    """How a run's policy acts, and the name and the source of the environment for it."""
    from deadreckon.agents.catalogue import open_policy
    from deadreckon.config.imitation import SingleTaskConfig
    from deadreckon.config.training import RLConfig
    from deadreckon.imitation import corpus
    from deadreckon.train.environment import maker_for

    env, instruction = options.env, options.instruction
    using = [ENCODER] if env else [ENCODER, ENVIRONMENT]
    saved = open_policy(folder, trust=options.trust, using=using)
    if "teams" in saved.spec or saved.config.plans_with_rules:
        raise InputError(
            f"A data set holds one agent's observations, and the policy in {folder} acts "
            + ("for several agents." if "teams" in saved.spec else "on its game's own states.")
        )
    actor = saved.recipe.deploy(saved.sampling(options.sample), seed=options.seed)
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
    if isinstance(saved.config, SingleTaskConfig) and not options.env:
        return act, env, corpus.maker_for(saved.config) or env
    return act, env, env
