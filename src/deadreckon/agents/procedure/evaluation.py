"""Scoring a planner on held-out windows, and checking its sets on videos they have not seen."""

import warnings
from typing import NamedTuple

import numpy as np

from deadreckon import ops
from deadreckon.agents.procedure import metrics
from deadreckon.agents.procedure.conformal import Calibration, never_empty, scores_of, videos_needed
from deadreckon.agents.procedure.policy import ProcedurePlanner
from deadreckon.data.procedures import PlanWindows
from deadreckon.runtime import nested

_FOLDS = 10


class Predictions(NamedTuple):
    """What is kept of the forecasts for N windows."""

    plan: np.ndarray  # [N, T], the most probable.
    samples: np.ndarray  # [N, S, T]
    marginals: np.ndarray  # [N, T, A]
    task: np.ndarray  # [N]
    scores: np.ndarray  # [N, 1 + T], of the true plans.


def predict(planner: ProcedurePlanner, windows: PlanWindows) -> Predictions:
    forecasts = planner.forecast(windows.start, windows.goal)
    rows = [
        (plans.best(1).plans[0], samples, plans.marginals, tasks.argmax(), scores_of(plans, true))
        for (plans, samples, tasks), true in zip(forecasts, windows.plan, strict=True)
    ]
    return Predictions(*map(np.array, zip(*rows, strict=True)))


def plan_quality(predictions: Predictions, windows: PlanWindows) -> dict[str, float]:
    return {
        **metrics.plan_metrics(predictions.plan, windows.plan),
        "top5_accuracy": ops.top_k_accuracy(predictions.marginals, windows.plan, k=5),
        **metrics.mode_metrics(predictions.samples, windows.plan),
        "task_accuracy": float((predictions.task == windows.task).mean()),
    }


def crossed_floors(calibration: Calibration, level: float, strict: bool) -> np.ndarray:
    """[N, 1 + T]: for each calibration window, floors that were set without its video."""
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
    planner: ProcedurePlanner, windows: PlanWindows, floors: np.ndarray
) -> dict[str, float]:
    """Forecasts again, since the votes behind the scores may not all have fitted in memory."""
    rows = []
    forecasts = planner.forecast(windows.start, windows.goal)
    for (plans, _, _), true, calibrated in zip(forecasts, windows.plan, floors, strict=True):
        floor = never_empty(calibrated, plans)
        covered = np.exp(-scores_of(plans, true)) >= floor
        step_sizes = (plans.marginals >= floor[1:, None]).sum(1)
        size = float(plans.count(floor[0]))
        rows.append([covered[0], size, covered[1:].mean(), step_sizes.mean()])
    names = "coverage", "set_size", "step_coverage", "step_set_size"
    return dict(zip(names, np.mean(rows, axis=0).tolist(), strict=True))
