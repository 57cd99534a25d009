"""Scoring a planner on held-out windows, and checking its sets on videos they have not seen."""

import warnings
from typing import NamedTuple

import numpy as np

from deadreckon import ops
from deadreckon.agents.procedure import metrics
from deadreckon.agents.procedure.conformal import Calibration, never_empty, scores_of, videos_needed
from deadreckon.agents.procedure.distribution import WIDTH
from deadreckon.agents.procedure.observations import narrowed
from deadreckon.agents.procedure.policy import ProcedurePlanner
from deadreckon.agents.procedure.progress import reporting
from deadreckon.data.procedures import PlanWindows
from deadreckon.runtime import nested

_FOLDS = 10
_COUNTED = 200_000  # Plans looked at for each step, to size a set. Larger sets are estimated.


class Predictions(NamedTuple):
    """What is kept of the forecasts for N windows."""

    plan: np.ndarray  # [N, T], the most probable.
    samples: np.ndarray  # [N, S, T]
    marginals: np.ndarray  # [N, T, A]
    task: np.ndarray  # [N]
    scores: np.ndarray  # [N, 1 + T], of the true plans.
    best: np.ndarray  # [N]: the probability of `plan`.


def predict(planner: ProcedurePlanner, windows: PlanWindows) -> Predictions:
    rows, forecasts = [], planner.forecast(windows.start, windows.goal)
    forecasts = reporting(forecasts, len(windows), "scoring window")
    for (plans, samples, tasks), true in zip(forecasts, windows.plan, strict=True):
        (plan,), (best,) = plans.best(1)
        rows.append((plan, samples, plans.marginals, tasks.argmax(), scores_of(plans, true), best))
    return Predictions(*map(np.array, zip(*rows, strict=True)))


def narrow_scores(planner: ProcedurePlanner, windows: PlanWindows, rows: int) -> np.ndarray:
    """[N, 1 + T]: the true plans' scores when the planner is given only the middle `rows`."""
    forecasts = planner.forecast(narrowed(windows.start, rows), narrowed(windows.goal, rows))
    forecasts = reporting(forecasts, len(windows), f"calibrating {rows}-row window")
    pairs = zip(forecasts, windows.plan, strict=True)
    return np.array([scores_of(forecast.distribution, true) for forecast, true in pairs])


def plan_quality(predictions: Predictions, windows: PlanWindows) -> dict[str, float]:
    return {
        **metrics.plan_metrics(predictions.plan, windows.plan),
        "top5_accuracy": ops.top_k_accuracy(predictions.marginals, windows.plan, k=5),
        **metrics.mode_metrics(predictions.samples, windows.plan),
        "task_accuracy": float((predictions.task == windows.task).mean()),
    }


def crossed_floors(calibration: Calibration, level: float, strict: bool) -> np.ndarray:
    """[N, 1 + T]: by cross-validation, each window's floors as set without its video."""
    fold = np.unique(calibration.video, return_inverse=True)[1] % _FOLDS
    others = [nested.take(calibration, fold != k) for k in range(_FOLDS)]
    if others[0].videos < videos_needed(level) <= calibration.videos:
        warnings.warn(
            "There are enough videos to calibrate, but too few to leave some out and check the "
            "sets. The coverage and set size reported are those of full sets. Add videos.",
            stacklevel=1,
        )
    return np.array([rest.floors(level, strict) for rest in others])[fold]


def set_quality(
    planner: ProcedurePlanner, windows: PlanWindows, predicted: Predictions, floors: np.ndarray
) -> dict[str, float]:
    """Forecasts again to size the sets, since the votes may not all have fitted in memory."""
    floors = never_empty(floors, predicted.best, predicted.marginals)
    covered = np.exp(-predicted.scores) >= floors
    forecasts = planner.forecast(windows.start, windows.goal)
    pairs = zip(reporting(forecasts, len(windows), "sizing set"), floors[:, 0], strict=True)
    width = min(WIDTH, 1 + _COUNTED // len(planner.actions))
    sizes = [float(forecast.distribution.count(floor, width)) for forecast, floor in pairs]
    return {
        "coverage": float(covered[:, 0].mean()),
        "set_size": float(np.mean(sizes)),
        "step_coverage": float(covered[:, 1:].mean()),
        "step_set_size": float((predicted.marginals >= floors[:, 1:, None]).sum(-1).mean()),
    }
