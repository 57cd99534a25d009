import numpy as np
import pytest

from deadreckon.stats.ratings import elo_ratings


def test_three_points_in_four_are_191_elo():
    ratings, _ = elo_ratings(np.array([[0, 75_000], [25_000, 0]]))
    assert ratings == pytest.approx([95.4, -95.4], abs=0.1)


def test_a_clean_sweep_has_a_finite_rating():
    ratings, margins = elo_ratings(np.triu(np.full((4, 4), 40), 1))
    assert (np.diff(ratings) < -100).all()
    assert np.isfinite([ratings, margins]).all()


@pytest.mark.slow
def test_the_intervals_cover_the_true_ratings_19_times_in_20():
    rng, true = np.random.default_rng(0), np.array([-200, -50, 50, 200])
    expected, covered = 1 / (1 + 10 ** ((true - true[:, None]) / 400)), []
    for _ in range(300):
        won = np.triu(rng.binomial(40, expected), 1)
        ratings, margins = elo_ratings(won + np.tril(40 - won.T, -1))
        covered.append(abs(ratings - true) <= margins)
    assert 0.93 < np.mean(covered) < 0.98
