"""PPO's final scores on held-out episodes, each from `deadreckon train ppo` with its defaults.

Validation is off, which changes no weight.
"""

import argparse

from harness import SEEDS, header, row, train

ENVS, STEPS = ["LunarLander-v3", "HalfCheetah-v5", "Hopper-v5"], 1_000_000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--envs", nargs="+", default=ENVS)
parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
options = parser.parse_args()

header("Environment", "Seed", "Steps", "Score", "95% interval", "CPU-s")
for seed in options.seeds:
    for env in options.envs:
        flags = "--env", env, "--seed", seed, "--steps", STEPS, "--eval-every", 0
        summary, cost = train("ppo", *flags, "--no-video")
        interval = "{:.4g} to {:.4g}".format(*summary["interval"])
        row(env, seed, STEPS, summary["score"], interval, cost.cpu_seconds)
