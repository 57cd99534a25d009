"""PettingZoo's, OpenSpiel's and our own games behind one interface, for any number of agents."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium as gym
import numpy as np

from deadreckon.errors import InputError, unknown
from deadreckon.games.environment import drawn
from deadreckon.games.rules import Rules, observe

if TYPE_CHECKING:
    import pyspiel


class Turn(NamedTuple):
    """What has happened since the last moves. The episode is over when no agent is due."""

    due: Mapping[Any, tuple[Any, Any]]  # The observation and any mask of each that moves next.
    rewards: Mapping[Any, float] = {}
    ended: Mapping[Any, Any] = {}  # Who has left: its observation if truncated, or else None.
    infos: Iterable[Mapping] = ()


class Table(abc.ABC):
    agents: Sequence[Any]
    source: Any
    """The game or environment itself."""
    interests: str | None = None
    """Whether the agents' are "shared", "opposed" or "mixed", if the game says so."""
    hides = True
    """Whether an agent may have to move without knowing what the others have done."""
    fps = 1

    @abc.abstractmethod
    def spaces(self, agent: Any) -> tuple[gym.Space, gym.Space]:
        """Those of its observations and of its actions."""

    @abc.abstractmethod
    def reset(self, rng: np.random.Generator) -> Turn: ...

    @abc.abstractmethod
    def step(self, actions: Mapping[Any, Any]) -> Turn: ...

    @abc.abstractmethod
    def render(self) -> Any: ...

    def close(self) -> None:  # noqa: B027
        pass


class _Zoo(Table):
    def __init__(self, env: Any) -> None:
        if not getattr(env, "possible_agents", None):
            raise InputError(f"{env} must list every agent that can take part as possible_agents.")
        self._env, self.source, self.agents = env, env.unwrapped, [*env.possible_agents]
        metadata = getattr(env, "metadata", {})
        self.fps, self.interests = metadata.get("render_fps", 10), metadata.get("interests")
        if self.interests not in (None, *(kinds := ("opposed", "shared", "mixed"))):
            raise unknown("kind of interests", str(self.interests), kinds)

    def spaces(self, agent: Any) -> tuple[gym.Space, gym.Space]:
        return self._env.observation_space(agent), self._env.action_space(agent)

    def render(self) -> Any:
        if getattr(self.source, "render_mode", None) != "rgb_array":
            raise InputError("the environment has no 'rgb_array' render mode.")
        return self._env.render()

    def close(self) -> None:
        self._env.close()


class ParallelZoo(_Zoo):
    def reset(self, rng: np.random.Generator) -> Turn:
        seen, infos = self._env.reset(seed=int(rng.integers(2**31)))
        return self._turn(seen, {}, {}, {}, infos)

    def step(self, actions: Mapping[Any, Any]) -> Turn:
        return self._turn(*self._env.step(actions))

    def _turn(
        self, seen: Mapping, rewards: Mapping, terminated: Mapping, cut: Mapping, infos: Mapping
    ) -> Turn:
        ended = {agent: seen.get(agent) for agent in cut if cut[agent]}
        ended |= {agent: None for agent in terminated if terminated[agent]}
        going = (agent for agent in self._env.agents if agent in seen and agent not in ended)
        due = {agent: _with_mask(seen[agent], infos.get(agent)) for agent in going}
        return Turn(due, rewards, ended, infos.values())


class TurnBasedZoo(_Zoo):
    def reset(self, rng: np.random.Generator) -> Turn:
        self._env.reset(seed=int(rng.integers(2**31)))
        return self._turn({})

    def step(self, actions: Mapping[Any, Any]) -> Turn:
        self._env.step(*actions.values())
        return self._turn(dict(self._env.rewards))

    def _turn(self, rewards: Mapping) -> Turn:
        ended: dict[Any, Any] = {}
        env, infos = self._env, []
        while env.agents and (agent := env.agent_selection) not in ended:
            infos.append(info := env.infos.get(agent))
            if not (env.terminations[agent] or env.truncations[agent]):
                return Turn({agent: _with_mask(env.observe(agent), info)}, rewards, ended, infos)
            ended[agent] = None if env.terminations[agent] else env.observe(agent)
            env.step(None)
        return Turn({}, rewards, ended, infos)


def _with_mask(observation: Any, info: Mapping | None) -> tuple[Any, Any]:
    mask = info.get("action_mask") if info else None
    if mask is None and isinstance(observation, Mapping):
        mask = observation.get("action_mask")
    return observation, mask


class Spiel(Table):
    def __init__(self, game: "pyspiel.Game") -> None:
        kind = game.get_type()
        if kind.dynamics == kind.Dynamics.MEAN_FIELD:
            raise InputError(f"{kind.short_name} is a mean-field game, which no agent trains on.")
        if not (kind.provides_information_state_tensor or kind.provides_observation_tensor):
            raise InputError(f"The game {kind.short_name} has no tensor for a network to observe.")
        self.source, self.agents = game, range(game.num_players())
        by_utility = {kind.Utility.IDENTICAL: "shared", kind.Utility.GENERAL_SUM: "mixed"}
        self.interests = by_utility.get(kind.utility, "opposed") if self.agents[-1] else "shared"
        is_open = kind.information == kind.Information.PERFECT_INFORMATION
        self.hides = not is_open or kind.dynamics != kind.Dynamics.SEQUENTIAL

    def spaces(self, agent: Any) -> tuple[gym.Space, gym.Space]:
        game = self.source
        has_states = game.get_type().provides_information_state_tensor
        size = (
            game.information_state_tensor_size if has_states else game.observation_tensor_size
        )()
        seen = gym.spaces.Box(-np.inf, np.inf, (size + len(self.agents),))
        return seen, gym.spaces.Discrete(game.num_distinct_actions())

    def reset(self, rng: np.random.Generator) -> Turn:
        self._state, self._rng = self.source.new_initial_state(), rng
        self._seen_by, self._paid = SpielView(self.source), [0.0] * len(self.agents)
        return self._turn()

    def step(self, actions: Mapping[Any, Any]) -> Turn:
        if self._state.is_simultaneous_node():
            self._state.apply_actions([actions.get(player, -1) for player in self.agents])
        else:
            self._state.apply_action(*actions.values())
        return self._turn()

    def render(self) -> np.ndarray:
        return drawn(str(self._state))

    def _turn(self) -> Turn:
        state = self._state
        while state.is_chance_node():
            outcomes, draw = state.chance_outcomes(), self._rng.random()
            chosen = (outcome for outcome, odds in outcomes if (draw := draw - odds) < 0)
            state.apply_action(next(chosen, outcomes[-1][0]))
        before, self._paid = self._paid, state.returns()
        rewards = {player: self._paid[player] - before[player] for player in self.agents}
        due = {player: self._seen_by(state, player) for player in movers_in(state)}
        return Turn(due, rewards)


def movers_in(state: "pyspiel.State") -> list[int]:
    if state.is_simultaneous_node():
        return [player for player in range(state.num_players()) if state.legal_actions(player)]
    return [player] if (player := state.current_player()) >= 0 else []


class SpielView:
    """A player's information state, or else observation, then who it is. And its mask."""

    def __init__(self, game: "pyspiel.Game") -> None:
        has_states = game.get_type().provides_information_state_tensor
        self._method = "information_state_tensor" if has_states else "observation_tensor"
        self._players, self._actions = range(game.num_players()), game.num_distinct_actions()

    def __call__(self, state: "pyspiel.State", player: int) -> tuple[np.ndarray, np.ndarray]:
        seen = [*getattr(state, self._method)(player), *[p == player for p in self._players]]
        legal = np.zeros(self._actions, bool)
        legal[state.legal_actions(player)] = True
        return np.array(seen, np.float32), legal


class ByRules(Table):
    """A game for two, as the agents that play against a bot see it."""

    agents, interests = (0, 1), "opposed"

    def __init__(self, rules: Rules, hides: bool) -> None:
        self._rules, self.source, self.hides = rules, rules.game, hides

    def spaces(self, agent: Any) -> tuple[gym.Space, gym.Space]:
        return self._rules.observation_space, self._rules.action_space

    def reset(self, rng: np.random.Generator) -> Turn:
        self._state, self._rng, self._moves = self._rules.start(rng), rng, 0
        return self._turn()

    def step(self, actions: Mapping[Any, Any]) -> Turn:
        (action,) = actions.values()
        self._state, self._moves = self._rules.move(self._state, action, self._rng), self._moves + 1
        return self._turn()

    def render(self) -> np.ndarray:
        return drawn(self.source.render(self._state))

    def _turn(self) -> Turn:
        game, state = self.source, self._state
        if self._rules.over(state) or self._moves >= self._rules.limit:
            return Turn({}, {player: game._payoff(state, player) for player in self.agents})
        return Turn({game.player(state): observe(game, state)})
