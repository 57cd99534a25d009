"""The actor of OpenSpiel's Python AlphaZero: prints its positions per CPU-second.

As shipped, its network runs without `jax.jit`. The second figure is with that added.
"""

import argparse
import time
import types

import jax
import numpy as np
import pyspiel
from open_spiel.python.algorithms.alpha_zero import alpha_zero, evaluator, model_linen

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("game")
parser.add_argument("model")
for number in ("width", "depth", "simulations", "seconds"):
    parser.add_argument(number, type=int)
options = parser.parse_args()

game = pyspiel.load_game(options.game)
sizes = game.observation_tensor_shape(), game.num_distinct_actions(), options.width, options.depth
shipped = model_linen.Model.build_model(options.model, *sizes, 1e-4, 1e-3, None)
compiled = jax.jit(shipped.inference)
jitted = types.SimpleNamespace(inference=lambda *seen: [*map(np.asarray, compiled(*seen))])
config = types.SimpleNamespace(
    uct_c=2, max_simulations=options.simulations, policy_epsilon=0.25, policy_alpha=1, verbose=False
)
silent = types.SimpleNamespace(print=len, opt_print=len)


def rate(model):
    judge = evaluator.AlphaZeroEvaluator(game, model)
    bots = [alpha_zero._init_bot(config, game, judge, evaluation=False) for _ in range(2)]
    judge.evaluate(game.new_initial_state())
    began, positions = time.process_time(), 0
    while time.process_time() - began < options.seconds:
        positions += len(alpha_zero._play_game(silent, 0, game, bots, 1, 10).states)
    return positions / (time.process_time() - began)


print(rate(shipped), rate(jitted))
