import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.replay import device as on_device
from deadreckon.replay.device import DeviceSource
from deadreckon.replay.source import ReplaySource


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return torch.device(request.param)


def filling(replay, steps):
    """Adds a step of three environments at a time, whose episodes end in both ways."""
    rng = np.random.default_rng(0)

    def observe():
        return {"pixels": rng.integers(256, size=(3, 2, 2), dtype=np.uint8), "x": rng.random(3)}

    now = observe()
    for _ in range(steps):
        after, (terminated, truncated) = observe(), rng.random((2, 3)) < 0.15
        outcome = rng.normal(size=3), after, terminated, truncated
        replay.add(now, rng.integers(1, 9, 3), *outcome, policy=rng.random((3, 4), np.float32))
        now = after
        yield


@pytest.mark.parametrize("every", [1, 3, 20])
def test_the_copy_reads_like_the_replay_as_that_fills_and_wraps_around(every, device):
    replay, copy = dr.Replay(41), None
    for step, _ in enumerate(filling(replay, 45)):
        if step % every == 0:
            host = ReplaySource(replay, device)
            copy = copy or DeviceSource(host)
            copy.catch_up()
            rows = torch.tensor(replay.rows, device=device)
            ours, theirs = ((r.windows(rows, 4), r.observations(rows, 3)) for r in (copy, host))
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def filled(device):
    """A replay that has wrapped around, its copy, and the rows from which a step was taken."""
    replay = dr.Replay(20)
    list(filling(replay, 9))
    copy, rows = DeviceSource(ReplaySource(replay, device)), np.array(replay.rows)
    copy.catch_up()
    return replay, copy, rows[replay.windows(rows, 1).length > 0]


@pytest.mark.parametrize("is_copy", [False, True])
def test_recency_takes_the_newer_of_two_draws(is_copy, device):
    replay, copy, starts = filled(device)
    source, count = copy if is_copy else ReplaySource(replay, device), len(starts)
    source.recency = 2
    rows, counts = source.sample(500 * count**2).rows[:, 0].unique(return_counts=True)
    assert rows.tolist() == starts.tolist()
    assert counts.tolist() == pytest.approx(500 * (2 * np.arange(count) + 1), rel=0.15)


def test_it_draws_each_transition_equally_often_and_nothing_else(device):
    _, copy, starts = filled(device)
    rows, counts = copy.sample(2000 * len(starts)).rows[:, 0].unique(return_counts=True)
    assert rows.tolist() == starts.tolist()
    assert counts.tolist() == pytest.approx([2000] * len(starts), rel=0.1)


def test_a_replay_that_does_not_fit_stays_on_the_host_with_a_note(device, monkeypatch, caplog):
    source = ReplaySource(filled(device)[0], device)
    assert type(on_device.to_device_if_it_fits(source)) is DeviceSource
    monkeypatch.setattr(on_device, "_memory", lambda device: 1000)
    assert on_device.to_device_if_it_fits(source) is source
    assert "stays on the host" in caplog.text
