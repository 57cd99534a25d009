"""The game that a config names, and how long a run needs for it."""

import math

import numpy as np

from deadreckon.agents.alphazero.config import AlphaZeroConfig
from deadreckon.agents.alphazero.network import kind_of
from deadreckon.envs.making import split_opponent
from deadreckon.errors import InputError
from deadreckon.games.checks import hides_information
from deadreckon.games.pettingzoo import ZooGame
from deadreckon.games.rules import Rules, random_move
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
    if rules is None:
        raise InputError(
            f"alphazero needs the rules of a game, and {config.subject} has none. Write it as a "
            "deadreckon.games.Game, or use ppo, or for discrete actions muzero."
        )
    if "games for two" not in config.kept and hides_information(rules):
        advice = " If the players do know it all, show it, or set perfect_information = True."
        raise InputError(
            f"The game {rules.game._name} hides information: what a player observes leaves out "
            "something that matters later, and a search would see it. Use ppo."
            + advice
            * (rules.game.perfect_information is None and not isinstance(rules.game, ZooGame))
        )
    if not rules.game._shows_player:  # A network here always has that plane.
        rules.game._shows_player = True
        return Rules(rules.game, rules.players, rules.longest)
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
        leaves *= len(rules.game.legal(state))
        state = rules.game.step(state, random_move(rules.game, state, rng))
    return leaves
