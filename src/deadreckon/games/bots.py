"""Opponents that learn nothing: random play, and Monte Carlo tree search with random rollouts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic

import numpy as np

from deadreckon.errors import require
from deadreckon.games.base import CHANCE, State
from deadreckon.games.openspiel import SpielGame
from deadreckon.games.rules import Rules, legal_moves

Player = Callable[[Sequence[State], np.random.Generator], Sequence[int] | np.ndarray]
"""A move for each of some states. It draws randomness from the generator alone."""

_EXPLORATION = 2.0


def usual_simulations(rules: Rules) -> int:
    """What "mcts" has without a number. Rollouts in Python take a hundred times as long."""
    return 1_000 if _is_compiled(rules) else 100


def bot(rules: Rules[State], simulations: int) -> Player[State]:
    """MCTS, which is OpenSpiel's own for its games in C++. With 0 simulations, random play."""

    def choose(state: State, rng: np.random.Generator) -> int:
        if not simulations:
            return int(rng.choice(legal_moves(rules.game, state)))
        if not _is_compiled(rules):
            return _uct(rules, state, simulations, rng)
        spiel, seed = require("pyspiel", "games"), int(rng.integers(2**31))
        rollouts, game = spiel.RandomRolloutEvaluator(1, seed), state.get_game()  # type: ignore[attr-defined]
        mcts = spiel.MCTSBot(game, rollouts, _EXPLORATION, simulations, 1000, True, seed, False)
        return mcts.step(state)

    return lambda states, rng: [choose(state, rng) for state in states]


def _is_compiled(rules: Rules) -> bool:
    return isinstance(rules.game, SpielGame) and rules.game.compiled


@dataclass
class _Node(Generic[State]):
    state: State
    visits: int = 0
    total: float = 0.0  # Of player 0's results.
    children: dict[int, "_Node[State]"] = field(default_factory=dict)


def _uct(rules: Rules[State], state: State, simulations: int, rng: np.random.Generator) -> int:
    game, root = rules.game, _Node(state)
    for _ in range(simulations):
        path = [node := root]
        while not rules.over(node.state) and (node.visits or node is root):
            action = _select(rules, node, rng)
            if action not in node.children:
                node.children[action] = _Node(game.step(node.state, action))
            path.append(node := node.children[action])
        result = rules.play_out(node.state, rng)
        for node in path:
            node.visits, node.total = node.visits + 1, node.total + result
    sign = 1 - 2 * game.player(state)
    ranks = {action: (node.visits, sign * node.total) for action, node in root.children.items()}
    return max(ranks, key=ranks.__getitem__)


def _select(rules: Rules[State], node: _Node[State], rng: np.random.Generator) -> int:
    moves, player = legal_moves(rules.game, node.state), rules.game.player(node.state)
    if player == CHANCE:
        odds = np.array(rules.game.odds(node.state), float)
        return int(rng.choice(moves, p=odds / odds.sum()))
    if untried := [move for move in moves if move not in node.children]:
        return int(untried[rng.integers(len(untried))])

    def bound(move: int) -> float:
        child = node.children[move]
        bonus = _EXPLORATION * math.sqrt(math.log(node.visits) / child.visits)
        return (1 - 2 * player) * child.total / child.visits + bonus

    return int(max(moves, key=bound))
