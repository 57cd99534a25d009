"""The steps that an on-policy agent has taken since it last learned."""

from typing import NamedTuple

import numpy as np

from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.types import StateDict


class Rollout(NamedTuple):
    """T steps of N environments, as arrays [T, N, ...]. A single step has no T axis."""

    notes: Nested  # The agent's, by name: what it saw, and what it chose.
    reward: np.ndarray
    next_observation: Nested  # The true one, also where the episode ended.
    terminated: np.ndarray
    truncated: np.ndarray


class RolloutBuffer:
    """It joins a checkpoint, so that a run resumes in the middle of a rollout."""

    def __init__(self) -> None:
        self._steps: list[Rollout] = []

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, step: Rollout) -> None:
        self._steps.append(step)

    def drain(self) -> Rollout:
        """All of the steps, which leave the buffer."""
        steps, self._steps = self._steps, []
        return nested.stack(steps)

    def state_dict(self) -> StateDict:
        return nested.stack(self._steps)._asdict() if self._steps else {}

    def load_state_dict(self, state: StateDict) -> None:
        times = range(len(state["reward"]) if state else 0)
        self._steps = [nested.take(Rollout(**state), time) for time in times]
