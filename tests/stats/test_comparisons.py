import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deadreckon import InputError, stats

# Recorded from rliable 1.2.0 by `python benchmarks/statistics_rliable.py --record FILE`.
RLIABLE = json.loads(Path(__file__).with_name("rliable_answers.json").read_text())
RUNS = st.lists(st.integers(-50, 50), min_size=1, max_size=12)


@pytest.mark.parametrize("case", RLIABLE, ids=lambda case: case["name"])
def test_values_and_intervals_agree_with_rliable(case):
    both = case["scores"], case["baseline"]
    for theirs, value, interval, tables in (
        (case["iqm"], stats.interquartile_mean, stats.interquartile_interval, both[:1]),
        (case["improvement"], stats.probability_of_improvement, stats.improvement_interval, both),
    ):
        assert value(*tables) == pytest.approx(theirs["value"], rel=1e-12)
        low, high = theirs["interval"]  # From another random stream, so equal only nearly.
        assert interval(*tables) == pytest.approx((low, high), abs=0.05 * (high - low))


def test_runs_are_resampled_within_their_task():
    scores = {"low": [0, 0, 0], "high": [9, 9, 9, 9, 9]}
    assert stats.interquartile_mean(scores) == 6.75
    assert stats.interquartile_interval(scores) == (6.75, 6.75)


def test_improvement_counts_ties_as_half_and_weighs_tasks_equally():
    ours, theirs = {"a": [1, 2], "b": [5000]}, {"b": [1, 2, 3], "a": [2, 3]}
    assert stats.probability_of_improvement(ours, theirs) == (1 / 8 + 1) / 2


@given(RUNS, RUNS)
def test_improvement_in_both_directions_adds_to_one_on_any_scale(ours, theirs):
    chance = stats.probability_of_improvement(ours, theirs)
    assert chance + stats.probability_of_improvement(theirs, ours) == pytest.approx(1)
    assert stats.probability_of_improvement(np.exp(ours), np.exp(theirs)) == chance


@given(RUNS.filter(lambda runs: len(runs) >= 4))
def test_the_interquartile_mean_ignores_how_far_out_the_best_run_is(runs):
    assert stats.interquartile_mean([*sorted(runs)[:-1], 1e9]) == stats.interquartile_mean(runs)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: stats.interquartile_mean([]), "needs a run"),
        (lambda: stats.interquartile_mean([[1, 2], [3]]), "dict"),
        (lambda: stats.interquartile_mean([1, np.nan]), "finite"),
        (lambda: stats.interquartile_interval([[1, 2, 3]]), "two runs"),
        (lambda: stats.interquartile_interval([1, 2, 3], 95), "between 0 and 1"),
        (lambda: stats.probability_of_improvement({"a": [1]}, {"b": [1]}), "tasks differ"),
    ],
)
def test_scores_that_allow_no_answer_are_refused(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
