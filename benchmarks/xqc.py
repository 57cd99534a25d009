"""xqc's defaults after 100,000 steps of five MuJoCo tasks, beside the published results.

Each finished run is kept in --dir, so the command goes on where it was stopped.
"""

import argparse
import json
import statistics
from pathlib import Path

from harness import SEEDS, header, row, train

# XQC's published mean at 100,000 steps, and the best of any published method at a million.
TASKS = {
    "HalfCheetah-v4": (8_597, 15_420),
    "Hopper-v4": (2_828, 4_151),
    "Walker2d-v4": (3_612, 7_346),
    "Ant-v4": (3_018, 7_612),
    "Humanoid-v4": (3_265, 12_606),
}
FLAGS = "--eval-every", 0, "--test-episodes", 20, "--random-episodes", 0, "--no-video"


def result(env, seed):
    """The last policy's score, and the CPU-minutes of the whole command."""
    kept = options.dir / f"{env}-{seed}.json"
    if not kept.exists():
        summary, cost = train("xqc", "--env", env, "--seed", seed, *FLAGS)
        kept.write_text(json.dumps([summary["score"], cost.cpu_seconds / 60]))
    return json.loads(kept.read_text())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
parser.add_argument("--dir", type=Path, default=Path("runs/xqc"))
options = parser.parse_args()
options.dir.mkdir(parents=True, exist_ok=True)

shares = []
header("Task", "Scores", "The paper's", "Share", "CPU-minutes")
for env in options.tasks:
    scores, minutes = zip(*(result(env, seed) for seed in options.seeds), strict=True)
    shares.append(statistics.mean(scores) / TASKS[env][1])
    row(env, [*map(round, scores)], TASKS[env][0], shares[-1], [round(m, 1) for m in minutes])
print(f"\nThe mean share is {statistics.mean(shares):.3f}.")
