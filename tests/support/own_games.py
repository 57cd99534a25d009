"""Small games that are solved, so that a test knows the right move."""

import functools

import numpy as np
import pettingzoo
import pyspiel

import deadreckon as dr


class Pile(dr.games.Game):
    """Take one to three stones. The last stone wins. A state is (stones, player)."""

    actions = 3

    def __init__(self, stones=10):
        self.stones = stones

    def start(self):
        return self.stones, 0

    def player(self, state):
        return state[1]

    def legal(self, state):
        return range(min(state[0], 3))

    def step(self, state, action):
        return state[0] - action - 1, 1 - state[1]

    def result(self, state):
        return None if state[0] else 2 * state[1] - 1

    def observe(self, state):
        return np.eye(self.stones + 1)[state[0]]

    def render(self, state):
        return f"{state[0]} stones"

    def move_name(self, state, action):
        return str(action + 1)


class Again(Pile):
    """Whoever takes three stones, and leaves some, has to move again."""

    def step(self, state, action):
        stones, other = super().step(state, action)
        return stones, state[1] if action == 2 and stones else other


class Wager(dr.games.Game):
    """Player 0 picks one of three coins. They win for it with 20%, 80% and 50%."""

    actions = 3

    def start(self):
        return ()

    def player(self, moves):
        return dr.games.CHANCE if moves else 0

    def legal(self, moves):
        return [0, 1] if moves else [0, 1, 2]

    def odds(self, moves):
        return [[0.2, 0.8], [0.8, 0.2], [0.5, 0.5]][moves[0]]

    def step(self, moves, action):
        return *moves, action

    def result(self, moves):
        return 1 - 2 * moves[1] if len(moves) == 2 else None

    def observe(self, moves):
        return [len(moves), sum(moves)]


def best_moves(game, state):
    """Those that keep the result of perfect play, in a game without chance."""
    results = {move: _solved(game, game.step(state, move)) for move in game.legal(state)}
    return {move for move, result in results.items() if result == _solved(game, state)}


@functools.cache
def _solved(game, state):
    if (result := game.result(state)) is not None:
        return result
    results = [_solved(game, game.step(state, move)) for move in game.legal(state)]
    return min(results) if game.player(state) else max(results)


def zoo_tic_tac_toe():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


def spiel_tic_tac_toe():
    return pyspiel.load_game("tic_tac_toe")
