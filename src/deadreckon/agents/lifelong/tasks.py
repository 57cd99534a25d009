"""The tasks of a run, in their order: from a suite's experts, or from the user's data."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median_low

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.data import demos
from deadreckon.data.splitting import split
from deadreckon.errors import InputError
from deadreckon.imitation import datasets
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
    if not config.data:
        names = config.env or SUITES[config.suite]
        envs: Sequence[str | None] = [names[number] for number in _order(config, len(names))]
        groups = [(env, _shown(env, config.demonstrations)) for env in envs if env]
        inputs = datasets.choose_inputs(
            [episode for _, group in groups for episode in group], config.inputs
        )
    else:
        episodes = datasets.read_all(config.data)
        inputs = datasets.choose_inputs(episodes, config.inputs)
        groups = _grouped(datasets.complete(episodes, ["action", *inputs]), config)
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
    return datasets.digest(part for t in tasks for part in (t.train, t.validation, t.test))


def _order(config: LifelongConfig, count: int) -> list[int]:
    order = list(config.order or range(count))
    if max(order) >= count:
        raise InputError(f"The order names task {max(order)}, and the tasks are 0 to {count - 1}.")
    if config.order_seed is not None:
        generator(config.order_seed, "order").shuffle(order)
    return order[: config.tasks]


def _shown(env: str, count: int | None) -> list[demos.Episode]:
    usual = 2_000 if env.startswith("BabyAI/") else 50
    return [*datasets.expert_demonstrations(env, count or usual)]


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
