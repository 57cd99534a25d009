"""A game as the library plays it: with chance resolved, in batches, and with its faults named."""

from typing import Generic

import gymnasium as gym
import numpy as np

from deadreckon.errors import InputError
from deadreckon.games.base import CHANCE, Board, Game, State

LONGEST = 10_000
"""The moves after which a game is taken never to end."""


def observe(game: Game[State], state: State) -> tuple[np.ndarray, np.ndarray]:
    """What an agent sees of a state, and its mask: `policy.act(observation, legal=mask)`.

    The observation is the game's own with one more plane, or number: the player to move.
    """
    over = game.result(state) is not None
    seen, legal = np.array(game.observe(state), np.float32), np.zeros(game.actions, bool)
    if game._players == 2:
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


class Rules(Generic[State]):
    """`start` and `move` give states that a player is to move in, or that have ended."""

    def __init__(self, game: Game[State], longest: int) -> None:
        self.game, self.longest = game, longest
        """`longest` is about how many moves a long game has."""
        self.width = max(game.actions, game.outcomes)
        self.batched = type(game).step_batch is not Game.step_batch
        shape = observe(game, self.start(np.random.default_rng(0)))[0].shape
        # With bounds, networks would centre these mostly empty planes, and see mostly -1.
        kind = Board if len(shape) == 3 and game._players == 2 else gym.spaces.Box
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
        while game.result(state) is None and game.player(state) == CHANCE:
            outcomes = legal_moves(game, state)
            drawn = int(np.searchsorted(np.cumsum(game.odds(state)), rng.random()))
            outcome = int(outcomes[min(drawn, len(outcomes) - 1)])
            state = game.step(state, outcome)
            if history is not None:
                history.append(outcome)
        return state

    def opening(
        self, moves: int, rng: np.random.Generator, history: list[int] | None = None
    ) -> State:
        """The state after so many random moves, less any that would have ended the game."""
        history = [] if history is None else history
        state = self.settle(self.game.start(), rng, history)
        for _ in range(moves):
            taken = [int(rng.choice(legal_moves(self.game, state)))]
            if not self.over(after := self.settle(self.game.step(state, taken[0]), rng, taken)):
                state = after
                history += taken
        return state

    def check_length(self, moves: int) -> None:
        if moves > LONGEST:
            raise never_ends(self.game)


def never_ends(game: Game) -> InputError:
    return InputError(
        f"The game {game._name} never ends: one went on for {LONGEST:,} moves. Give it a rule "
        "for a draw, such as a limit on moves that its state counts."
    )
