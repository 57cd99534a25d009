"""Where in the run a step falls. It is a pure function, so a checkpoint need not say."""

from dataclasses import dataclass
from typing import Literal

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.errors import InputError

Phase = Literal["learn", "fisher", "prune", "retrain"]
_TRAINING: tuple[Phase, ...] = "learn", "retrain"


@dataclass(frozen=True)
class Position:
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


class Schedule:
    def __init__(self, config: LifelongConfig, tasks: int) -> None:
        self._config, self._tasks = config, tasks
        self.stages = 1 if config.method == "multitask" else tasks
        fewest = self.stages * max(4, 2 * config.checks)
        if config.steps < fewest:
            raise InputError(f"{tasks} tasks need at least {fewest} steps, not {config.steps}.")

    def learning(self, stage: int) -> range:
        """The tasks that a stage learns."""
        return range(self._tasks) if self.stages == 1 else range(stage, stage + 1)

    def at(self, step: int) -> Position:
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
        return Position(stage, phase, index, length, validates, selects, step == stop)

    def _phases(self, steps: int) -> dict[Phase, int]:
        if self._config.method == "ewc":
            fisher = min(self._config.ewc.steps, steps // 2)
            return {"learn": steps - fisher, "fisher": fisher}
        if self._config.method == "packnet":
            retrain = min(max(1, round(steps * self._config.packnet.retrain)), steps - 2)
            return {"learn": steps - 1 - retrain, "prune": 1, "retrain": retrain}
        return {"learn": steps}
