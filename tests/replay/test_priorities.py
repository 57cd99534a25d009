import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deadreckon as dr
from deadreckon.replay.priorities import Priorities


def play(replay, steps, ending=0.0, seed=0):
    rng, same = np.random.default_rng(seed), np.zeros(2)
    for _ in range(steps):
        replay.add(same, same, same, same, rng.random(2) < ending, same)
    return replay


def test_draws_follow_the_errors_and_weights_undo_that():
    replay, priorities = play(dr.Replay(1000), 150), Priorities(exponent=0.5, correction=1)
    priorities.sample(replay, 1)
    errors = -((np.arange(300) % 3 + 1.0) ** 2)
    priorities.update(np.arange(300), errors)
    windows, weights = priorities.sample(replay, 60_000)
    rows = windows.rows[:, 0]
    assert np.bincount(rows) == pytest.approx(100 * np.sqrt(-errors), abs=2)
    assert np.bincount(rows, weights) == pytest.approx(100, abs=2)


def test_a_new_transition_gets_the_highest_priority_so_far():
    replay, priorities = play(dr.Replay(100), 1), Priorities(exponent=1)
    priorities.sample(replay, 1)
    priorities.update(np.arange(2), np.array([7.0, 1.0]))
    windows, _ = priorities.sample(play(replay, 1), 2_200)
    assert np.bincount(windows.rows[:, 0]) == pytest.approx([700, 100, 700, 700], abs=2)


@given(st.integers(4, 300), st.lists(st.integers(1, 90), min_size=1, max_size=5))
def test_just_the_transitions_that_replay_holds_are_drawn(capacity, gaps):
    replay, priorities = dr.Replay(capacity), Priorities()
    for seed, gap in enumerate(gaps):
        play(replay, gap, ending=0.3, seed=seed)
        drawn = priorities.sample(replay, 3 * capacity)[0].rows[:, 0]
        assert set(drawn) == set(replay.previous(np.array(replay.rows))) & set(replay.rows)
        priorities.update(drawn, np.ones(len(drawn)))


def test_restored_priorities_draw_the_same():
    replay, original, restored = dr.Replay(500), Priorities(), Priorities(seed=1)
    for seed in range(20):
        rows = original.sample(play(replay, 20, 0.1, seed), 50)[0].rows[:, 0]
        original.update(rows, np.random.default_rng(seed).lognormal(0, 5, 50))
    restored.load_state_dict(copy.deepcopy(original.state_dict()))
    play(replay, 5)
    (ours, weights), (theirs, others) = original.sample(replay, 999), restored.sample(replay, 999)
    assert np.array_equal(ours.rows, theirs.rows)
    assert np.array_equal(weights, others)


def test_errors_that_are_not_finite_end_the_run():
    with pytest.raises(dr.RunError, match="not finite"):
        Priorities().update(np.array([0]), np.array([np.nan]))
