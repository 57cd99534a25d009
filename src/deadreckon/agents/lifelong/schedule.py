"""Where in the run a step falls, and its batch. Both follow from the step, and are not saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.errors import InputError
from deadreckon.imitation.examples import Draws, Examples
from deadreckon.runtime.seeds import generator

Phase = Literal["learn", "fisher", "prune", "retrain"]
_TRAINING: tuple[Phase, ...] = "learn", "retrain"


@dataclass(frozen=True)
class Stage:
    stage: int  # A stage learns one task, or with multitask all of them.
    phase: Phase
    index: int  # Steps of this phase before this one.
    length: int  # Steps in this phase.
    validates: bool  # Whether the policy is validated after this step.
    selects: bool  # Whether the best checkpoint comes from this phase: the last that trains.
    ends_stage: bool  # Whether this is the stage's last step.

    @property
    def starts_stage(self) -> bool:
        return self.phase == "learn" and self.index == 0

    @property
    def ends_phase(self) -> bool:
        return self.index + 1 == self.length


class TaskSchedule:
    def __init__(self, config: LifelongConfig, tasks: int) -> None:
        self._config, self._tasks = config, tasks
        self.stages = 1 if config.method == "multitask" else tasks
        fewest = self.stages * max(4, 2 * config.checks)
        if config.steps < fewest:
            raise InputError(f"{tasks} tasks need at least {fewest} steps, not {config.steps}.")

    def learning(self, stage: int) -> range:
        """The tasks that a stage learns."""
        return range(self._tasks) if self.stages == 1 else range(stage, stage + 1)

    def at(self, step: int) -> Stage:
        """Steps count from 1."""
        total, checks = self._config.steps, self._config.checks
        stage = (step * self.stages - 1) // total
        start, stop = (total * n // self.stages for n in (stage, stage + 1))
        phases = self._phases(stop - start)
        training = {name: n for name, n in phases.items() if name in _TRAINING}
        index, trained = step - 1 - start, 0
        for phase, length in phases.items():
            if index < length:
                break
            index, trained = index - length, trained + training.get(phase, 0)
        before, after = ((trained + index + n) * checks // sum(training.values()) for n in (0, 1))
        validates, selects = phase in training and after > before, phase == [*training][-1]
        return Stage(stage, phase, index, length, validates, selects, step == stop)

    def _phases(self, steps: int) -> dict[Phase, int]:
        if self._config.method == "ewc":
            fisher = min(self._config.ewc.steps, steps // 2)
            return {"learn": steps - fisher, "fisher": fisher}
        if self._config.method == "packnet":
            retrain = min(max(1, round(steps * self._config.packnet.retrain)), steps - 2)
            return {"learn": steps - 1 - retrain, "prune": 1, "retrain": retrain}
        return {"learn": steps}


class Curriculum(Draws):
    """With er and agem, a batch's second half comes from the episodic memory of earlier tasks.

    Args:
        counts: The episodes of each task, which follow one another in `examples`.
    """

    def __init__(
        self,
        config: LifelongConfig,
        examples: Examples,
        size: int,
        counts: Sequence[int],
        schedule: TaskSchedule,
    ) -> None:
        super().__init__(config, examples, size)
        self._config, self._schedule, self._counts = config, schedule, np.array(counts)
        self._firsts = self._counts.cumsum() - self._counts

    def indices(self, done: int, rank: int) -> np.ndarray:
        config, at = self._config, self._schedule.at(min(done + 1, self._config.steps))
        is_fisher = at.phase == "fisher"  # Nothing averages it, so all ranks must draw the same.
        rng = generator(config.seed, "lesson", done, 0 if is_fisher else rank)
        groups = [self._first_episodes(self._counts)[self._schedule.learning(at.stage)]]
        if config.method in ("er", "agem") and at.stage:
            groups.append(self._memory(at.stage))
        count = config.ewc.examples if is_fisher else self._size
        chosen = (spans[rng.integers(len(spans), size=count)] for spans in groups)
        return np.concatenate([self.examples.draw(rng, spans) for spans in chosen])

    def _memory(self, tasks: int) -> np.ndarray:
        if windows := self._config.memory_windows:
            spans = self._first_episodes(self._counts)[:tasks]
            return np.minimum(spans, spans[:, :1] + windows)
        # A task's share only shrinks, so no episode that was dropped ever comes back.
        shares = (self._config.memory + tasks - 1 - np.arange(tasks)) // tasks
        return self._first_episodes(np.minimum(shares, self._counts[:tasks]))[shares > 0]

    def _first_episodes(self, counts: np.ndarray) -> np.ndarray:
        """[tasks, 2]: the span of so many episodes of each."""
        firsts = self._firsts[: len(counts)]
        return self.examples.windows.starts[np.stack([firsts, firsts + counts], axis=1)]
