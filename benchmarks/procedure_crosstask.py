"""The planner on CrossTask's real annotations, given the true task and both end steps.

DATA holds crosstask_release/. No video features are read: each step gets three rows that spell
out its task and action, and `deadreckon train procedure` runs on those. Other flags go to it.
"""

import argparse
import csv
import dataclasses
import json
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from harness import SEEDS, header, row, train

from deadreckon.agents.procedure.metrics import plan_metrics
from deadreckon.data import procedures


def write_answers_as_features(data, folder):
    actions, tasks, features = np.eye(len(data.actions)), np.eye(len(data.tasks)), {}
    with (folder / "steps.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["video", "task", "action", "start", "end", "split"])
        for video in data.videos:
            for i, step in enumerate(video.steps):
                names = video.name, data.tasks[video.task], data.actions[step.action]
                table.writerow([*names, 3 * i, 3 * i + 2, video.split])
            rows = [np.append(actions[step.action], tasks[video.task]) for step in video.steps]
            features[video.name] = np.repeat(rows, 3, axis=0).astype(np.float16)
    np.savez(folder / "features.npz", **features)


def most_frequent_plan(data, horizon):
    seen, tests = defaultdict(Counter), []
    for video in data.videos:
        for plan in procedures.plans_of(video, horizon):
            given = video.task, plan[0], plan[-1]
            if video.split == "train":
                seen[given][tuple(plan)] += 1
            else:
                tests.append((given, plan))
    guesses = [
        max(seen[given] or [(*plan[:1] * (horizon - 1), plan[-1])], key=seen[given].__getitem__)
        for given, plan in tests
    ]
    return plan_metrics(np.array(guesses), np.array([plan for _, plan in tests]))


# Chosen for diffusion on a fifth of the training videos, which then train with the rest.
TUNED = """--steps 2000 --batch-size 128 --weight-decay 0.1 --ema 0.998 --validation-share 0
--context 0"""
KEYS = "success_rate", "accuracy", "iou", "coverage", "set_size"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--horizon", type=int, default=3)
    parser.add_argument("--tested", type=Path, help="JSON whose keys are the test videos to keep")
    options, extra = parser.parse_known_args()
    crosstask = procedures.read(options.data)
    if options.tested:
        tested = json.loads(options.tested.read_text())
        kept = (v for v in crosstask.videos if v.split == "train" or v.name in tested)
        crosstask = dataclasses.replace(crosstask, videos=tuple(kept))
    header(f"T={options.horizon}", *KEYS, "CPU-s")
    counted = most_frequent_plan(crosstask, options.horizon)
    row("The most frequent training plan", *(counted.get(key, "") for key in KEYS), "")
    with tempfile.TemporaryDirectory() as scratch:
        write_answers_as_features(crosstask, Path(scratch))
        for seed in options.seeds:
            flags = "--data", scratch, "--horizon", options.horizon, "--seed", seed
            summary, cost = train("procedure", *flags, *TUNED.split(), *extra)
            row(f"Seed {seed}", *(summary[key] for key in KEYS), cost.cpu_seconds)
