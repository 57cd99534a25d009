"""Comparing algorithms from a few runs each, after Agarwal and others (NeurIPS 2021).

Scores are an array [runs] or [runs, tasks], or a dict of [runs] arrays by task, which lets the
tasks have different numbers of runs. Intervals come from a stratified percentile bootstrap: runs
are drawn again within each task. With under ten runs of a single task they are too narrow.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from deadreckon.errors import InputError

Scores: TypeAlias = ArrayLike | Mapping[str, ArrayLike]

_VALUES_AT_ONCE = 2**22


def interquartile_mean(scores: Scores) -> float:
    """The mean of the middle half of all scores. Put the tasks on one scale first."""
    return float(_middle_mean(*_by_task(scores).values()))


def interquartile_interval(
    scores: Scores, confidence: float = 0.95, *, resamples: int = 20_000, seed: int = 0
) -> tuple[float, float]:
    """The interval of `interquartile_mean`."""
    return _bootstrap(_middle_mean, [*_by_task(scores).values()], confidence, resamples, seed)


def probability_of_improvement(scores: Scores, baseline: Scores) -> float:
    """The chance that a run scores above a run of `baseline`, on a task picked at random.

    A tie counts half. Only the order within a task matters, so the tasks need no common scale.
    """
    return float(_share_of_wins(*_pairs(scores, baseline)))


def improvement_interval(
    scores: Scores,
    baseline: Scores,
    confidence: float = 0.95,
    *,
    resamples: int = 5_000,
    seed: int = 0,
) -> tuple[float, float]:
    """The interval of `probability_of_improvement`."""
    return _bootstrap(_share_of_wins, _pairs(scores, baseline), confidence, resamples, seed)


def middle_half(count: int) -> slice:
    """Which of `count` sorted values the interquartile mean keeps. Of three or fewer, all."""
    return slice(count // 4, count - count // 4)


def _middle_mean(*tasks: np.ndarray) -> np.ndarray:
    """[..., runs] for each task -> [...]"""
    pooled = np.sort(np.concatenate(tasks, axis=-1))
    return pooled[..., middle_half(pooled.shape[-1])].mean(-1)


def _share_of_wins(*pairs: np.ndarray) -> np.ndarray:
    """Our [..., runs] and the baseline's [..., runs], for each task in turn -> [...]"""
    shares = []
    for ours, theirs in zip(pairs[::2], pairs[1::2], strict=True):
        ours, theirs = ours[..., :, None], theirs[..., None, :]
        shares.append(((ours > theirs).mean((-2, -1)) + (ours >= theirs).mean((-2, -1))) / 2)
    return np.mean(shares, axis=0)


def _bootstrap(
    statistic: Callable[..., np.ndarray],
    strata: list[np.ndarray],
    confidence: float,
    resamples: int,
    seed: int,
) -> tuple[float, float]:
    from scipy.stats import bootstrap

    if min(map(len, strata)) < 2:
        raise InputError("A bootstrap interval needs at least two runs of every task.")
    if resamples < 2 or not 0 < confidence < 1:
        raise InputError(
            "A bootstrap needs at least two resamples and a confidence between 0 and 1, "
            f"not {resamples} and {confidence}."
        )
    low, high = bootstrap(
        strata,
        lambda *drawn, axis: statistic(*drawn),
        n_resamples=resamples,
        batch=max(1, _VALUES_AT_ONCE // sum(len(runs) ** 2 for runs in strata)),
        confidence_level=confidence,
        method="percentile",
        rng=np.random.default_rng(seed),
    ).confidence_interval
    return float(low), float(high)


def _pairs(scores: Scores, baseline: Scores) -> list[np.ndarray]:
    ours, theirs = _by_task(scores), _by_task(baseline)
    if ours.keys() != theirs.keys():
        raise InputError(f"The tasks differ: {list(ours)} against the baseline's {list(theirs)}.")
    return [side[task] for task in ours for side in (ours, theirs)]


def _by_task(scores: Scores) -> dict[Hashable, np.ndarray]:
    shapes = "Scores are numbers [runs] or [runs, tasks], or a dict of [runs] by task."
    tasks: dict[Hashable, np.ndarray]
    try:
        if isinstance(scores, Mapping):
            tasks = {task: np.asarray(runs, dtype=np.float64) for task, runs in scores.items()}
        else:
            table = np.asarray(scores, dtype=np.float64)
            tasks = dict(enumerate(table.T if table.ndim == 2 else [table]))
    except (TypeError, ValueError) as error:
        raise InputError(shapes) from error
    if not tasks or any(runs.ndim != 1 or not runs.size for runs in tasks.values()):
        raise InputError(f"{shapes} Every task needs a run.")
    if not all(np.isfinite(runs).all() for runs in tasks.values()):
        raise InputError("The scores must all be finite.")
    return tasks
