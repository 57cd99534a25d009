"""Acting one step at a time on chunks of actions: a receding horizon, and temporal ensembling."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deadreckon.data.demos.joints import wrapped

Predict = Callable[[np.ndarray], np.ndarray]
"""From the numbers of some of the episodes to a chunk [T, A] for each."""
Texts = Sequence[str] | None
"""Each episode's instruction, if the policy follows any."""


class PlannedActions(NamedTuple):
    """What B episodes are to do in their next T steps."""

    actions: np.ndarray  # [B, T, A]
    votes: np.ndarray  # [B, T]: how many chunks have gone into each. 0 where none reaches.
    age: np.ndarray  # [B]: steps since the observation that the newest chunk was asked for.
    instruction: np.ndarray  # [B]: the text that the actions follow.


@dataclass(frozen=True)
class Execution:
    """Asks for a new chunk every `execute` steps.

    Args:
        shape: A chunk's, (T, A).
        ensembling: None lets a new chunk replace the rest of the old one. Otherwise a step's action
            is the mean of every chunk that covers it, of which the i-th oldest weighs
            exp(-ensembling * i), as in ACT.
        period: [A], if some actions are angles that wrap. It is 0 for the others.
    """

    shape: tuple[int, int]
    execute: int
    ensembling: float | None = None
    period: np.ndarray | None = None

    def step(
        self, plan: PlannedActions | None, first: np.ndarray, predict: Predict, texts: Texts = None
    ) -> tuple[np.ndarray, PlannedActions]:
        """The actions [B, A] for now, and the plan for the next call."""
        plan = self.cleared(plan, first, texts)
        due = np.flatnonzero((plan.age >= self.execute) | (plan.votes[:, 0] == 0))
        if len(due):
            plan.age[due] = 0
            self.merge(plan, due, predict(due))
        return advanced(plan)

    def cleared(
        self, plan: PlannedActions | None, first: np.ndarray, texts: Texts
    ) -> PlannedActions:
        """A copy of `plan`, with nothing planned where an episode or an instruction is new."""
        instruction = np.array(texts or [""] * len(first))
        if plan is None:
            actions = np.zeros((len(first), *self.shape), np.float32)
            votes = np.zeros(actions.shape[:2], int)
            return PlannedActions(actions, votes, votes[:, 0].copy(), instruction)
        holds = ~first & (instruction == plan.instruction)
        return PlannedActions(
            plan.actions.copy(), plan.votes * holds[:, None], plan.age.copy(), instruction
        )

    def merge(
        self, plan: PlannedActions, rows: np.ndarray, chunks: np.ndarray, late: int = 0
    ) -> None:
        """Write new chunks into `plan`, without the `late` actions whose time has passed."""
        chunks = chunks[:, late:]
        covered = rows, slice(chunks.shape[1])
        if self.ensembling is not None:
            weights = np.exp(-self.ensembling * np.arange(self.shape[0]))
            share = (weights / weights.cumsum())[plan.votes[covered], None]
            if self.period is not None:
                chunks = wrapped(chunks, plan.actions[covered] - self.period / 2, self.period)
            chunks = share * chunks + (1 - share) * plan.actions[covered]
        plan.actions[covered] = chunks
        plan.votes[covered] += 1


class Background:
    """The same, with chunks predicted by a `worker` while the last one is carried on with.

    A step waits only if nothing is planned for it. Timing decides when a chunk takes over, so an
    episode does not repeat exactly.
    """

    def __init__(self, execution: Execution, worker: Executor) -> None:
        self._execution, self._worker = execution, worker
        self._pending: Future[np.ndarray] | None = None

    def step(
        self, plan: PlannedActions | None, first: np.ndarray, predict: Predict, texts: Texts = None
    ) -> tuple[np.ndarray, PlannedActions]:
        execution, everyone = self._execution, np.arange(len(first))
        before, plan = plan, execution.cleared(plan, first, texts)
        if before is None or first.any() or (plan.instruction != before.instruction).any():
            self._pending = None  # It was asked for in another episode, or for another instruction.
        while True:
            stranded = not plan.votes[:, 0].all()
            if not self._pending and (stranded or plan.age.max() >= execution.execute):
                self._pending, plan.age[:] = self._worker.submit(predict, everyone), 0
            if self._pending and (stranded or self._pending.done()):
                arrived, self._pending = self._pending, None
                execution.merge(plan, everyone, arrived.result(), late=plan.age[0])
            if plan.votes[:, 0].all():
                return advanced(plan)


def advanced(plan: PlannedActions) -> tuple[np.ndarray, PlannedActions]:
    actions, votes = np.roll(plan.actions, -1, axis=1), np.roll(plan.votes, -1, axis=1)
    votes[:, -1] = 0
    return plan.actions[:, 0], PlannedActions(actions, votes, plan.age + 1, plan.instruction)
