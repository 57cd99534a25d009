"""Positions of self-play per CPU-second, beside the actor of OpenSpiel's Python AlphaZero.

Both sides have a tower of two residual blocks of 32 channels, and neither trains it. The peer reads
a board's planes as its rows, so its convolutions cover fewer cells than ours.
"""

import argparse
import time

import torch
from harness import HERE, header, measure, peer_python, row

from deadreckon.agents.alphazero.recipes import ALPHAZERO
from deadreckon.agents.alphazero.trainer import SelfPlayTrainer

BLOCKS, CHANNELS = 2, 32
XLA = {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"}


def ours(game, simulations, seconds):
    settings = {
        "env": f"OpenSpiel/{game}",
        "warmup": 10**5,
        "opening": 40,  # Games are then at every stage, as the peer's are over its whole games.
        "model": {"network": "tower", "blocks": BLOCKS, "channels": CHANNELS},
        "search": {"self_play_simulations": simulations},
    }
    trainer = SelfPlayTrainer(ALPHAZERO.configure(settings), torch.device("cpu"))
    trainer.advance(0)
    began, positions = time.process_time(), 0
    while time.process_time() - began < seconds:
        trainer.advance(0)
        positions += trainer.stride
    return positions / (time.process_time() - began)


def theirs(game, simulations, seconds):
    script = HERE / "peers" / "open_spiel_self_play.py"
    sizes = "resnet", CHANNELS, BLOCKS, simulations, seconds
    output = measure(peer_python("open_spiel"), script, game, *sizes, env=XLA).output
    return [float(rate) for rate in output.splitlines()[-1].split()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=["connect_four"])
    parser.add_argument("--simulations", type=int, default=32)
    parser.add_argument("--seconds", type=int, default=8)
    options = parser.parse_args()
    torch.set_num_threads(1)
    header("Game", "Ours", "OpenSpiel's", "Ratio", "With `jax.jit` added", "Ratio")
    for game in options.games:
        case = game, options.simulations, options.seconds
        rate, (shipped, jitted) = ours(*case), theirs(*case)
        row(game, rate, shipped, rate / shipped, jitted, rate / jitted)
