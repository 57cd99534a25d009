"""`deadreckon train procedure` on the five folds of 50 Salads, against a baseline.

DATA holds fold1 to fold5, each with steps.csv and features.npz. A seed takes about 2 CPU-minutes
at each horizon. Other flags go to `deadreckon train`, such as --context 0.
"""

import argparse
import dataclasses
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from harness import SEEDS, header, row, train
from procedure_baselines import at_least, mlp_and_viterbi, plan_frequencies, random_splits

from deadreckon.agents.catalogue import open_policy
from deadreckon.agents.procedure.evaluation import predict
from deadreckon.agents.procedure.metrics import plan_metrics
from deadreckon.agents.procedure.observations import resized
from deadreckon.agents.procedure.trainer import saved_splits
from deadreckon.data import procedures
from deadreckon.data.procedures.windows import rows_of
from deadreckon.runtime import nested

QUALITY = ["success_rate", "accuracy", "iou", "first_accuracy", "last_accuracy"]
SUMMARY = ["top5_accuracy", "mode_precision", "mode_recall", "coverage", "set_size"]
SUMMARY += ["step_coverage", "step_set_size", "prior"]
BASELINES = "MLP and Viterbi", "MLP and Viterbi, with the planner's rows"


def trained(*flags):
    with tempfile.TemporaryDirectory() as folder:
        summary, cost = train("procedure", *flags, folder=folder)
        saved = open_policy(folder, "cpu")
        return saved, saved_splits(saved), summary | {"seconds": cost.cpu_seconds}


def baselines(splits, actions, seed):
    """Trained on the validation videos too. Context is given as the means of three blocks."""

    def middle(rows):
        return resized(rows, 3)

    def blocks(rows):
        return np.stack([part.mean(1) for part in np.array_split(rows, 3, axis=1)], axis=1)

    for name, view in zip(BASELINES, [middle, blocks], strict=True):
        seen, test = (
            dataclasses.replace(windows, start=view(windows.start), goal=view(windows.goal))
            for windows in (nested.concatenate([splits.train, splits.validation]), splits.test)
        )
        yield name, mlp_and_viterbi(seen, test, actions, seed)


def hides_the_middle(saved):
    """[N]: for each test window, whether none of its rows lies inside one of its middle steps."""
    data, horizon, hidden = procedures.read(saved.config.data), saved.config.horizon, []
    for video, features in zip(data.videos, data.features(), strict=True):
        for i in range(len(video.steps) - horizon + 1 if video.split == "test" else 0):
            first, *middle, last = video.steps[i : i + horizon]
            rows = rows_of(first.start, last.end, len(features), saved.spec["context"])
            hidden.append(not any(((s.start <= rows) & (rows < s.end)).any() for s in middle))
    return np.array(hidden)


def paired_interval(differences, video):
    """95%, by a bootstrap over videos. All seeds of a video stay together."""
    index = np.unique(video, return_inverse=True)[1]
    totals, sizes = np.bincount(index, differences), np.bincount(index)
    drawn = np.random.default_rng(0).integers(len(sizes), size=(20_000, len(sizes)))
    return np.quantile(totals[drawn].sum(1) / sizes[drawn].sum(1), [0.025, 0.975])


def set_checks(folds):
    """Over all 50 videos, each scored by the fold that did not train on it."""
    ours, theirs, video, forecasts, tables = [], [], [], [], []
    for planner, splits in folds:
        test, seen = splits.test, np.concatenate([splits.train.plan, splits.validation.plan])
        tables.append((plan_frequencies(seen, len(planner.actions)), len(test)))
        ours += [*planner.calibration.scores[:, 0]]
        theirs += [*-np.log(tables[-1][0][tuple(test.plan.T)])]
        video += [*splits.videos[test.video]]
        forecasts += [found.distribution for found in planner.forecast(test.start, test.goal)]

    def our_sizes(floors):
        listed = (plans.best(10**6, floors.min()).probabilities for plans in forecasts)
        return np.array([at_least(probabilities, floors) for probabilities in listed]).clip(1)

    def their_sizes(floors):
        return np.vstack([np.tile(at_least(table, floors), (n, 1)) for table, n in tables])

    ours, theirs, video = map(np.array, (ours, theirs, video))
    yield "Planner", random_splits(ours, video, our_sizes)
    yield "Planner, strict", random_splits(ours, video, our_sizes, strict=True, splits=100)
    yield "Training frequencies", random_splits(theirs, video, their_sizes)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
parser.add_argument("--horizons", type=int, nargs="+", default=[3, 4])
options, extra = parser.parse_known_args()
torch.set_num_threads(1)

for horizon in options.horizons:
    quality, right, sets = defaultdict(list), defaultdict(list), defaultdict(list)
    summaries, video, hidden = [], [], []
    for seed in options.seeds:
        folds = []
        for fold in range(1, 6):
            flags = "--data", options.data / f"fold{fold}", "--horizon", horizon, "--seed", seed
            saved, splits, summary = trained(*flags, *extra)
            folds.append((saved.module, splits))
            plans = {"Planner": predict(saved.module, splits.test).plan}
            plans.update(baselines(splits, len(saved.module.actions), seed))
            for name, predicted in plans.items():
                measured = plan_metrics(predicted, splits.test.plan)
                quality[name].append([measured[key] for key in QUALITY])
                right[name] += [*(predicted == splits.test.plan).all(1)]
            summaries.append(summary)
            video += [*splits.videos[splits.test.video]]
            hidden += [*hides_the_middle(saved)]
        for name, figures in set_checks(folds):
            sets[name].append(figures)
    apart = f"success_rate on the {np.mean(hidden):.0%} whose rows show no middle step"
    header(f"T={horizon}", *QUALITY, "success_rate by seed", apart)
    for name, figures in quality.items():
        by_seed = ", ".join(f"{r:.3f}" for r in np.array(figures)[:, 0].reshape(-1, 5).mean(1))
        row(name, *np.mean(figures, axis=0), by_seed, np.mean(right[name], where=hidden))
    header("Paired, over all windows", "Difference in success_rate", "From", "To")
    for other in BASELINES:
        differences = np.subtract(right["Planner"], right[other], dtype=float)
        row(f"Planner minus {other}", differences.mean(), *paired_interval(differences, video))
    header(*SUMMARY, "Most CPU-s for a fold")
    means = (np.mean([summary[key] for summary in summaries]) for key in SUMMARY)
    row(*means, max(summary["seconds"] for summary in summaries))
    header("Sets at 0.9, on random halves", "Coverage", "Its deviation between splits", "Plans")
    for name, figures in sets.items():
        row(name, *np.mean(figures, axis=0))
