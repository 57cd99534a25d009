import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.replay import device as on_device
from deadreckon.replay.device import DevicePriorities, DeviceReplay, TensorReplay
from deadreckon.replay.priorities import Priorities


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
            copy, host = copy or DeviceReplay(replay, device), TensorReplay(replay, device)
            copy.catch_up()
            rows = torch.tensor(replay.rows, device=device)
            ours, theirs = ((r.windows(rows, 4), r.observations(rows, 3)) for r in (copy, host))
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def filled(device):
    """A replay that has wrapped around, its copy, and the rows from which a step was taken."""
    replay = dr.Replay(20)
    list(filling(replay, 9))
    copy, rows = DeviceReplay(replay, device), np.array(replay.rows)
    copy.catch_up()
    return replay, copy, rows[replay.windows(rows, 1).length > 0]


def test_it_draws_each_transition_equally_often_and_nothing_else(device):
    _, copy, starts = filled(device)
    rows, counts = copy.draw(2000 * len(starts)).unique(return_counts=True)
    assert rows.tolist() == starts.tolist()
    assert counts.tolist() == pytest.approx([2000] * len(starts), rel=0.1)


def test_priorities_draw_and_weigh_as_on_the_host_and_save_the_same_state(device):
    replay, copy, starts = filled(device)
    host, ours, errors = Priorities(0.5, 0.7), DevicePriorities(0.5, 0.7), np.arange(1.0, 9) ** 2
    host.sample(replay, 1)
    host.update(starts[:8], errors)
    ours.catch_up_with(copy)
    ours.draw(copy, 1)
    ours.record(*dr.nested.to_device((starts[:8], errors), device))
    priorities = np.r_[1:9, [1] * (len(starts) - 8)]
    rows, weights = dr.nested.to_numpy(ours.draw(copy, 100 * priorities.sum()))
    np.testing.assert_allclose([np.sum(rows == row) for row in starts], 100 * priorities, atol=2)
    np.testing.assert_allclose(weights, priorities[starts.searchsorted(rows)] ** -0.7, rtol=1e-5)

    next(filling(replay, 1))
    host.sample(replay, 1)
    copy.catch_up()
    resumed = DevicePriorities(0.5, 0.7)
    resumed.load_state_dict(ours.state_dict())
    for each in (ours, resumed):
        each.catch_up_with(copy)
        each.draw(copy, 1)
        for key in ("priorities", "known", "highest"):
            np.testing.assert_allclose(each.state_dict()[key], host.state_dict()[key], rtol=1e-6)


def test_errors_that_are_not_finite_cannot_send_a_draw_out_of_range(device):
    _, copy, starts = filled(device)
    priorities, errors = DevicePriorities(), np.array([np.nan, np.inf])
    priorities.catch_up_with(copy)
    priorities.record(*dr.nested.to_device((starts[:2], errors), device))
    assert set(priorities.draw(copy, 200)[0].tolist()) <= set(starts)


def test_a_replay_that_does_not_fit_stays_on_the_host_with_a_note(device, monkeypatch, caplog):
    replay, *_ = filled(device)
    assert type(on_device.to_device_if_it_fits(replay, device, np.asarray)) is DeviceReplay
    monkeypatch.setattr(on_device, "_memory", lambda device: 1000)
    assert type(on_device.to_device_if_it_fits(replay, device, np.asarray)) is TensorReplay
    assert "stays on the host" in caplog.text
