"""The batch of each step, as a pure function of the step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.policy import Imitator
from deadreckon.agents.lifelong.schedule import Schedule
from deadreckon.agents.lifelong.tasks import Task
from deadreckon.data import demos
from deadreckon.runtime import ranks
from deadreckon.runtime.seeds import generator


class Lesson(NamedTuple):
    observation: dict[str, Any]  # [B, history, ...] for each input.
    instruction: Any  # [B]: its number among the policy's known ones.
    action: Any  # [B, ...]


class Examples:
    """Steps of demonstrations, in the form that a policy learns from."""

    def __init__(
        self, policy: Imitator, shown: Sequence[tuple[Task, demos.Episode]], **options: Any
    ) -> None:
        offsets = {**dict.fromkeys(policy.inputs, range(1 - policy.history, 1)), "action": range(1)}
        episodes = [episode for _, episode in shown]
        self.windows = demos.Windows(episodes, offsets, image_size=policy.image_size, **options)
        numbers = policy.instructions.numbers
        self._told = np.array([numbers[task.instruction(episode)] for task, episode in shown])

    def __getitem__(self, indices: np.ndarray) -> Lesson:
        window = self.windows[indices]
        action = window.values.pop("action")[:, 0]
        return Lesson(window.values, self._told[window.episode], action)


class Lessons:
    """A data set with one item, a whole `Lesson`, for each step and rank.

    With er and agem, a lesson's second half comes from the remembered episodes of earlier tasks.
    """

    def __init__(
        self, config: LifelongConfig, tasks: Sequence[Task], policy: Imitator, schedule: Schedule
    ) -> None:
        self._config, self._schedule, self._world = config, schedule, ranks.world_size()
        self.examples = Examples(policy, [(task, each) for task in tasks for each in task.train])
        self._counts = np.array([len(task.train) for task in tasks])
        self._firsts = self._counts.cumsum() - self._counts

    def __len__(self) -> int:
        return self._config.steps * self._world

    def __getitem__(self, item: int) -> Lesson:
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
