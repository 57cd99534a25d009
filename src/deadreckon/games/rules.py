"""A game as the library plays it: with chance resolved, in batches, and with its faults named."""

import functools
from collections.abc import Iterator
from typing import Generic

import gymnasium as gym
import numpy as np

from deadreckon.errors import InputError
from deadreckon.games.base import CHANCE, Board, Game, State

LONGEST = 10_000
"""The random moves after which a game is taken never to end."""

_SHORTEST_LIMIT = 500


def observe(game: Game[State], state: State) -> tuple[np.ndarray, np.ndarray]:
    """What an agent sees of a state, and its mask: `policy.act(observation, legal=mask)`.

    The observation is the game's own with one more plane, or number: the player to move.
    """
    over = game.result(state) is not None
    seen, legal = np.array(game.observe(state), np.float32), np.zeros(game.actions, bool)
    if game._shows_player:
        seen = np.concatenate([seen, np.full_like(seen[:1], 0 if over else game.player(state))])
    if not over:
        legal[legal_moves(game, state)] = True
    return seen, legal


def legal_moves(game: Game[State], state: State) -> list[int]:
    if not len(moves := game.legal(state)):
        raise InputError(
            f"The game {game._name} has no legal move before its end. Give it a result there, or "
            f"a move that passes. The state is:\n{game.render(state)}"
        )
    return list(moves)


def random_move(game: Game[State], state: State, rng: np.random.Generator) -> int:
    """Chance's by its odds, and a player's uniformly."""
    moves = game.legal(state)
    moves = moves if isinstance(moves, range) and moves else legal_moves(game, state)
    if game.player(state) != CHANCE or type(game).odds is Game.odds:
        return int(moves[int(rng.random() * len(moves))])
    drawn = int(np.searchsorted(np.cumsum(game.odds(state)), rng.random()))
    return int(moves[min(drawn, len(moves) - 1)])


class Rules(Generic[State]):
    """`start` and `move` give states that a player is to move in, or that have ended."""

    def __init__(self, game: Game[State], players: int, longest: int, outcomes: int = -1) -> None:
        """`longest` is about how many moves a long game has. `outcomes` are those of later dice."""
        self.game, self.players, self.longest = game, players, longest
        self.limit = max(_SHORTEST_LIMIT, 10 * longest)
        """The moves after which a game is `called_off`."""
        self.width = max(game.actions, game.outcomes if outcomes < 0 else outcomes)
        self.batched = type(game).step_batch is not Game.step_batch
        shape = observe(game, self.start(np.random.default_rng(0)))[0].shape
        # With bounds, networks would centre these mostly empty planes, and see mostly -1.
        kind = Board if len(shape) == 3 and game._shows_player else gym.spaces.Box
        self.observation_space = kind(-np.inf, np.inf, shape)
        self.action_space: gym.spaces.Discrete = gym.spaces.Discrete(game.actions)

    def over(self, state: State) -> bool:
        return self.game.result(state) is not None

    def start(self, rng: np.random.Generator) -> State:
        return self.settle(self.game.start(), rng)

    def move(self, state: State, action: int, rng: np.random.Generator) -> State:
        return self.settle(self.game.step(state, int(action)), rng)

    def settle(
        self, state: State, rng: np.random.Generator, history: list[int] | None = None
    ) -> State:
        """Let chance move until a player has to. Its moves are added to `history`."""
        game = self.game
        while game.result(state) is None and (player := game.player(state)):
            if player >= self.players:
                raise InputError(
                    f"The game {game._name} was taken for a puzzle, and now it is the turn of "
                    f"player {player}. Give it the attribute players = 2."
                )
            if player != CHANCE:
                break
            state = game.step(state, outcome := random_move(game, state, rng))
            if history is not None:
                history.append(outcome)
        return state

    def opening(
        self, moves: int, rng: np.random.Generator, history: list[int] | None = None
    ) -> State:
        """The state after `history` and so many random moves, less any that would end the game."""
        history = [] if history is None else history
        state = self.settle(self.replay(history), rng, history)
        for _ in range(LONGEST):
            if not self.over(state):
                break
            history.clear()
            state = self.settle(self.game.start(), rng, history)
        for _ in range(moves):
            taken = [int(rng.choice(legal_moves(self.game, state)))]
            if not self.over(after := self.settle(self.game.step(state, taken[0]), rng, taken)):
                state = after
                history += taken
        return state

    def replay(self, history: list[int]) -> State:
        return functools.reduce(self.game.step, history, self.game.start())

    def random_moves(self, rng: np.random.Generator) -> Iterator[tuple[State, int]]:
        """The players' in one game, each with the state that it is made in."""
        state = self.start(rng)
        for _ in range(self.limit):
            if self.over(state):
                return
            yield state, (action := random_move(self.game, state, rng))
            state = self.move(state, action, rng)

    def play_out(self, state: State, rng: np.random.Generator) -> float:
        """The result that random moves lead to."""
        for _ in range(LONGEST):
            if (result := self.game.result(state)) is not None:
                return result
            state = self.game.step(state, random_move(self.game, state, rng))
        return 0.0

    def called_off(self, state: State, rng: np.random.Generator) -> float:
        """The result of a game that goes on and on: a draw, or in a puzzle that of random moves."""
        return self.play_out(state, rng) if self.players == 1 else 0.0
