"""The game that a config names, and how long a run needs for it."""

import math

import numpy as np

from deadreckon.agents.alphazero.config import AlphaZeroConfig
from deadreckon.agents.alphazero.network import kind_of
from deadreckon.envs.making import split_opponent
from deadreckon.errors import InputError
from deadreckon.games.rules import Rules, legal_moves
from deadreckon.runtime.seeds import preserve_rng
from deadreckon.train.environment import maker_for

_FEWEST_STEPS = 20_000
# Limits that keep a run to about half an hour of one slow core: by the cost of the rules, and by
# the cost of the network, in steps times cells of the board.
_MOST_STEPS, _MOST_BATCHED_STEPS = 600_000, 1_100_000
_CELL_STEPS = {"tower": 13_000_000, "columns": 21_000_000, "patches": 46_000_000}
_LEAVES_PER_STEP = 16


def rules_for(config: AlphaZeroConfig) -> Rules:
    if split_opponent(config.env)[1]:
        raise InputError(
            "alphazero trains against itself, so leave out the @OPPONENT. mcts_simulations sets "
            "the strength of the bot that it is scored against."
        )
    with preserve_rng():
        rules = maker_for(config).rules()
    if rules is None or rules.game._players != 2:
        raise InputError(
            f"alphazero needs a game for two, and {config.subject} is not one. Use muzero, or "
            "write it as a deadreckon.games.Game."
        )
    return rules


def usual_steps(config: AlphaZeroConfig) -> int:
    """The default length of a run: in proportion to the game tree, up to what a core affords."""
    rules, rng = rules_for(config), np.random.default_rng(0)
    leaves = np.mean([_game_tree_size(rules, rng) for _ in range(32)])
    shape = rules.observation_space.shape
    most = _MOST_BATCHED_STEPS if rules.batched else _MOST_STEPS
    kind = kind_of(config, shape, rules.game.actions)
    affordable = _CELL_STEPS.get(kind, _CELL_STEPS["tower"]) / math.prod(shape[1:])
    steps = max(_FEWEST_STEPS, min(leaves / _LEAVES_PER_STEP, affordable, most))
    stride = config.envs * config.moves
    return math.ceil(steps / stride) * stride


def _game_tree_size(rules: Rules, rng: np.random.Generator) -> int:
    """Knuth's estimate: the product of the numbers of choices along one random game."""
    leaves, state = 1, rules.game.start()
    while not rules.over(state) and leaves < 100 * _LEAVES_PER_STEP * _MOST_BATCHED_STEPS:
        moves = legal_moves(rules.game, state)
        leaves, state = leaves * len(moves), rules.game.step(state, int(rng.choice(moves)))
    return leaves
