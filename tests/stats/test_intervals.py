import math

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

import deadreckon as dr
from deadreckon import stats


def test_all_or_nothing_still_has_an_interval():
    assert stats.success_interval(20, 20) == (pytest.approx(0.839, abs=1e-3), 1)
    assert stats.success_interval(0, 20) == (0, pytest.approx(0.161, abs=1e-3))


@given(st.integers(0, 50), st.integers(1, 50), st.sampled_from([0.8, 0.95]))
def test_the_success_interval_is_scipys_wilson(successes, failures, confidence):
    trials = successes + failures
    theirs = scipy.stats.binomtest(successes, trials).proportion_ci(confidence, "wilson")
    assert stats.success_interval(successes, trials, confidence) == pytest.approx(tuple(theirs))


def test_the_mean_interval_is_students():
    values = [1.0, 4.0, 2.0, 9.0]
    theirs = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert stats.mean_interval(values) == pytest.approx(tuple(theirs))


@given(st.integers(0, 120), st.integers(1, 99))
def test_the_conformal_threshold_is_the_right_order_statistic(count, percent):
    rank = -(-(count + 1) * (100 - percent) // 100)
    scores = np.random.default_rng(0).permutation(count) + 1
    assert stats.conformal_threshold(scores, percent / 100) == (rank if rank <= count else math.inf)


def test_the_conformal_threshold_works_past_2_to_the_24_scores():
    scores = torch.arange(1, 2**24 + 4, dtype=torch.float64)
    assert stats.conformal_threshold(scores, 0.5) == 2**23 + 2


@pytest.mark.parametrize(
    "call",
    [
        lambda: stats.success_interval(3, 2),
        lambda: stats.success_interval(0, 0),
        lambda: stats.success_interval(1, 2, 95),
        lambda: stats.mean_interval([1]),
        lambda: stats.conformal_threshold([math.nan], 0.1),
        lambda: stats.conformal_threshold([1], 90),
    ],
)
def test_nonsense_is_refused(call):
    with pytest.raises(dr.InputError):
        call()
