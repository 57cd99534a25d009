"""`deadreckon train procedure` on the five folds of 50 Salads, with a baseline and ablations.

DATA holds fold1 to fold5, each with steps.csv and features.npz. A seed takes about 4 CPU-minutes.
"""

import argparse
import copy
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
from harness import header, row, train
from procedure_baselines import at_least, mlp_and_viterbi, plan_frequencies, random_splits

from deadreckon.agents.catalogue import open_policy
from deadreckon.agents.procedure.evaluation import predict
from deadreckon.agents.procedure.experiment import Experiment, saved_splits
from deadreckon.agents.procedure.metrics import plan_metrics
from deadreckon.config.settings import override
from deadreckon.runtime import nested

QUALITY = ["success_rate", "accuracy", "iou"]
SUMMARY = ["top5_accuracy", "mode_precision", "mode_recall", "coverage", "set_size"]
SUMMARY += ["step_coverage", "step_set_size", "prior"]


def contenders(saved, splits, seed):
    """Each way to plan, with its plans for the test windows."""
    planner, config, test = saved.module, saved.config, splits.test
    seen = nested.concatenate([splits.train, splits.validation])
    yield "MLP and Viterbi", mlp_and_viterbi(seen, test, len(planner.actions), seed)

    plain = override(config, {"augment.noise": 0, "augment.blend": 0})
    torch.manual_seed(seed)
    experiment = Experiment(plain, torch.device("cpu"))
    for step in range(config.steps):
        experiment.advance(step)
    experiment.policy.fit_exponents(splits.validation)
    unaugmented = predict(experiment.policy, test)
    yield "One sample, no augmentation", unaugmented.samples[:, 0]

    without_prior = copy.deepcopy(planner)
    without_prior.exponents.copy_(torch.tensor([1, 0]))
    voted = predict(without_prior, test)
    yield "+ augmentation", voted.samples[:, 0]
    ballots = (Counter(map(tuple, drawn)) for drawn in voted.samples.tolist())
    yield "+ the commonest of the samples", np.array([max(b, key=b.get) for b in ballots])
    yield "+ soft votes instead", voted.plan
    yield "+ transition prior (the default)", predict(planner, test).plan
    yield "The default without augmentation", unaugmented.plan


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
    yield "Training frequencies", random_splits(theirs, video, their_sizes)
    yield "Planner, strict", random_splits(ours, video, our_sizes, strict=True, splits=100)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--horizons", type=int, nargs="+", default=[3, 4])
options = parser.parse_args()
torch.set_num_threads(1)

for horizon in options.horizons:
    quality, sets, summaries, seconds = defaultdict(list), defaultdict(list), [], []
    for seed in options.seeds:
        folds = []
        for fold in range(1, 6):
            flags = "--data", options.data / f"fold{fold}", "--horizon", horizon, "--seed", seed
            with tempfile.TemporaryDirectory() as folder:
                summary, cost = train("procedure", *flags, folder=folder)
                saved = open_policy(folder, "cpu")
            splits = saved_splits(saved)
            for name, plans in contenders(saved, splits, seed):
                measured = plan_metrics(plans, splits.test.plan)
                quality[name].append([measured[key] for key in QUALITY])
            summaries.append([summary[key] for key in SUMMARY])
            seconds.append(cost.cpu_seconds)
            folds.append((saved.module, splits))
        for name, figures in set_checks(folds):
            sets[name].append(figures)
    header(f"T={horizon}", *QUALITY, "success_rate by seed")
    for name, figures in quality.items():
        by_seed = np.array(figures)[:, 0].reshape(-1, 5).mean(1)
        row(name, *np.mean(figures, axis=0), ", ".join(f"{rate:.3f}" for rate in by_seed))
    header(*SUMMARY, "Most CPU-s for a fold")
    row(*np.mean(summaries, axis=0), max(seconds))
    header("Sets at 0.9, on random halves", "Coverage", "Its deviation between splits", "Plans")
    for name, figures in sets.items():
        row(name, *np.mean(figures, axis=0))
