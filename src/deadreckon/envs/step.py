"""The two records that pass between environments, policies and replay.

Every array has the rows on its first axis. `Envs` fills them with what the environment gives, NumPy
arrays or tensors, and a `Collector` turns them into tensors on the policy's device.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import torch

from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested


class TimeStep(NamedTuple):
    """What a policy has to go on, for N episodes at once."""

    observation: Nested  # [N, ...]
    first: Nested  # [N]: whether the episode has just begun, so that a carry must be cleared.
    legal: Nested = None  # [N, A], if the environment gives action masks.
    instruction: Sequence[str] | None = None  # [N]

    def to(self, device: torch.device) -> "TimeStep":
        """The same in tensors."""
        observation, first, legal = nested.to_device(self[:3], device)
        return TimeStep(observation, first, legal, self.instruction)


class Step(NamedTuple):
    """One step of N environments. A rollout is the same with a time axis in front."""

    observation: Nested
    action: Nested
    reward: Nested
    next_observation: Nested  # The true one, also where the episode ended.
    terminated: Nested
    truncated: Nested
    first: Nested  # Whether `observation` began its episode.
    legal: Nested = None  # The masks that go with the two observations, or None.
    next_legal: Nested = None
    # [N], or None if all are. Some simulators spend a step on resetting a row. That row is not
    # valid, and repeats its last transition.
    valid: Nested = None
    extras: Mapping[str, Nested] = MappingProxyType({})  # What the agent keeps about its choice.
    info: Sequence[dict] = ()  # What each environment's step returned.
    finished: Sequence[int] = ()  # The rows whose episodes ended. The next three are about those.
    returns: Sequence[float] = ()
    lengths: Sequence[int] = ()
    successes: Sequence[bool] = ()  # Only of the episodes whose info reports success.
    carry: Nested = None  # The policy's, with which it chose the action.

    @property
    def for_replay(self) -> tuple[Nested, ...]:
        """The first six fields, for `replay.add(*step.for_replay)`."""
        return self[:6]


class EpisodeProgress(NamedTuple):
    """Where one row's episode stands."""

    score: float  # The return so far.
    length: int
    success: bool | None  # The latest that its info said. None if it has said nothing.
