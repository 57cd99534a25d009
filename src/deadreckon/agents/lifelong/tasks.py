"""The tasks of a run, in their order: from a suite's experts, or from the user's data."""

import contextlib
import dataclasses
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median_low

import filelock

from deadreckon import files
from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.data import demos
from deadreckon.data.splitting import split
from deadreckon.envs.experts import expert_of, make_task, record
from deadreckon.errors import InputError, require, unknown
from deadreckon.run.config import config_hash
from deadreckon.runtime.seeds import generator

_CW10 = (
    "hammer push-wall faucet-close push-back stick-pull handle-press-side push shelf-place "
    "window-close peg-unplug-side"
)
SUITES = {
    "cw10": [f"MetaWorld/{task}" for task in _CW10.split()],
    "babyai": [
        f"BabyAI/{level}" for level in ("GoToRedBall", "GoToLocal", "PickupLoc", "OpenDoor")
    ],
}
_SHARES = 0.8, 0.1, 0.1  # Of episodes, for training, validation and test, with no environment.
_log = logging.getLogger("deadreckon")

_Groups = list[tuple[str, list[demos.Episode]]]


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    env: str | None
    train: Sequence[demos.Episode]  # Shuffled, so that the first few are a fair sample.
    validation: Sequence[demos.Episode] = ()
    test: Sequence[demos.Episode] = ()

    def instruction(self, episode: demos.Episode) -> str:
        return (episode.instruction or "").strip() or self.name


def load_tasks(config: LifelongConfig) -> tuple[list[Task], list[str]]:
    """The tasks, and the observation fields that the policy is to use."""
    require("h5py", "data")
    if not config.data:
        names = config.env or SUITES[config.suite]
        envs: Sequence[str | None] = [names[number] for number in _order(config, len(names))]
        groups = [(env, list(_shown(env, config.demonstrations))) for env in envs if env]
        inputs = _inputs([episode for _, group in groups for episode in group], config.inputs)
    else:
        episodes = _distinct([episode for path in config.data for episode in demos.read(path)])
        inputs = _inputs(episodes, config.inputs)
        groups = _grouped(_usable(episodes, inputs), config)
        given: Sequence[str | None] = config.env or [None]
        if len(given) not in (1, len(groups)):
            raise InputError(
                f"There are {len(given)} environments for {len(groups)} tasks "
                f"({', '.join(repr(name) for name, _ in groups)}). Give one, or one for each."
            )
        order = _order(config, len(groups))
        groups, envs = [groups[n] for n in order], [given[n % len(given)] for n in order]
        for _, group in groups:
            demos.Demonstrations("", group).check([*inputs, "action"])
        for name, group in groups if config.env else ():
            if (usual := median_low(map(len, group))) > config.episode_limit:
                _log.warning(
                    "Demonstrations of %r usually take %d steps, and the policy fails after %d. "
                    "Raise --episode-limit.",
                    name,
                    usual,
                    config.episode_limit,
                )
    return [_task(*group, env, config) for group, env in zip(groups, envs, strict=True)], inputs


def split_digest(tasks: Sequence[Task]) -> str:
    """A digest of which episodes each task trains on, validates on and is tested on."""
    parts = [part for task in tasks for part in (task.train, task.validation, task.test)]
    return config_hash({"parts": [[[each.name, len(each)] for each in part] for part in parts]})


def _distinct(episodes: list[demos.Episode]) -> list[demos.Episode]:
    """Each only once, however many paths lead to it: a second copy could land in the test set."""
    places = {source: source.resolve() for source in {episode.source for episode in episodes}}
    kept: dict[tuple[Path, str], demos.Episode] = {}
    for episode in episodes:
        kept.setdefault((places[episode.source], episode.name), episode)
    if repeats := len(episodes) - len(kept):
        _log.warning("--data names %d episodes more than once. Each is used once.", repeats)
    return list(kept.values())


def _order(config: LifelongConfig, count: int) -> list[int]:
    order = list(config.order or range(count))
    if max(order) >= count:
        raise InputError(f"The order names task {max(order)}, and the tasks are 0 to {count - 1}.")
    if config.order_seed is not None:
        generator(config.order_seed, "order").shuffle(order)
    return order[: config.tasks]


def _shown(name: str, count: int | None) -> demos.Demonstrations:
    """The expert's demonstrations, the same for every seed. Built-in tasks' are collected once."""
    count = count or (2_000 if name.startswith("BabyAI/") else 50)
    if not name.startswith(("MetaWorld/", "BabyAI/")):
        raise InputError(
            f"Without --data, --env takes MetaWorld/TASK or BabyAI/LEVEL, and not {name!r}. "
            "Record yours with 'deadreckon data collect', and add the file as --data."
        )
    path = files.cache_folder("demonstrations") / f"{files.safe_name(name)}-{count}.hdf5"
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        with contextlib.suppress(InputError):  # It is absent or damaged, and can be made again.
            return demos.read(path)
        with make_task(name) as env:
            _log.warning("Collecting %d demonstrations of %s into %s.", count, name, path.parent)
            demos.write(path, record(env, expert_of(env, name), count, seed=0), env=name)
        return demos.read(path)


def _inputs(episodes: list[demos.Episode], asked: Sequence[str]) -> list[str]:
    """Those asked for, or else every field that at least half of the episodes have."""
    everything = demos.Demonstrations("", episodes)
    present = [name for name in everything.fields if name not in ("action", "reward")]
    for name in asked:
        if name not in present:
            raise unknown("input", name, present)
    common = [name for name in present if 2 * len(everything.having(name)) >= len(episodes)]
    if not (asked or common):
        raise InputError(f"The episodes have no observation in common. They have {present}.")
    return list(dict.fromkeys(asked)) or common


def _usable(episodes: list[demos.Episode], inputs: list[str]) -> list[demos.Episode]:
    for name in ("action", *inputs):
        kept = [episode for episode in episodes if name in episode.columns]
        if not kept:
            raise InputError(f"No usable episode of {episodes[0].source} has the field {name!r}.")
        if lacking := len(episodes) - len(kept):
            _log.warning(
                "Leaving out %d of %d episodes, which lack %r.", lacking, len(episodes), name
            )
        episodes = kept
    return episodes


def _grouped(episodes: list[demos.Episode], config: LifelongConfig) -> _Groups:
    sources: dict[Path, list[demos.Episode]] = defaultdict(list)
    told: dict[str, list[demos.Episode]] = defaultdict(list)
    for episode in episodes:
        sources[episode.source].append(episode)
        told[episode.instruction or episode.source.absolute().stem].append(episode)
    enough = min(map(len, told.values())) >= len(_SHARES)
    if config.task_by == "instruction" or (
        config.task_by == "auto" and len(sources) == 1 and enough
    ):
        return list(told.items())
    groups = []
    for source, group in sources.items():
        said = {episode.instruction for episode in group}
        groups.append(((len(said) == 1 and said.pop()) or source.absolute().stem, group))
    if len({name for name, _ in groups}) < len(groups):  # Such as lift/demo.hdf5, can/demo.hdf5.
        return [(str(source), group) for source, group in sources.items()]
    return groups


def _task(
    name: str, episodes: list[demos.Episode], env: str | None, config: LifelongConfig
) -> Task:
    parts = [episodes]
    if env is None:
        if len(episodes) < len(_SHARES):
            raise InputError(
                f"The task {name!r} has {len(episodes)} episodes. With no --env it needs three: "
                "to train on, to validate and to test."
            )
        parts = [[episodes[i] for i in part] for part in split(episodes, _SHARES, seed=config.seed)]
    shuffled = generator(config.seed, "episodes").permutation(len(parts[0]))
    return Task(name, env, [parts[0][i] for i in shuffled[: config.demonstrations]], *parts[1:])
