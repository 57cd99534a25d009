"""A game of several agents as one Gymnasium environment, so that it resumes like any other.

Agents with the same spaces are a team. An observation has for each team what its K seats see,
[K, ...], their masks [K, A], and their `Status`. An action has each team's [K, ...]. A seat that is
not due waits: its action is ignored, and its rewards add up until it is due again, or has left.
"""

import collections
import logging
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array

from deadreckon.envs.actions import DISCRETE, as_mask, dimensions
from deadreckon.envs.episodes import SUCCESS
from deadreckon.envs.spaces import as_array_space, converter, describe, simple_spaces
from deadreckon.errors import InputError, unknown
from deadreckon.games.tables import Table, Turn
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.types import Record

RETURN = "return/"
"""An info has each agent's reward under this and its name."""

_log = logging.getLogger("deadreckon")
_TRIAL_STEPS, _TRIAL_EPISODES, _MOST_DEALS = 1_000, 50, 10_000


class Status(NamedTuple):
    """Of each seat. An observation has these as numbers, [K, 5]."""

    reward: Nested  # Since its last action, once that has had its outcome.
    due: Nested  # Whether it acts next.
    first: Nested  # Whether that action is its first.
    terminated: Nested
    truncated: Nested


class Team:
    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.agents: list[Hashable] = []
        self.masked = False
        self._as_arrays = converter(observation_space)

    def open(self) -> tuple[gym.Space, gym.Space]:
        """Make the arrays that observations are written into. Returns the spaces of all seats."""
        count, flags = len(self.agents), sum(dimensions(self.action_space))
        whole = spaces.Tuple(
            [
                _rows_of(self.observation_space, count),
                spaces.Box(0, 1, (count, flags), np.bool_),
                spaces.Box(-np.inf, np.inf, (count, len(Status._fields))),
            ]
        )
        arrays: Any = create_empty_array(whole, 1)
        self._seen, self._legal, self.status = self.observation = nested.take(arrays, 0)
        self._leaves = nested.leaves(self._seen)
        return whole, _rows_of(self.action_space, count)

    def clear(self) -> None:
        """A seat that has seen nothing yet still needs an observation that is in its space."""
        for leaf, (_, space) in zip(
            self._leaves, simple_spaces(self.observation_space), strict=True
        ):
            leaf[...] = getattr(space, "start", 0)
        self._legal[...] = True

    def show(self, seat: int, observation: Nested, mask: object = None) -> None:
        try:
            seen = self._as_arrays(observation)
            self._legal[seat] = mask is None or as_mask(self.action_space, mask, "Its mask")
        except InputError as error:
            raise InputError(f"For the agent {self.agents[seat]}: {error}") from None
        self.masked |= mask is not None
        if type(seen) is np.ndarray:
            self._seen[seat] = seen
        else:
            for rows, leaf in zip(self._leaves, nested.leaves(seen), strict=True):
                rows[seat] = leaf

    def action(self, seat: int, actions: Nested, rng: np.random.Generator) -> Nested:
        """In the place of none, or of an illegal one, a legal one is drawn."""
        if actions is None:
            return self._drawn(seat, rng)
        if not isinstance(space := self.action_space, spaces.Discrete):
            return nested.take(actions, seat)
        action = int(actions[seat])
        return action if self._legal[seat, action - space.start] else self._drawn(seat, rng)

    def _drawn(self, seat: int, rng: np.random.Generator) -> Nested:
        leaves, flags = [], self._legal[seat]
        for _, part in simple_spaces(self.action_space):
            if not isinstance(part, DISCRETE):
                part.seed(int(rng.integers(2**31)))
                leaves.append(part.sample())
                continue
            *masks, flags = np.split(flags, np.cumsum(dimensions(part)))
            values = np.reshape([rng.choice(mask.nonzero()[0]) for mask in masks], part.shape or ())
            leaves.append((values + getattr(part, "start", 0)).astype(part.dtype)[()])
        return nested.like(create_empty_array(self.action_space, 0), leaves)


class Seats(gym.Env):
    """Its reward is the mean of the agents'.

    With "random" as the `opponent`, a seat is drawn for each episode. The others play at random,
    and the reward is that seat's.
    """

    def __init__(self, table: Table, opponent: str) -> None:
        if opponent not in ("self", "random"):
            raise unknown("opponent for this game", opponent, ("self", "random"))
        self.table, self._opponent = table, opponent
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": table.fps}
        self.teams: list[Team] = []
        self._places: dict[Hashable, tuple[int, Team, int]] = {}
        for agent in table.agents:
            seen, actions = table.spaces(agent)
            kinds = [(team.observation_space, team.action_space) for team in self.teams]
            if (kind := (as_array_space(seen), actions)) not in kinds:
                self.teams.append(Team(*kind))
            team = self.teams[index := [*kinds, kind].index(kind)]
            self._places[agent] = index, team, len(team.agents)
            team.agents.append(agent)
        wholes = zip(*(team.open() for team in self.teams), strict=True)
        self.observation_space, self.action_space = map(spaces.Tuple, wholes)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        agents, rng = self.table.agents, self.np_random
        self._ours = (
            agents if self._opponent == "self" else [agents[int(rng.integers(len(agents)))]]
        )
        self._owed: dict[Hashable, float] = {}  # To those whose last action has had no outcome.
        for team in self.teams:
            team.clear()
        for _ in range(_MOST_DEALS):
            if (turn := self.table.reset(rng)).due:
                return self._take_in(turn)[0], {}
        raise InputError("Every episode is over before an agent can move.")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        moves = {}
        for agent in self._due:
            index, team, seat = self._places[agent]
            chosen = action[index] if agent in self._ours else None
            moves[agent] = team.action(seat, chosen, self.np_random)
            self._owed[agent] = 0.0
        observation, earned = self._take_in(turn := self.table.step(moves))
        info = _pooled(turn) | {f"{RETURN}{agent}": paid for agent, paid in earned.items()}
        return observation, sum(earned.values()) / len(earned), not turn.due, False, info

    def render(self) -> Any:
        return self.table.render()

    def close(self) -> None:
        self.table.close()

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self if hasattr(self, name) else self.table.source, name)

    def describe(self) -> Record:
        """For a policy's spec. Unless the game says how interests lie, random play shows that."""
        found = {"interests": self.table.interests} if self.table.interests else self._tried()
        interests = found["interests"]
        flags = {"samples": True} if interests == "opposed" and self.table.hides else {}
        teams = [
            {
                "agents": [*map(str, team.agents)],
                "observation_space": describe(team.observation_space),
                "action_space": describe(team.action_space),
                **flags,
                **({"masked": True} if team.masked else {}),
            }
            for team in self.teams
        ]
        return {"teams": teams, **found, **flags}

    def _take_in(self, turn: Turn) -> tuple[Nested, dict[Hashable, float]]:
        """The observation, and the rewards of our seats."""
        owed, self._due = self._owed, turn.due
        for agent in owed.keys() & turn.rewards.keys():
            owed[agent] += float(turn.rewards[agent])
        for team in self.teams:
            team.status[...] = 0
        for agent in [agent for agent in owed if agent in turn.ended or not turn.due]:
            (_, team, seat), last = self._places[agent], turn.ended.get(agent)
            team.status[seat] = owed.pop(agent), False, False, last is None, last is not None
            if last is not None:
                team.show(seat, last)
        for agent, (seen, mask) in turn.due.items():
            if agent not in self._places:
                raise InputError(f"The agent {agent} is not among its possible_agents.")
            _, team, seat = self._places[agent]
            team.show(seat, seen, mask)
            if agent in self._ours:
                team.status[seat, :3] = owed.get(agent, 0), True, agent not in owed
        earned = {agent: float(turn.rewards.get(agent, 0)) for agent in self._ours}
        return tuple(team.observation for team in self.teams), earned

    def _tried(self) -> Record:
        """The "interests", and the "limit" at which episodes were truncated, if they were."""
        returns: list[np.ndarray] = []
        found: dict[str, int] = {}
        steps, agents = 0, self.table.agents
        while len(returns) < 2 or (steps < _TRIAL_STEPS and len(returns) < _TRIAL_EPISODES):
            self.reset(seed=len(returns))
            self._ours, moves = agents, collections.Counter[Hashable]()
            returns.append(earned := np.zeros(len(agents)))
            while self._due and max(moves.values(), default=0) < _TRIAL_STEPS:
                moves.update(self._due.keys())
                info = self.step([None] * len(self.teams))[-1]
                earned += [info[f"{RETURN}{agent}"] for agent in agents]
            steps += (longest := max(moves.values()))
            if any(Status(*team.status.T).truncated.any() for team in self.teams):
                found["limit"] = max(longest, found.get("limit", 0))
        each, noise = np.array(returns), 1e-6 * np.abs(returns).max()
        sums = each.sum(1)
        if not each.any():
            _log.warning(
                "Random play earned nothing, so the agents count as working together. If they are "
                'rivals, give the environment metadata["interests"] = "opposed".'
            )
        if np.ptp(sums) < noise and (np.ptp(each, 0).max() > noise or abs(sums[0]) < noise):
            return {"interests": "opposed", **found}
        is_shared = len(self.teams) == 1 or np.ptp(each, 1).max() <= noise
        return {"interests": "shared" if is_shared else "mixed", **found}


def _pooled(turn: Turn) -> dict[str, Any]:
    """The mean of each number in the agents' infos. A success needs all of them."""
    found: dict[str, list] = {}
    for info in turn.infos:
        for name, value in info.items() if isinstance(info, Mapping) else ():
            if isinstance(value, int | float | np.number | np.bool_) and name != "to_play":
                found.setdefault(name, []).append(value)
    return {k: all(v) if k in SUCCESS else sum(v) / len(v) for k, v in found.items()}


def _rows_of(space: gym.Space, count: int) -> gym.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _rows_of(inner, count)) for key, inner in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_rows_of(inner, count) for inner in space])
    describe(space)  # Refuses a space whose values we cannot hold.
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    else:
        low = np.broadcast_to(getattr(space, "start", 0), space.shape or ())
        high = low + np.reshape(dimensions(space), low.shape) - 1
    bounds = (np.stack([bound] * count) for bound in (low, high))
    return spaces.Box(*bounds, dtype=space.dtype)  # type: ignore[call-overload]
