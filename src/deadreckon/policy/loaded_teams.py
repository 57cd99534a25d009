"""The saved policies of a game of several agents, put to work."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from deadreckon.errors import InputError, unknown
from deadreckon.games.loading import spiel_view
from deadreckon.games.tables import movers_in
from deadreckon.policy.base import Analysis
from deadreckon.policy.loaded import LoadedPolicy
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.seeds import derive_seed


class LoadedTeams:
    """`policy[agent]` is one agent's policy. Each has its own memory and random numbers."""

    def __init__(self, saved: SavedPolicy, seed: int = 0) -> None:
        self.module, self._policies = saved.module, {}
        for member in saved.module.members:
            sample = saved.sample or "samples" in member.spec
            own = replace(saved, module=member, spec=member.spec, sample=sample)
            for agent in member.spec["agents"]:
                self._policies[agent] = LoadedPolicy(own, derive_seed(seed, agent))
        self.agents = [*self._policies]

    def __getitem__(self, agent: Hashable) -> LoadedPolicy:
        if str(agent) not in self._policies:
            raise unknown("agent", str(agent), self.agents)
        return self._policies[str(agent)]

    def reset(self, ended: ArrayLike | None = None) -> None:
        """Forget the episode so far, for every agent."""
        for policy in self._policies.values():
            policy.reset(ended)

    def act(self, observation: Nested, *, agent: Hashable = None, legal: Any = None) -> Nested:
        """The actions by agent, for observations and any masks by agent.

        For one observation, name its `agent`, unless all share one policy that has no memory. An
        OpenSpiel state says who is to move, and where several are, their actions come by player.
        """
        return self._each("act", observation, agent, legal)

    def analyse(
        self, observation: Nested, *, agent: Hashable = None, legal: Any = None
    ) -> Analysis:
        """The value and probabilities behind the actions of `act`, for the same arguments."""
        return self._each("analyse", observation, agent, legal)

    def _each(self, method: str, observation: Nested, agent: Hashable, legal: Any) -> Any:
        def one(agent: Hashable, seen: Nested, mask: Any) -> Any:
            return getattr(self[agent], method)(seen, legal=mask)

        if hasattr(state := observation, "observation_tensor"):
            if not (movers := movers_in(state) if agent is None else [agent]):
                raise InputError(
                    "No player is to move in this state: it has ended, or chance is next."
                )
            found = {p: one(p, *spiel_view(state.get_game())(state, p)) for p in movers}
            return found if agent is None and state.is_simultaneous_node() else found[movers[0]]
        if agent is not None:
            return one(agent, observation, legal)
        if isinstance(observation, Mapping) and {*map(str, observation)} <= {*self.agents}:
            masks = legal or {}
            return {name: one(name, seen, masks.get(name)) for name, seen in observation.items()}
        if len(members := self.module.members) > 1 or not members[0].is_reactive:
            raise InputError(
                f"Say whose observation this is, with agent= and one of {self.agents}."
            )
        return one(self.agents[0], observation, legal)
