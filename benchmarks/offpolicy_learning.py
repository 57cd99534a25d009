"""SAC's and DQN's final scores on held-out episodes, each from a plain `deadreckon train`.

Only Pendulum has tuned values.
"""

import argparse

from harness import header, row, train

# For each: the agent, the seeds, and any flags.
TASKS = {
    "Pendulum-v1": ("sac", range(5), []),
    "InvertedPendulum-v5": ("sac", range(3), []),
    "HalfCheetah-v5": ("sac", range(3, 6), ["--steps", 100_000, "--eval-every", 0]),
    "CartPole-v1": ("dqn", range(5), []),
    "Acrobot-v1": ("dqn", range(1), ["--steps", 30_000]),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--envs", nargs="+", choices=TASKS, default=list(TASKS))
parser.add_argument("--seeds", type=int, nargs="+", help="default: 1 to 5 of them, by task")
options = parser.parse_args()

header("Agent", "Environment", "Seed", "Steps", "Score", "95% interval", "CPU-s")
for env in options.envs:
    agent, seeds, flags = TASKS[env]
    for seed in options.seeds or seeds:
        summary, cost = train(agent, "--env", env, "--seed", seed, "--no-video", *flags)
        interval = "{:.4g} to {:.4g}".format(*summary["interval"])
        score, steps = summary["score"], summary.get("stopped_at") or summary["steps"]
        row(agent, env, seed, steps, score, interval, cost.cpu_seconds)
