"""Final scores, their interquartile means, and how likely one setting is to beat another."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from deadreckon import files, stats
from deadreckon.config.files import read_settings
from deadreckon.errors import InputError
from deadreckon.report.runs import StoredRun
from deadreckon.report.series import is_finite
from deadreckon.report.validation import ASIDES, BAD, GOOD, VALIDATION, Merit, is_lower_better
from deadreckon.train.results import SCORING

FEWEST_SEEDS = 3
"""For an interval. Two seeds would only ever give their own range."""
MOST_COMPARED = 12

_HELD_OUT = "(eval|test|val(?!ue))"
_NOT_RESULTS = ("score", "seed", "validation_score", "lower_is_better", *SCORING)
_CURVES = ["^eval/score$", f"{_HELD_OUT}.*({GOOD})", GOOD, _HELD_OUT, "loss"]
_TEST = "(?=.*(?<![a-z])test)"
_TESTS = [
    *(f"^{_TEST}.*({kind})" for kind in (GOOD, BAD, "")),
    "^eval/score$",
    *(f"^(?=.*eval).*({kind})" for kind in (GOOD, BAD)),
]

Scores = Mapping[str, Sequence[float]]  # For each environment, a score for each run.


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None  # 95%. None with too few seeds.


@dataclass(frozen=True)
class Standing:
    """How one setting did."""

    label: str
    scores: list[float]
    iqm: Estimate | None  # None without scores, or without a scale that they share.
    merit: Merit | None  # None without a validation score.


@dataclass(frozen=True)
class Ranking:
    standings: list[Standing]
    improvement: dict[tuple[int, int], Estimate]  # Of one standing over another, by position.

    @property
    def in_order(self) -> list[Standing]:
        """The best on validation first. Those without a place follow as they were listed."""
        return sorted(self.standings, key=_place)

    @property
    def has_validation(self) -> bool:
        return any(one.merit and one.merit.validation is not None for one in self.standings)

    @property
    def best(self) -> list[Standing]:
        """Those that share the first place. None where there was nothing to choose from."""
        first = [one for one in self.standings if _place(one) == 1]
        return first if len(self.standings) > 1 else []


def rank(
    settings: Sequence[tuple[str, Scores]],
    merits: Sequence[Merit | None],
    *,
    one_scale: bool = True,
    lower_is_better: Collection[str] = (),
) -> Ranking:
    """Compare settings that were all run on the same environments.

    `lower_is_better` names the environments in which the score is such as an error.
    """
    standings = [
        Standing(name, [*itertools.chain(*each.values())], _iqm(each) if one_scale else None, merit)
        for (name, each), merit in zip(settings, merits, strict=True)
    ]
    scored = [index for index, standing in enumerate(standings) if standing.scores]
    compared = sorted(scored, key=lambda index: _place(standings[index]))[:MOST_COMPARED]
    signed = [
        {env: [-x if env in lower_is_better else x for x in runs] for env, runs in each.items()}
        for _, each in settings
    ]
    improvement = {}
    for first, second in itertools.combinations(sorted(compared), 2):
        pair = signed[first], signed[second]
        chance = stats.probability_of_improvement(*pair)
        interval = stats.improvement_interval(*pair) if all(map(_has_enough, pair)) else None
        improvement[first, second] = Estimate(chance, interval)
        improvement[second, first] = Estimate(
            1 - chance, (1 - interval[1], 1 - interval[0]) if interval else None
        )
    return Ranking(standings, improvement)


def main_curve(runs: Iterable[StoredRun]) -> str | None:
    """The metric that sounds most like a result."""
    names = _results(runs)
    return _first_match(names, _CURVES) or next(iter(names), None)


def scoring_metric(runs: Sequence[StoredRun]) -> str | None:
    """The metric to score by. One of validation, which settings are chosen on, comes last."""
    names = [name for name in _results(runs) if not VALIDATION.search(name)]
    return _first_match(names, _TESTS) or main_curve(runs)


def is_error(run: StoredRun, measure: str) -> bool:
    """Whether a lower score is better, given what `final_score` says that it measures."""
    summary = run.summary or {}
    if "lower_is_better" in summary and measure == summary.get("measure"):
        return bool(summary["lower_is_better"])
    return bool(is_lower_better(measure))


def final_score(run: StoredRun, metric: str | None, guess: str | None) -> tuple[float, str] | None:
    """A run's score, which may be NaN, and what it measures. A partial run has none."""
    if run.is_partial:
        return None
    summary, name = run.summary or {}, metric or "score"
    value = summary.get(name)
    if isinstance(value, int | float) or value in ("NaN", "Infinity", "-Infinity"):
        measure = str(summary.get("measure") or name) if name == "score" else f"final {name}"
        return float(value) if is_finite(value) else math.nan, measure
    if (logged := metric or guess) in run.series:
        return run.series[logged].last, f"last logged {logged}"
    return None


def other_results(runs: Iterable[StoredRun]) -> dict[str, float]:
    """The interquartile mean of each further number in the runs' summaries, such as `nbt`."""
    found: dict[str, list[float]] = {}
    for run in runs:
        for name, value in (run.summary or {}).items():
            if name not in _NOT_RESULTS and is_finite(value):
                found.setdefault(name, []).append(value)
    return {name: stats.interquartile_mean(values) for name, values in found.items()}


def read_scales(path: files.PathLike) -> dict[str, tuple[float, float]]:
    """For each environment, the scores that count as 0 and as 1."""
    scales = {}
    for name, pair in read_settings(path).items():
        try:
            low, high = map(float, pair if isinstance(pair, list) else ())
        except (TypeError, ValueError, OverflowError):
            low = high = math.nan
        if not math.isfinite(high - low) or low == high:
            raise InputError(
                f"In {path}, {name!r} must be a list of two different numbers, such as [22, 500], "
                f"not {pair!r}."
            )
        scales[str(name)] = low, high
    return scales


def _results(runs: Iterable[StoredRun]) -> list[str]:
    names = list(dict.fromkeys(name for run in runs for name in run.series))
    return [name for name in names if not ASIDES.search(name)] or names


def _first_match(names: list[str], hints: list[str]) -> str | None:
    return next((name for hint in hints for name in names if re.search(hint, name, re.I)), None)


def _place(standing: Standing) -> float:
    return standing.merit.place if standing.merit else math.inf


def _has_enough(scores: Scores) -> bool:
    return all(len(runs) >= FEWEST_SEEDS for runs in scores.values())


def _iqm(scores: Scores) -> Estimate | None:
    if not all(scores.values()):
        return None
    interval = stats.interquartile_interval(scores) if _has_enough(scores) else None
    return Estimate(stats.interquartile_mean(scores), interval)
