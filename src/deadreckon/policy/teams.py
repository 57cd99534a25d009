"""The policies of a game of several agents: one for each team, which all its seats share."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from deadreckon.envs.seats import Status
from deadreckon.envs.step import TimeStep
from deadreckon.policy.base import Policy
from deadreckon.runtime import nested
from deadreckon.runtime.draws import Rng, of_rows
from deadreckon.runtime.nested import Nested, as_rows
from deadreckon.types import Spec


def build_policy(make: Callable[[Any, Spec], Any], config: Any, spec: Spec) -> Any:
    return Teams(config, spec, make) if "teams" in spec else make(config, spec)


class Teams(Policy):
    """It acts in `Seats`. Its carry has each member's, as [B, K, ...]."""

    def __init__(self, config: Any, spec: Spec, make: Callable[[Any, Spec], Policy]) -> None:
        super().__init__(config, spec)
        self.members: Any = nn.ModuleList(make(config, team) for team in spec["teams"])

    def act(
        self, timestep: TimeStep, carry: Nested, rng: Rng, sample: bool = False
    ) -> tuple[Nested, Nested]:
        count, found = len(timestep.first), []
        for member, seats, due, before, streams in by_team(self.members, timestep, carry, rng):
            action, after = member.act(seats, before, streams, sample or "samples" in self.spec)
            found.append(by_episode((action, latest(due, after, before)), count))
        actions, carries = zip(*found, strict=True)
        return actions, carries


def by_team(
    members: Any, timestep: TimeStep, carry: Nested, rng: Rng
) -> Iterator[tuple[Any, TimeStep, Tensor, Nested, Rng]]:
    """Each member with its seats as rows: what they see, which are due, their carry and draws."""
    for index, (member, team) in enumerate(zip(members, timestep.observation, strict=True)):
        seen, legal, status = seats_in(team)
        streams = of_rows(rng, np.arange(len(timestep.first)).repeat(team[2].shape[1]))
        seats = TimeStep(seen, status.first, legal if legal.shape[1] else None)
        yield member, seats, status.due, carry and as_rows(carry[index]), streams


def seats_in(team: Nested) -> tuple[Nested, Tensor, Status]:
    """One team's part of some observations, with a row for each seat."""
    seen, legal, status = as_rows(team)
    return seen, legal, Status(status[:, 0], *(status[:, 1:] > 0).unbind(1))


def by_episode(tensors: Nested, count: int) -> Nested:
    return nested.apply(lambda leaf: leaf.unflatten(0, (count, len(leaf) // count)), tensors)


def latest(due: Tensor, new: Nested, old: Nested) -> Nested:
    """A seat that waits keeps what it had."""
    return new if old is None or due.all() else nested.where(due, new, old)
