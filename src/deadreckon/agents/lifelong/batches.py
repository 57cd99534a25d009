"""The batch of each step, as a pure function of the step."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.policy import Imitator
from deadreckon.agents.lifelong.schedule import Schedule
from deadreckon.agents.lifelong.tasks import Task
from deadreckon.data import demos
from deadreckon.data.demos import views
from deadreckon.imitation.examples import Batch, Examples
from deadreckon.runtime import ranks
from deadreckon.runtime.seeds import generator


def examples_of(
    policy: Imitator, pairs: Sequence[tuple[Task, demos.Episode]], disk_cache: int = 0
) -> Examples:
    """The steps of some episodes, each with its task, in the form that `policy` learns from."""
    in_colour = [name for name in policy.cameras if policy.inputs[name].shape[2] == 3]
    episodes, texts = [], {}
    for task, episode in pairs:
        cameras = {name: views.in_colour(episode.columns[name]) for name in in_colour}
        episodes.append(dataclasses.replace(episode, columns={**episode.columns, **cameras}))
        texts[id(episodes[-1])] = task.instructions(episode)
    return Examples(
        policy,
        episodes,
        policy.inputs,
        history=policy.history,
        chunk=policy.config.chunk_length,
        earlier=policy.earlier_actions,
        disk_cache=disk_cache,
        texts=lambda episode: texts[id(episode)],
    )


class Curriculum:
    """A data set with one item, a whole `Batch`, for each step and rank.

    With er and agem, a batch's second half comes from the episodic memory of earlier tasks.
    """

    def __init__(
        self, config: LifelongConfig, tasks: Sequence[Task], policy: Imitator, schedule: Schedule
    ) -> None:
        self._config, self._schedule, self._world = config, schedule, ranks.world_size()
        pairs = [(task, episode) for task in tasks for episode in task.train]
        self.examples = examples_of(policy, pairs, config.disk_cache)
        self._counts = np.array([len(task.train) for task in tasks])
        self._firsts = self._counts.cumsum() - self._counts

    def __len__(self) -> int:
        return self._config.steps * self._world

    def __getitem__(self, item: int) -> Batch[np.ndarray]:
        config, (done, rank) = self._config, divmod(item, self._world)
        at = self._schedule.at(done + 1)
        if at.phase == "fisher":
            rank = 0  # Nothing averages the estimate, so all ranks must make the same one.
        rng = generator(config.seed, "lesson", done, rank)
        count = config.ewc.examples if at.phase == "fisher" else config.batch_size
        indices = self._draw(rng, np.array(self._schedule.learning(at.stage)), self._counts, count)
        if config.method in ("er", "agem") and at.stage:
            # A task's share only shrinks, so no episode that was dropped ever comes back.
            shares = (config.memory + at.stage - 1 - np.arange(at.stage)) // at.stage
            kept = np.minimum(shares, self._counts[: at.stage])
            indices = np.append(indices, self._draw(rng, np.flatnonzero(kept), kept, count))
        return self.examples[indices]

    def _draw(
        self, rng: np.random.Generator, tasks: np.ndarray, episodes: np.ndarray, count: int
    ) -> np.ndarray:
        """Steps of the first `episodes[task]` episodes, with all of `tasks` equally likely."""
        task, starts = tasks[rng.integers(len(tasks), size=count)], self.examples.windows.starts
        return rng.integers(starts[self._firsts[task]], starts[self._firsts[task] + episodes[task]])
