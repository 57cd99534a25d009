"""Several agents that learn in one game: each team as if the others were its environment."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from deadreckon.envs.step import Step, TimeStep
from deadreckon.policy.teams import Teams, by_episode, by_team, latest, seats_in
from deadreckon.replay.rollout import Rollout
from deadreckon.runtime import nested, ranks
from deadreckon.runtime.draws import Rng
from deadreckon.runtime.nested import Nested
from deadreckon.train.agent import Agent, Decision
from deadreckon.train.trainer import Outcome
from deadreckon.types import StateDict, Values


class SeatRollout(Rollout):
    """Each seat's steps come first, with none between them in which it waited."""

    def has_steps(self) -> bool:
        return any(Step(*step).valid.any() for step in self._steps)

    def drain(self) -> Step:
        steps = super().drain()
        if steps.valid.all():
            return steps._replace(valid=None)
        order = (~steps.valid).argsort(dim=0, stable=True)[: max(1, steps.valid.sum(0).max())]
        seats = torch.arange(order.shape[1], device=order.device)
        return nested.take(steps, (order, seats))


class TeamRollouts(list[SeatRollout]):
    def add(self, step: Step) -> None:
        """A seat's step is made of its latest choice, once it knows what that has led to."""
        teams = zip(self, step.extras["chosen"], step.next_observation, strict=True)
        for rollout, ((seats, action, extras), carry), team in teams:
            seen, legal, status = seats_in(team)
            valid = (status.due & ~status.first) | status.terminated | status.truncated
            outcome = status.reward, seen, status.terminated, status.truncated
            masks = seats.legal, None if seats.legal is None else legal
            taken = seats.observation, action, *outcome, seats.first, *masks, valid, extras
            rollout.add(Step(*taken, carry=carry))

    def catch_up(self) -> None:
        """There is nothing to take note of."""

    def parts(self) -> StateDict:
        return {f"team_{index}_rollout": rollout for index, rollout in enumerate(self)}


class TeamAgents(nn.Module):
    """An agent for each team, which a trainer takes for one."""

    def __init__(self, policy: Teams, members: Sequence[Agent]) -> None:
        super().__init__()
        self.policy, self.device = policy, members[0].device
        self.members: Any = nn.ModuleList(members)

    def make_source(self) -> TeamRollouts:
        return TeamRollouts(SeatRollout(self.device) for _ in self.members)

    def explore(self, timestep: TimeStep, carry: Nested, rng: Rng, step: int) -> Decision:
        """The carry also holds each seat's latest choice, and the carry that it was made with."""
        count, actions, chosen, carries = len(timestep.first), [], [], []
        for member, seats, due, held, streams in by_team(self.members, timestep, carry, rng):
            before, earlier, its_carry = held or (None, None, None)
            action, after, extras, _ = member.explore(seats, before, streams, step)
            choice = latest(due, (seats[:3], action, dict(extras)), earlier)
            its_carry = None if before is None else latest(due, before, its_carry)
            actions.append(action)
            chosen.append(((TimeStep(*choice[0]), *choice[1:]), its_carry))
            carries.append((latest(due, after, before), choice, its_carry))
        actions, carries = by_episode((tuple(actions), tuple(carries)), count)
        return Decision(actions, carries, {"chosen": chosen})

    def observe(self, step: Step) -> None:
        """A member sees its steps in its rollout."""

    def learn(self, source: TeamRollouts) -> Values:
        """With several teams, each metric's name ends in that of the team's first agent."""
        values: dict[str, object] = {}
        idle = ranks.anyone(*(not rollout.has_steps() for rollout in source))
        for member, rollout, is_idle in zip(self.members, source, idle, strict=True):
            if is_idle:
                rollout.drain()
                continue
            team = f"/{member.policy.spec['agents'][0]}" * (len(source) > 1)
            values |= {name + team: value for name, value in member.learn(rollout).items()}
        return values

    def diagnose(self, source: TeamRollouts, outcome: Outcome) -> Outcome:
        return outcome

    def parts(self) -> StateDict:
        return {"model": self} | {
            f"team_{index}_{name}": part
            for index, member in enumerate(self.members)
            for name, part in member.parts().items()
            if part is not member
        }
