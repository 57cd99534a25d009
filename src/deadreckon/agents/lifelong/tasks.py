"""The tasks of a run, in their order: from a suite's experts, or from the user's data."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median_low

from deadreckon.agents.lifelong import libero
from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.compat.demonstrations import as_known, reads_as_stored
from deadreckon.config.settings import check_ranges
from deadreckon.data.demos import Demonstrations, Episode
from deadreckon.envs import libero_suites
from deadreckon.errors import InputError
from deadreckon.imitation import datasets, renaming, splits
from deadreckon.imitation.inputs import choose_inputs
from deadreckon.runtime.seeds import generator

_CW10 = (
    "hammer push-wall faucet-close push-back stick-pull handle-press-side push shelf-place "
    "window-close peg-unplug-side"
)
_BABYAI = "GoToRedBall GoToLocal PickupLoc OpenDoor"
SUITES = {
    "cw10": [f"MetaWorld/{task}" for task in _CW10.split()],
    "babyai": [f"BabyAI/{level}" for level in _BABYAI.split()],
}
_SHARES = 0.8, 0.1, 0.1  # Of episodes, for training, validation and test, with no environment.
_LIBERO_EPOCHS = 50
_log = logging.getLogger("deadreckon")


@dataclasses.dataclass(frozen=True)
class Task(datasets.Splits):
    """Its training episodes are shuffled, so that the first few are a fair sample."""

    name: str
    env: str | None

    def instructions(self, episode: Episode) -> list[str]:
        """For each step."""
        return [(text or "").strip() or self.name for text in episode.instructions]


def environments(config: LifelongConfig) -> Sequence[str]:
    """Those that a run's tasks may be in."""
    if config.libero:
        return [task.env for task in libero_suites.tasks(config.libero)]
    return config.env or SUITES[config.suite]


def usual_steps(config: LifelongConfig) -> int:
    """The length of a new run. For a LIBERO suite, that is 50 epochs of its demonstrations."""
    if not config.libero:
        return config.steps
    check_ranges(config)
    config.check()
    windows = sum(len(episode) for task in _libero_tasks(config) for episode in task.train)
    return -(-_LIBERO_EPOCHS * windows // config.batch_size)


def load_tasks(config: LifelongConfig) -> tuple[list[Task], list[str]]:
    """The tasks, and the observation fields that the policy is to use."""
    if config.libero:
        tasks = _libero_tasks(config)
        episodes = [episode for task in tasks for episode in task.train]
        inputs = choose_inputs(episodes, config.inputs)
        Demonstrations("", episodes).check([*inputs, "action"])
        return tasks, inputs

    if not config.data:
        names = environments(config)
        groups = [(names[n], _collect(names[n], config)) for n in _order(config, len(names))]
        episodes = [episode for _, group in groups for episode in group]
        inputs = choose_inputs(episodes, config.inputs, everything=True)  # An environment's own.
        return [_task(env, group, env, config) for env, group in groups], inputs

    episodes = datasets.read_all(config.data)
    episodes = as_known(config, episodes)
    episodes = renaming.renamed(episodes, config.rename)
    inputs = choose_inputs(episodes, config.inputs, everything=reads_as_stored(config))
    groups = _grouped(datasets.complete(episodes, ["action", *inputs]), config)
    envs: Sequence[str | None] = config.env or [None]
    if len(envs) not in (1, len(groups)):
        raise InputError(
            f"There are {len(envs)} environments for {len(groups)} tasks "
            f"({', '.join(repr(name) for name, _ in groups)}). Give one, or one for each."
        )
    tasks = []
    for number in _order(config, len(groups)):
        name, group = groups[number]
        Demonstrations("", group).check([*inputs, "action"])
        if config.env and (usual := median_low(map(len, group))) > config.episode_limit:
            advice = f"the policy fails after {config.episode_limit}. Raise --episode-limit."
            _log.warning("Demonstrations of %r usually take %d steps, and %s", name, usual, advice)
        tasks.append(_task(name, group, envs[number % len(envs)], config))
    return tasks, inputs


def _libero_tasks(config: LifelongConfig) -> list[Task]:
    listed, tasks = libero_suites.tasks(config.libero or "", config.libero_order), []
    for task in (listed[number] for number in _order(config, len(listed))):
        episodes = renaming.renamed(libero.demonstrations(task, config.data), config.rename)
        tasks.append(_task(task.instruction, episodes, task.env, config))
    return tasks


def _order(config: LifelongConfig, count: int) -> list[int]:
    order = list(config.order or range(count))
    if max(order) >= count:
        raise InputError(f"The order names task {max(order)}, and the tasks are 0 to {count - 1}.")
    if config.order_seed is not None:
        generator(config.order_seed, "order").shuffle(order)
    return order[: config.tasks]


def _collect(env: str, config: LifelongConfig) -> list[Episode]:
    usual = 2_000 if env.startswith("BabyAI/") else 50
    episodes = datasets.expert_demonstrations(env, config.demonstrations or usual)
    return as_known(config, episodes)


def _grouped(episodes: list[Episode], config: LifelongConfig) -> list[tuple[str, list[Episode]]]:
    sources: dict[Path, list[Episode]] = defaultdict(list)
    by_text: dict[str, list[Episode]] = defaultdict(list)
    for episode in episodes:
        sources[episode.source].append(episode)
        by_text[episode.instruction or episode.source.absolute().stem].append(episode)
    divisible = len(sources) == 1 and min(map(len, by_text.values())) >= len(_SHARES)
    if config.task_by == "instruction" or (config.task_by == "auto" and divisible):
        return list(by_text.items())
    groups = []
    for source, group in sources.items():
        texts = {episode.instruction for episode in group}
        groups.append(((len(texts) == 1 and texts.pop()) or source.absolute().stem, group))
    if len({name for name, _ in groups}) < len(groups):  # Such as lift/demo.hdf5, can/demo.hdf5.
        return [(str(source), group) for source, group in sources.items()]
    return groups


def _task(name: str, episodes: list[Episode], env: str | None, config: LifelongConfig) -> Task:
    if env is not None:
        parts = [splits.by_own_splits(episodes)[0], [], []]
    else:
        if len(episodes) < len(_SHARES):
            raise InputError(
                f"The task {name!r} has {len(episodes)} episodes. With no --env it needs three: "
                "to train on, to validate and to test."
            )
        parts = splits.divide(episodes, _SHARES, config.seed)
    train, validation, test = parts
    kept = generator(config.seed, "episodes").permutation(len(train))[: config.demonstrations]
    return Task([train[i] for i in kept], validation, test, name, env)
