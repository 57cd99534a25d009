"""The measures of the procedure-planning literature. Plans are arrays [N, T] of actions."""

import math
from collections import Counter, defaultdict

import numpy as np

from deadreckon.stats import success_interval

POOL = 256
"""Windows in a batch of the pooled IoU, which grows with this number."""

_GPUS = 8  # PDPP's published command deals the windows out to this many, which share each batch.


def plan_metrics(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    right = predicted == true
    return {
        "success_rate": float(right.all(1).mean()),
        "accuracy": float(right.mean()),
        "first_accuracy": float(right[:, 0].mean()),
        "last_accuracy": float(right[:, -1].mean()),
        "iou": float(np.mean(list(map(_iou, predicted, true)))),
        f"pooled_iou_{POOL}": _pooled_iou(predicted, true, 1),
        "pooled_iou_pdpp": _pooled_iou(predicted, true, _GPUS),
    }


def mode_metrics(samples: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """Each window's samples [N, S, T] against the true plans that begin and end like its own.

    Precision is the share of samples that are among them. Recall is the share of them, repeats
    counted, that were sampled.
    """
    modes: dict[tuple[int, int], Counter[tuple[int, ...]]] = defaultdict(Counter)
    for plan in true.tolist():
        modes[plan[0], plan[-1]][tuple(plan)] += 1
    precision, recall = [], []
    for drawn, plan in zip(samples, true.tolist(), strict=True):
        alike, sampled = modes[plan[0], plan[-1]], list(map(tuple, drawn.tolist()))
        precision.append(sum(one in alike for one in sampled) / len(sampled))
        recall.append(sum(alike[one] for one in set(sampled)) / alike.total())
    return {"mode_precision": float(np.mean(precision)), "mode_recall": float(np.mean(recall))}


def clustered_interval(successes: np.ndarray, video: np.ndarray) -> tuple[float, float]:
    """Wilson's interval, for as many independent trials as these correlated ones are worth."""
    _, index, sizes = np.unique(video, return_inverse=True, return_counts=True)
    rate, videos = float(successes.mean()), len(sizes)
    trials: float = videos  # All that is safe where there is no spread between videos to measure.
    if videos > 1 and 0 < rate < 1:
        excess = np.bincount(index, successes - rate) / len(successes)
        variance = np.square(excess).sum() * videos / (videos - 1)
        trials = rate * (1 - rate) / max(variance, rate * (1 - rate) / len(successes))
    return success_interval(rate * trials, float(trials))


def _pooled_iou(predicted: np.ndarray, true: np.ndarray, ranks: int) -> float:
    """Each rank pools every `ranks`-th window, padded as by PyTorch's DistributedSampler."""
    dealt = np.resize(np.arange(len(true)), (math.ceil(len(true) / ranks), ranks)).T
    size = POOL // ranks
    pools = [own[first : first + size] for own in dealt for first in range(0, len(own), size)]
    pooled = [_iou(predicted[pool], true[pool]) for pool in pools]
    return float(np.average(pooled, weights=[len(pool) for pool in pools]))


def _iou(one: np.ndarray, other: np.ndarray) -> float:
    ours, theirs = set(one.ravel().tolist()), set(other.ravel().tolist())
    return len(ours & theirs) / len(ours | theirs)
