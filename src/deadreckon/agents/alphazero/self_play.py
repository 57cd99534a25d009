"""Many games at once, in which a policy makes every move."""

from collections.abc import Callable

import numpy as np

from deadreckon.agents.alphazero.config import AlphaZeroConfig
from deadreckon.agents.alphazero.network import EvaluationCache
from deadreckon.agents.alphazero.policy import AlphaZeroPolicy, searched_value
from deadreckon.agents.alphazero.puzzles import Solutions
from deadreckon.envs.step import Step
from deadreckon.games.rules import legal_moves
from deadreckon.runtime import ranks
from deadreckon.runtime.seeds import generator
from deadreckon.search import Subtrees
from deadreckon.types import StateDict, Values

_SCOUTING, _MOST_SCOUTING = 4, 2_400_000  # Random moves, for each step of the run and in all.


class SelfPlay:
    """A game is saved as its moves, chance's too, so its states may be any Python values."""

    def __init__(self, policy: AlphaZeroPolicy, config: AlphaZeroConfig) -> None:
        self._policy, self._rules, self._config = policy, policy.rules, config
        self._rng = generator(config.seed, "self-play", ranks.rank())
        self._solutions, self._has_begun = Solutions(), False
        self._histories: list[list[int]] = [[] for _ in range(config.envs)]
        self._states = [self._opening(history) for history in self._histories]

    def play(self, keep: Callable[[Step], None]) -> Values:
        """Make `moves` moves in each game, and `keep` each. Rewards and values are player 0's."""
        if not self._has_begun and (known := self._policy.network.results):
            moves = min(_MOST_SCOUTING, _SCOUTING * self._config.steps)
            self._solutions.scout(self._rules, known.extremes[0].item(), moves, self._rng)
        self._has_begun = True
        kept = Subtrees(), EvaluationCache(self._policy.network)  # Until the network changes.
        ended = [game for _ in range(self._config.moves) for game in self._move(keep, *kept)]
        if not ended:
            return {}
        lengths, results = np.array(ended).T
        if self._rules.players == 1:
            return {"episode/length": lengths.mean(), "episode/return": results.mean()}
        return {
            "episode/length": lengths.mean(),
            "episode/player_0_wins": (results > 0).mean(),
            "episode/draws": (results == 0).mean(),
        }

    def state_dict(self) -> StateDict:
        return {
            "rng": self._rng.bit_generator.state,
            "moves": np.array([move for moves in self._histories for move in moves], np.int64),
            "lengths": np.array([*map(len, self._histories)]),
            "solutions": self._solutions.state_dict(),
        }

    def load_state_dict(self, state: StateDict) -> None:
        self._rng.bit_generator.state = state["rng"]
        self._has_begun = True
        self._solutions.load_state_dict(state.get("solutions", {"games": []}))
        games = np.split(state["moves"], np.cumsum(state["lengths"])[:-1])
        self._histories = [moves.tolist() for moves in games]
        self._states = [*map(self._rules.replay, self._histories)]

    def _move(
        self, keep: Callable[[Step], None], trees: Subtrees, cache: EvaluationCache
    ) -> list[tuple[int, float]]:
        """Returns the length and the result of each game that this ends."""
        rules, game, states = self._rules, self._rules.game, self._states
        found = self._policy.search_quickly(states, self._rng, 1.0, trees, cache)
        seen, legal = self._observed(), np.zeros((len(states), game.actions), bool)
        side = np.array([1 - 2 * game.player(state) for state in states], np.float32)
        follows, results, ended = found.action.copy(), np.full(len(states), np.nan), []
        for index, history in enumerate(self._histories):
            legal[index, legal_moves(game, states[index])] = True
            history.append(action := int(found.action[index]))
            length = len(history)
            states[index] = rules.settle(game.step(states[index], action), self._rng, history)
            if (result := game.result(states[index])) is None and length >= rules.limit:
                result = rules.called_off(states[index], self._rng)
            if result is not None:
                results[index] = result
                ended.append((len(history), result))
            if result is not None or len(history) > length:  # It is over, or chance has moved.
                follows[index] = -1
        trees.descend(follows)
        over = ~np.isnan(results)
        policy = found.policy[:, : game.actions]
        value = side * self._policy.worth(searched_value(found))
        outcome = np.nan_to_num(results), self._observed(), over, np.zeros_like(over)
        extras = {"policy": policy, "legal": legal, "value": value}
        keep(Step(seen, found.action, *outcome, first=None, extras=extras))
        for index in np.flatnonzero(over).tolist():
            history, begun = self._histories[index], []
            if known := self._policy.network.results:
                result, worst = float(np.float32(results[index])), known.extremes[0].item()
                begun = self._solutions.after(result, history, worst, self._rng)
            history[:] = begun
            states[index] = self._opening(history)
        return ended

    def _observed(self) -> np.ndarray:
        """As `games.observe` gives them, in a fraction of its time."""
        game, states = self._rules.game, self._states
        seen = np.empty((len(states), *self._rules.observation_space.shape), np.float32)
        seen[:, :-1] = np.array([*map(game.observe, states)])
        last = self._policy.clock or game.player
        seen[:, -1].T[...] = [0 if self._rules.over(s) else last(s) for s in states]
        return seen

    def _opening(self, history: list[int]) -> object:
        """A random opening, since good play alone never reaches positions after mistakes."""
        longest = min(self._config.opening, self._rules.longest * 2 // 3)
        return self._rules.opening(int(self._rng.integers(longest + 1)), self._rng, history)
