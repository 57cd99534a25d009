"""SAC's and DQN's final scores on held-out episodes, each from a plain `deadreckon train`."""

import argparse

from harness import SEEDS, header, row, train

TASKS = {  # The agent, and any flags.
    "InvertedPendulum-v5": "sac",
    "HalfCheetah-v5": "sac --steps 100000 --eval-every 0",
    "CartPole-v1": "dqn",
    "Acrobot-v1": "dqn --steps 30000",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--envs", nargs="+", choices=TASKS, default=list(TASKS))
parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
options = parser.parse_args()

header("Agent", "Environment", "Seed", "Steps", "Score", "95% interval", "CPU-s")
for env in options.envs:
    agent, *flags = TASKS[env].split()
    for seed in options.seeds:
        summary, cost = train(agent, "--env", env, "--seed", seed, "--no-video", *flags)
        interval = "{:.4g} to {:.4g}".format(*summary["interval"])
        score, steps = summary["score"], summary.get("stopped_at") or summary["steps"]
        row(agent, env, seed, steps, score, interval, cost.cpu_seconds)
