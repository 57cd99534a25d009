"""Peak memory of a whole training run on camera data, and on ten times as much of it."""

import tempfile
from pathlib import Path

import numpy as np
from harness import header, row, train

from deadreckon.data import demos

STEPS = 100
FLAGS = "--steps", 40, "--batch-size", 32, "--checks", 1, "--model.channels", 8


def episodes(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        frames = np.broadcast_to(rng.integers(256, size=(STEPS, 1, 1, 3)), (STEPS, 64, 64, 3))
        yield {
            "image": frames.astype(np.uint8),
            "state": rng.normal(size=(STEPS, 8)),
            "action": rng.normal(size=(STEPS, 7)),
        }


header("Episodes", "Unpacked MB", "Peak MB")
for count in 80, 800:
    with tempfile.TemporaryDirectory() as folder:
        demos.write(path := Path(folder, "data.hdf5"), episodes(count))
        _, cost = train("lifelong", "--data", path, *FLAGS)
    row(count, count * STEPS * 64 * 64 * 3 / 1e6, cost.megabytes)
