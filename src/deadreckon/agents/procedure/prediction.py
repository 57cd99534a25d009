"""What the planner answers, in the names of the steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deadreckon.agents.procedure.distribution import PlanDistribution, Ranked


class Plan(NamedTuple):
    steps: tuple[str, ...]
    probability: float


class PlanSet:
    """A conformal set of whole plans, which can be far too large to list. Ask it with `in`."""

    def __init__(
        self, distribution: PlanDistribution, floor: float, actions: Sequence[str]
    ) -> None:
        self._distribution, self._floor, self._actions = distribution, floor, list(actions)
        self.size = distribution.count(floor)
        self.full = bool(floor == 0)
        """Whether it holds every possible plan, and so says nothing."""

    def __contains__(self, steps: Sequence[str]) -> bool:
        if len(steps) != self._distribution.horizon or not {*steps} <= {*self._actions}:
            return False
        plan = np.array([self._actions.index(step) for step in steps])
        return bool(self._distribution.probability(plan) >= self._floor)

    def __repr__(self) -> str:
        return f"PlanSet(size={self.size})"

    def plans(self, limit: int = 1_000) -> list[Plan]:
        """Its members, the most probable first."""
        return named(self._distribution.best(limit, self._floor), self._actions)


@dataclass(frozen=True)
class Sets:
    level: float  # The coverage asked for.
    guarantee: float  # The coverage that is certain if videos are exchangeable.
    videos: int  # How many they were calibrated on.
    plans: PlanSet
    steps: list[dict[str, float]]  # For each step its set, with probabilities, the best first.


@dataclass(frozen=True)
class Prediction:
    plans: list[Plan]  # The most probable first.
    task: str
    task_probability: float
    sets: Sets | None  # None if a task or steps were given, for which nothing is calibrated.


def named(ranked: Ranked, actions: Sequence[str]) -> list[Plan]:
    return [
        Plan(tuple(actions[action] for action in plan), float(probability))
        for plan, probability in zip(*ranked, strict=True)
    ]
