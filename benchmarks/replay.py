"""What replay costs in memory, and in time to sample and to save, as it grows.

A save is a whole checkpoint of a Run, hashed and flushed to the disk, after 1,000 new steps.
Stable-Baselines3's pickle is neither hashed nor flushed. Needs about 6 GB of memory.
"""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from harness import HERE, ONE_THREAD, header, interleaved, peer_python, row

import deadreckon as dr

ENVS, FRAMES = 50, 100_000


class Saving:
    """A full replay in a run of its own. Episodes last 200 steps on average."""

    def __init__(self, folder, size, shape, dtype):
        self.rng, self.shape, self.dtype = np.random.default_rng(0), (ENVS, *shape), dtype
        self.replay, self.run = dr.Replay(size), dr.Run(folder)
        self.run.restore(replay=self.replay)
        self.observation = self.observe()
        for _ in range(110):  # Saved as it fills and wraps, so it has all the chunks of a long run.
            self.add(size // 100 - 1_000)
            self.save()

    def observe(self):
        return self.rng.integers(256, size=self.shape, dtype=np.uint8).astype(self.dtype)

    def add(self, steps):
        zeros = np.zeros(ENVS, int)
        for _ in range(steps // ENVS):
            after, ended = self.observe(), self.rng.random(ENVS) < 1 / 200
            self.replay.add(self.observation, zeros, zeros, after, ended, zeros)
            self.observation = after

    def save(self):
        """The CPU and wall seconds of a save after 1,000 new steps."""
        self.add(1_000)
        cpu, wall = time.process_time(), time.perf_counter()
        self.run.save(self.run.step + 1)
        return time.process_time() - cpu, time.perf_counter() - wall

    def sample(self):
        for _ in range(100):
            self.replay.observations(self.replay.sample(256, 3).rows[:, [0, -1]])


def milliseconds(saves):
    """The mean CPU and wall time. A median would hide the saves that happen to write more."""
    return [1000 * statistics.fmean(column) for column in zip(*saves, strict=True)]


def frames(scratch):
    dr.Run(scratch / "imports").close()
    before = psutil.Process().memory_info().rss
    ours = Saving(scratch / "frames", FRAMES, (84, 84), np.uint8)
    ours.replay.observations(ours.replay.sample(32).rows, stack=4)
    used, raw = psutil.Process().memory_info().rss - before, FRAMES * 84 * 84
    header("100,000 frames", "Raw MB", "Resident MB", "Ratio")
    row("Memory", raw / 1e6, used / 1e6, used / raw)

    command = [peer_python("sb3"), HERE / "peers/sb3_replay.py", str(FRAMES), scratch / "sb3.pkl"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    our_saves, their_saves = [], {"default": [], "compact": []}
    with subprocess.Popen(command, env=os.environ | ONE_THREAD, **pipes) as peer:
        for kind in [*their_saves] * 3:
            print(kind, file=peer.stdin, flush=True)
            their_saves[kind].append([float(word) for word in peer.stdout.readline().split()])
            (scratch / "sb3.pkl").unlink()  # Or our flush would wait for its unwritten pages.
            our_saves += [ours.save() for _ in range(8)]
    ours.run.close()
    header("Save, ms", "Stable-Baselines3", "Ours", "Ratio")
    for kind, saves in their_saves.items():
        times = zip(["CPU", "wall"], milliseconds(saves), milliseconds(our_saves), strict=True)
        for clock, theirs, mine in times:
            row(f"Its {kind} buffer, {clock}", theirs, mine, theirs / mine)


def vectors(scratch, width):
    sizes = 100_000, 1_000_000
    both = [Saving(scratch / f"{width}-{size}", size, (width,), np.float32) for size in sizes]
    sampling = interleaved({each: each.sample for each in both}, rounds=15)
    saves = zip(*([each.save() for each in both] for _ in range(100)), strict=True)
    (cpu, wall), (more_cpu, more_wall) = map(milliseconds, saves)
    header(f"{width} floats, ms", "100,000", "1,000,000", "Ratio")
    for name, small, large in [
        ("Sample 256, CPU", *(10 * seconds for seconds in sampling.values())),
        ("Save, CPU", cpu, more_cpu),
        ("Save, wall", wall, more_wall),
    ]:
        row(name, small, large, large / small)
    for each in both:
        each.run.close()


with tempfile.TemporaryDirectory() as folder:
    frames(Path(folder))
    vectors(Path(folder), 4)
    vectors(Path(folder), 64)
