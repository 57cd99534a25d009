"""PPO's final scores on held-out episodes, each from `deadreckon train ppo` with its defaults.

Validation is off, which changes no weight. The first three tasks take about 32 CPU-minutes.
"""

import argparse

from harness import header, row, train

STEPS = {
    "LunarLander-v3": 1_000_000,
    "HalfCheetah-v5": 1_000_000,
    "Hopper-v5": 1_000_000,
    "CartPole-v1": 50_000,
    "Acrobot-v1": 50_000,
    "Pendulum-v1": 100_000,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--envs", nargs="+", choices=STEPS, default=list(STEPS))
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
options = parser.parse_args()

header("Environment", "Seed", "Steps", "Score", "95% interval", "CPU-s")
for seed in options.seeds:
    for env in options.envs:
        flags = "--env", env, "--seed", seed, "--steps", STEPS[env], "--eval-every", 0
        summary, cost = train("ppo", *flags, "--no-video")
        interval = "{:.4g} to {:.4g}".format(*summary["interval"])
        row(env, seed, STEPS[env], summary["score"], interval, cost.cpu_seconds)
