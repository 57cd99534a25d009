"""Every lifelong method on CW10, with default settings and no video.

The first run also collects the demonstrations, unless they are cached.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from harness import SEEDS, header, row, train

METHODS = ["multitask", "er", "packnet", "sequential", "ewc", "agem"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
options = parser.parse_args()

header("Method", "Seed", "Final", "95% interval", "Just learned", "fwt", "nbt", "auc", "CPU-s")
for seed in options.seeds:
    for method in options.methods:
        with tempfile.TemporaryDirectory() as folder:
            flags = "--method", method, "--seed", seed, "--no-video"
            summary, cost = train("lifelong", *flags, folder=folder)
            scores = json.loads(Path(folder, "matrix.json").read_text())["scores"]
        learned = statistics.fmean(scores[min(task, len(scores) - 1)][task] for task in range(10))
        interval = "{:.2f} to {:.2f}".format(*summary["interval"])
        transfer = (summary[name] for name in ("fwt", "nbt", "auc"))
        row(method, seed, summary["score"], interval, learned, *transfer, cost.cpu_seconds)
