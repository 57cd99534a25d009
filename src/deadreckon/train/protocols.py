"""Policy, agent and experiment: the three things that an algorithm provides."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import nn

from deadreckon.envs.batch import TimeStep
from deadreckon.replay.buffer import Replay
from deadreckon.replay.rollout import Rollout
from deadreckon.runtime.nested import Nested
from deadreckon.types import Spec, StateDict, Values


class Policy(Protocol):
    """Acts as well as it can. It is also a torch module, whose weights are what gets saved."""

    def act(
        self, timestep: TimeStep, memory: Nested, rng: np.random.Generator, /
    ) -> tuple[Nested, Nested]:
        """Actions [B, ...], and the memory to pass next time.

        Memory is None at first, then None or nested arrays [B, ...]. The policy clears it where
        `timestep.first` is set, and draws randomness from `rng` alone.
        """


@dataclass(frozen=True)
class Decision:
    """What an agent does while it collects experience."""

    action: Nested
    memory: Nested = None
    notes: Values = field(default_factory=dict)  # [B, ...] each, stored with the step.
    metrics: Values = field(default_factory=dict)


class RLAgent(Protocol):
    """Learns from its own experience. It never sees a Run, a path or a logger."""

    @property
    def policy(self) -> Any:
        """A `Policy` that is also a torch module."""

    def explore(
        self, timestep: TimeStep, memory: Nested, rng: np.random.Generator, step: int, /
    ) -> Decision:
        """Choose exploratory actions, in the stride that ends at environment step `step`."""

    def parts(self) -> StateDict:
        """Everything that learning changes, by name."""


class OnlineAgent(RLAgent, Protocol):
    """Learns from replay.

    If it has a method `observe(transition)`, that is given each step as it enters replay.
    """

    def learn(self, replay: Replay) -> Values:
        """Draw one batch and make one update."""


class OnPolicyAgent(RLAgent, Protocol):
    """Learns from rollouts. Its policy does not change while it collects one."""

    def learn(self, rollout: Rollout) -> Values:
        """Make all of the updates that one rollout is used for."""


class OfflineAgent(Protocol):
    """Learns from batches of fixed data."""

    @property
    def policy(self) -> Any: ...

    def learn(self, batch: Nested) -> Values: ...

    def parts(self) -> StateDict: ...


@dataclass(frozen=True)
class Outcome:
    """A held-out result. All but the media goes into summary.json."""

    score: float
    interval: tuple[float, float] | None  # 95%. None where one sample allows none.
    measure: str  # What the score is, such as "mean return over 100 episodes".
    metrics: Values = field(default_factory=dict)
    # Videos and pictures, or functions that return one or None. Those are called once the result
    # is safe, and their failure is only a warning.
    media: Values = field(default_factory=dict)
    warnings: tuple[str, ...] = ()  # What casts doubt on the score. They are said at the end.

    def warning(self, text: str) -> "Outcome":
        return replace(self, warnings=(*self.warnings, text))


class Experiment(Protocol):
    """What the driver runs. Its whole position is the step and the state of its parts.

    The driver keeps the policy with the highest validation score. An experiment may set
    `lower_is_better = True`, or `keeps_best = False`.
    """

    @property
    def total(self) -> int:
        """The step at which training ends."""

    @property
    def stride(self) -> int:
        """How many steps one call of `advance` covers."""

    @property
    def policy(self) -> nn.Module:
        """The module to save under policy/."""

    @property
    def spec(self) -> Spec:
        """The JSON that the recipe needs, besides the config, to build that module again."""

    def parts(self) -> StateDict:
        """Everything that `advance` changes, by name."""

    def advance(self, step: int) -> Values:
        """Do the stride that ends at `step`."""

    def evaluate(self) -> Values:
        """Measure progress on validation data, as "score" and more. It may change no part."""

    def conclude(self, folder: Path) -> Outcome:
        """Measure the final result on test data. Files of the family's own go into `folder`."""

    def close(self) -> None: ...
