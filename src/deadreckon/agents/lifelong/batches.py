"""The batch of each step, as a pure function of the step."""

from collections.abc import Sequence

import numpy as np

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.policy import Batch, Imitator
from deadreckon.agents.lifelong.schedule import Schedule
from deadreckon.agents.lifelong.tasks import Task
from deadreckon.data import demos
from deadreckon.runtime import ranks
from deadreckon.runtime.seeds import generator


class Examples:
    """Steps of demonstrations, in the form that a policy learns from."""

    def __init__(
        self, policy: Imitator, pairs: Sequence[tuple[Task, demos.Episode]], disk: int = 0
    ) -> None:
        offsets = {**dict.fromkeys(policy.inputs, range(1 - policy.history, 1)), "action": range(1)}
        episodes = [episode for _, episode in pairs]
        self.windows = demos.Windows(episodes, offsets, image_size=policy.image_size, disk=disk)
        numbers = policy.instructions.numbers
        texts = (text for task, episode in pairs for text in task.instructions(episode))
        self._instructions = np.fromiter((numbers[text] for text in texts), int)

    def __getitem__(self, indices: np.ndarray) -> Batch[np.ndarray]:
        window = self.windows[indices]
        action = window.values.pop("action")[:, 0]
        return Batch(window.values, self._instructions[indices], action)


class Curriculum:
    """A data set with one item, a whole `Batch`, for each step and rank.

    With er and agem, a batch's second half comes from the episodic memory of earlier tasks.
    """

    def __init__(
        self, config: LifelongConfig, tasks: Sequence[Task], policy: Imitator, schedule: Schedule
    ) -> None:
        self._config, self._schedule, self._world = config, schedule, ranks.world_size()
        pairs = [(task, episode) for task in tasks for episode in task.train]
        self.examples = Examples(policy, pairs, disk=config.disk_cache * 10**6)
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
