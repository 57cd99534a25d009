import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import deadreckon as dr
from deadreckon.replay.priorities import Priorities
from deadreckon.replay.source import ReplaySource


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return torch.device(request.param)


def prioritised(replay, device="cpu", **options):
    device = torch.device(device)
    return ReplaySource(replay, device, priorities=Priorities(replay.capacity, device, **options))


def play(source, steps, ending=0.0, seed=0):
    rng, same = np.random.default_rng(seed), np.zeros(2)
    for _ in range(steps):
        source.host.add(same, same, same, same, rng.random(2) < ending, same)
    source.catch_up()
    return source


def starts(source, count):
    return source.sample(count).rows[:, 0].cpu().numpy()


def test_draws_follow_the_errors_and_weights_undo_that(device):
    source = play(prioritised(dr.Replay(1000), device, exponent=0.5, correction=1), 150)
    errors = -((np.arange(300) % 3 + 1.0) ** 2)
    source.prioritise(torch.tensor(errors[starts(source, 600)], device=device))
    window = dr.nested.to_numpy(source.sample(60_000))
    rows = window.rows[:, 0]
    assert np.bincount(rows) == pytest.approx(100 * np.sqrt(-errors), abs=2)
    assert np.bincount(rows, window.weight) == pytest.approx(100, abs=2)


def test_a_new_transition_gets_the_highest_priority_so_far():
    source = play(prioritised(dr.Replay(100), exponent=1), 1)
    source.prioritise(torch.tensor([7.0, 1.0])[starts(source, 2)])
    assert np.bincount(starts(play(source, 1), 2_200)) == pytest.approx([700, 100, 700, 700], abs=2)


@given(st.integers(4, 300), st.lists(st.integers(1, 90), min_size=1, max_size=5))
def test_just_the_transitions_that_replay_holds_are_drawn(capacity, gaps):
    source = prioritised(replay := dr.Replay(capacity))
    for seed, gap in enumerate(gaps):
        drawn = starts(play(source, gap, ending=0.3, seed=seed), 3 * capacity)
        assert set(drawn) == set(replay.previous(np.array(replay.rows))) & set(replay.rows)
        source.prioritise(torch.ones(len(drawn)))


def test_restored_priorities_draw_the_same():
    original, restored = prioritised(replay := dr.Replay(500)), prioritised(replay)
    for seed in range(20):
        play(original, 20, 0.1, seed).sample(50)
        original.prioritise(torch.tensor(np.random.default_rng(seed).lognormal(0, 5, 50)))
    restored.priorities.load_state_dict(copy.deepcopy(original.priorities.state_dict()))
    play(original, 5)
    windows = []
    for source in original, restored:
        torch.manual_seed(0)
        windows.append(source.sample(999))
    torch.testing.assert_close(*windows, rtol=0, atol=0)


def test_errors_that_are_not_finite_cannot_send_a_draw_out_of_range(device):
    source = play(prioritised(replay := dr.Replay(20), device), 9, ending=0.3)
    source.sample(2)
    source.prioritise(torch.tensor([np.nan, np.inf], device=device))
    assert replay.leads_on(starts(source, 200)).all()
