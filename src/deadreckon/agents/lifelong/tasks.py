"""The tasks of a run, in their order: from a suite's experts, or from the user's data."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median_low

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.config.settings import check_ranges
from deadreckon.data import demos
from deadreckon.data.demos import Episode
from deadreckon.data.demos.gathering import expert_demonstrations, read_all
from deadreckon.envs import libero_suites
from deadreckon.envs.making import EnvMaker
from deadreckon.errors import InputError
from deadreckon.imitation.corpus import Corpus, load_corpus
from deadreckon.runtime.seeds import generator
from deadreckon.types import Spec

_CW10 = (
    "hammer push-wall faucet-close push-back stick-pull handle-press-side push shelf-place "
    "window-close peg-unplug-side"
)
_BABYAI = "GoToRedBall GoToLocal PickupLoc OpenDoor"
SUITES = {
    "cw10": [f"MetaWorld/{task}" for task in _CW10.split()],
    "babyai": [f"BabyAI/{level}" for level in _BABYAI.split()],
}
_LIBERO_EPOCHS = 50
_Listed = tuple[str, Sequence[Episode], str | None]  # A name, episodes and an environment.
_log = logging.getLogger("deadreckon")


def environments(config: LifelongConfig) -> Sequence[str]:
    """Those that a run's tasks may be in."""
    if config.libero:
        return [task.env for task in libero_suites.tasks(config.libero)]
    return config.env or SUITES[config.suite]


def paired(config: LifelongConfig, count: int) -> list[str]:
    """The config's `env` for each of `count` tasks, in the order in which they were learned."""
    envs = environments(config)
    found = [*envs] * count if len(envs) == 1 else [envs[n] for n in _order(config, len(envs))]
    if len(found) != count:
        raise InputError(
            f"There are {len(envs)} environments for {count} tasks. Give one, or one for each."
        )
    return found


def maker_of(config: LifelongConfig, name: str) -> EnvMaker:
    return EnvMaker(name, config.env_kwargs, config.wrappers)


def usual_steps(config: LifelongConfig) -> int:
    """The length of a new run. A LIBERO suite takes 50 epochs, and PackNet as many to retrain."""
    if not config.libero:
        return config.steps
    check_ranges(config)
    config.check()
    groups = (group[: config.demonstrations] for _, group, _ in _libero_tasks(config))
    windows = sum(len(episode) for group in groups for episode in group)
    epochs = _LIBERO_EPOCHS * (2 if config.method == "packnet" else 1)
    return -(-epochs * windows // (config.batch_size or 1))


def load_tasks(config: LifelongConfig, earlier: Spec | None = None) -> Corpus:
    """A task's training episodes are shuffled, so that the first few are a fair sample."""
    listed: list[_Listed] = []
    if config.libero:
        listed = _libero_tasks(config)
    elif not config.data:
        names = environments(config)
        for name in (names[number] for number in _order(config, len(names))):
            count = config.demonstrations or (2_000 if name.startswith("BabyAI/") else 50)
            listed.append((name, expert_demonstrations(maker_of(config, name), count), name))
    episodes = [e for _, group, _ in listed for e in group] or read_all(config.data)
    first = maker_of(config, config.env[0]) if config.data and config.env else None
    corpus = load_corpus(config, episodes, first, earlier)
    corpus.require_actions()
    usable = {(each.source, each.name): each for each in corpus.episodes}
    for name, group, env in listed or _own_tasks(config, corpus.episodes):
        if listed:  # Those are as they were read, and the corpus has them cleaned.
            group = [usable[key] for each in group if (key := (each.source, each.name)) in usable]
        if config.data and env and (usual := median_low(map(len, group))) > config.episode_limit:
            advice = f"the policy fails after {config.episode_limit}. Raise --episode-limit."
            _log.warning("Demonstrations of %r usually take %d steps, and %s", name, usual, advice)
        corpus.add_task(name, maker_of(config, env) if env else None, group, shuffled=True)
    return corpus


def _own_tasks(config: LifelongConfig, episodes: list[Episode]) -> list[_Listed]:
    groups = _grouped(episodes, config)
    envs: Sequence[str | None] = config.env or [None]
    if len(envs) not in (1, len(groups)):
        raise InputError(
            f"There are {len(envs)} environments for {len(groups)} tasks "
            f"({', '.join(repr(name) for name, _ in groups)}). Give one, or one for each."
        )
    return [(*groups[number], envs[number % len(envs)]) for number in _order(config, len(groups))]


def _libero_tasks(config: LifelongConfig) -> list[_Listed]:
    """From the suite's folder or the one above it, under the instructions that rollouts give."""
    tasks, listed = libero_suites.tasks(config.libero or "", config.libero_order), list[_Listed]()
    for task in (tasks[number] for number in _order(config, len(tasks))):
        within = Path(task.demonstrations)
        paths = (Path(folder, name) for folder in config.data for name in (within, within.name))
        if not (path := next(filter(Path.is_file, paths), None)):
            raise InputError(
                f"{' and '.join(config.data)} has no {within.name}. --data must be LIBERO's folder "
                f"{within.parent}, or the one that holds it."
            )
        episodes = [dataclasses.replace(e, instruction=task.instruction) for e in demos.read(path)]
        listed.append((task.instruction, episodes, task.env))
    return listed


def _order(config: LifelongConfig, count: int) -> list[int]:
    order = list(config.order or range(count))
    if max(order) >= count:
        raise InputError(f"The order names task {max(order)}, and the tasks are 0 to {count - 1}.")
    if config.order_seed is not None:
        generator(config.order_seed, "order").shuffle(order)
    return order[: config.tasks]


def _grouped(episodes: list[Episode], config: LifelongConfig) -> list[tuple[str, list[Episode]]]:
    sources: dict[Path, list[Episode]] = defaultdict(list)
    by_text: dict[str, list[Episode]] = defaultdict(list)
    for episode in episodes:
        sources[episode.source].append(episode)
        by_text[episode.instruction or episode.source.absolute().stem].append(episode)
    divisible = len(sources) == 1 and min(map(len, by_text.values())) >= len(config.shares)
    if config.task_by == "instruction" or (config.task_by == "auto" and divisible):
        return list(by_text.items())
    texts = [{episode.instruction for episode in group} for group in sources.values()]
    stems = [source.absolute().stem for source in sources]
    told = [(len(own) == 1 and own.pop()) or stem for own, stem in zip(texts, stems, strict=True)]
    # A name stands in for a missing instruction, so a stored run's fingerprint then depends on it.
    for names in [told, stems] if all(each.instruction for each in episodes) else [told]:
        if len({*names}) == len(names):
            return [*zip(names, sources.values(), strict=True)]
    return [(str(source), group) for source, group in sources.items()]  # lift/a.hdf5, can/a.hdf5.
