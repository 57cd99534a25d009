"""Validation scores, which are all that a report ranks or chooses on."""

import contextlib
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from deadreckon import compat, files
from deadreckon.errors import InputError
from deadreckon.report.grouping import Group
from deadreckon.report.runs import StoredRun
from deadreckon.report.series import is_finite
from deadreckon.wording import some

_OURS = "validation score"
VALIDATION = re.compile(r"(?<![a-z])val(id|idation)?(?![a-z])", re.I)
# Words in the name of a user's own metric, and whether lower is then better.
GOOD = "score|return|reward|success|acc"
BAD = "loss|(?<![a-z])(err|(r?mse|mae|nll|perplexity)(?![a-z]))"
_KINDS = (BAD, True), (GOOD, False)
ASIDES = re.compile(r"(^|[/_.])(std|var|min|max|sem|len|length|time)($|[/_.])", re.I)
"""Matches the metrics that describe a result, and are not one."""


@dataclass(frozen=True)
class Validation:
    score: float  # It may be NaN.
    measure: str
    lower_is_better: bool


@dataclass(frozen=True)
class Merit:
    """Where a setting stands. `place` is 1 for the best, and equal scores share one."""

    place: int
    validation: float | None  # None across environments, which have no common scale.


def validation_of(run: StoredRun) -> Validation | None:
    """That of the run's last policy. A run that has not reached its end has none."""
    if run.is_partial:
        return None
    return _of_agent(run) if run.agent else _of_own_loop(run)


def merits_of(groups: Sequence[Group]) -> tuple[list[Merit | None], list[str]]:
    """Each setting's place by the mean validation score of its seeds, and notes that say so.

    A setting with a seed that has no score gets no place, as the others might flatter it.
    """
    complete: dict[Group, list[Validation]] = {}
    for group in groups:
        found = [one for one in map(validation_of, group.runs) if one and math.isfinite(one.score)]
        if len(found) == len(group.runs):
            complete[group] = found
    kinds = {(one.measure, one.lower_is_better) for found in complete.values() for one in found}
    if len(kinds) != 1:
        why = "their validation scores are not one measure"
        why = why if kinds else "none has a validation score for every seed"
        note = f"Settings are not ranked, as {why}. Test scores are never used to choose."
        return [None] * len(groups), [note] * (len(groups) > 1)
    [(measure, lower_is_better)] = kinds
    means = {g: statistics.fmean(one.score for one in found) for g, found in complete.items()}
    order = sorted(means.values(), reverse=not lower_is_better)
    merits = [Merit(order.index(means[g]) + 1, means[g]) if g in means else None for g in groups]
    notes = [
        f"Settings are ranked by their seeds' mean {measure}, "
        f"{'lowest' if lower_is_better else 'highest'} first, and never by the test score."
    ]
    lacking = [g.label for g in groups if g not in means and not all(r.pruned for r in g.runs)]
    if lacking:
        notes.append(f"Not ranked, for lack of a validation score for every seed: {some(lacking)}.")
    return merits, notes if len(groups) > 1 else []


def _of_agent(run: StoredRun) -> Validation | None:
    summary = run.summary or {}
    lower_is_better = compat.upgrade_summary(summary)["lower_is_better"]
    score = summary.get("validation_score")
    if score is None and "eval/score" in run.series:
        score = run.series["eval/score"].last
    elif score is None:
        with contextlib.suppress(InputError, LookupError, TypeError):  # Validated only at its end.
            score = files.read_json(run.folder / "best" / "policy.json")["validation_score"]
    if score is None:
        return None
    return Validation(float(score) if is_finite(score) else math.nan, _OURS, bool(lower_is_better))


def _of_own_loop(run: StoredRun) -> Validation | None:
    """Only a name such as val/loss says that a metric is validation. eval/ may be the test."""
    names = [name for name in run.series if VALIDATION.search(name) and not ASIDES.search(name)]
    found = [
        Validation(run.series[name].last, f"last logged {name}", lower_is_better)
        for name in sorted(names)
        if (lower_is_better := is_lower_better(name)) is not None
    ]
    return min(found, key=lambda one: one.lower_is_better, default=None)  # A score before a loss.


def is_lower_better(name: str) -> bool | None:
    return next((lower for words, lower in _KINDS if re.search(words, name, re.I)), None)
