"""SAC's and DQN's final scores on held-out episodes, each from a plain `deadreckon train`.

The tasks without a target have no tuned values: they show what the defaults do in a short run.
"""

import argparse

from harness import header, row, train

# For each: the agent, the target, the number of seeds, and any flags.
TASKS = {
    "Pendulum-v1": ("sac", -200, 5, []),
    "CartPole-v1": ("dqn", 475, 5, []),
    "MinAtar/Breakout-v1": ("dqn", 8, 3, []),
    "InvertedPendulum-v5": ("sac", 950, 3, []),
    "Acrobot-v1": ("dqn", None, 1, ["--steps", 30_000]),
    "Reacher-v5": ("sac", None, 1, ["--steps", 5_000]),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--envs", nargs="+", choices=TASKS, default=list(TASKS))
parser.add_argument("--seeds", type=int, nargs="+", help="default: 1 to 5 of them, by task")
options = parser.parse_args()

header("Agent", "Environment", "Seed", "Steps", "Score", "95% interval", "Target", "CPU-s")
for env in options.envs:
    agent, target, seeds, flags = TASKS[env]
    for seed in options.seeds or range(seeds):
        summary, cost = train(agent, "--env", env, "--seed", seed, "--no-video", *flags)
        interval = "{:.4g} to {:.4g}".format(*summary["interval"])
        score = summary["score"]
        row(agent, env, seed, summary["steps"], score, interval, target or "", cost.cpu_seconds)
