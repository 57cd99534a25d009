from pathlib import Path

import numpy as np
import pytest

from deadreckon.data import demos
from deadreckon.data.demos.shuffling import REPEATS, ShuffleBuffer, WindowGroup, buffer_if_needed
from deadreckon.data.demos.windows import STRETCH


class Counter:
    """A camera in a video file, whose pixels spell the step. It counts the frames it gives."""

    field = demos.Field((16, 16, 3), "uint8")

    def __init__(self, episode, file):
        self.episode, self.file, self.frames = episode, Path(file), 0

    def read(self, steps):
        self.frames += len(steps)
        pixel = np.stack([steps // 256, steps % 256, np.full_like(steps, self.episode)], axis=1)
        return np.broadcast_to(pixel[:, None, None], (len(steps), 16, 16, 3)).astype(np.uint8)


def windows_of(lengths, file="a.mp4", memory=0, offsets=(-2, 0, 9)):
    cameras = [Counter(number, file) for number in range(len(lengths))]
    episodes = [
        demos.Episode(Path(file), str(camera.episode), length, {"front": camera})
        for camera, length in zip(cameras, lengths, strict=True)
    ]
    windows = demos.Windows(episodes, {"front": offsets}, memory=memory)
    return windows, lambda: sum(camera.frames for camera in cameras)


@pytest.mark.parametrize("offsets", [(-2, 0, 9), (200,), (-200,)])
def test_kept_stretches_give_the_same_windows_without_reading(offsets):
    lengths = 1, 126, 1, 3, 300, 82
    windows, frames_read = windows_of(lengths, offsets=offsets)
    every = np.arange(len(windows))
    expected = windows[every].values["front"]
    windows.keep_stretches(range(5))
    before = frames_read()
    assert np.array_equal(windows[every].values["front"], expected)
    assert frames_read() == before
    windows.keep_stretches([1])
    assert np.array_equal(windows[every].values["front"], expected)
    assert frames_read() > before


def test_windows_come_equally_often_and_a_batch_is_of_many_stretches():
    windows, _ = windows_of([700, 30, 2_000, 1_000] * 4, memory=10**8)
    buffer = ShuffleBuffer(windows, 32 * STRETCH, seed=0)
    drawn = buffer.take(range(20 * REPEATS * len(windows)))
    counts = np.bincount(drawn, minlength=len(windows)) / REPEATS
    assert 18 <= counts.min() <= counts.max() <= 22
    batches = drawn[:32_000].reshape(-1, 32) // STRETCH
    assert np.mean([len(set(batch)) for batch in batches.tolist()]) > 30
    assert not np.array_equal(ShuffleBuffer(windows, 32 * STRETCH, 1).take(range(32)), drawn[:32])


def test_a_small_group_gets_its_share():
    windows, _ = windows_of([50, 5_000], memory=10**8)
    groups = WindowGroup(np.arange(50), 0.75), WindowGroup(np.arange(50, 5_050), 0.25)
    drawn = ShuffleBuffer(windows, 16 * STRETCH, 0, groups).take(range(16_000))
    assert (drawn < 50).mean() == 0.75


@pytest.mark.parametrize("workers", [1, 2])
def test_a_frame_is_read_once_for_several_draws_however_many_workers_share_them(workers):
    batches, total = np.arange(512 * 32).reshape(-1, 32), 0
    for worker in range(workers):
        windows, frames_read = windows_of([1_000] * 40)
        buffer = ShuffleBuffer(windows, 64 * STRETCH, seed=0)
        for number, draws in enumerate(batches[worker::workers]):
            windows[buffer.take(draws)]
            if number == 1:
                total -= frames_read()  # That filled the buffer.
        total += frames_read()
        assert len(windows._stretches) <= 64 // workers + 1
    assert 0.9 < total / (batches.size / REPEATS) < 1.2


def test_only_video_that_outgrows_the_buffer_changes_its_order():
    assert buffer_if_needed(windows_of([600], "a.hdf5")[0], 256, 0) is None
    assert buffer_if_needed(windows_of([600])[0], 0, 0) is None
    assert buffer_if_needed(windows_of([600], memory=10**8)[0], 256, 0)
    windows, frames_read = windows_of([600])
    assert buffer_if_needed(windows, 600, 0) is None
    before = frames_read()
    windows[np.arange(600)]
    assert frames_read() == before
