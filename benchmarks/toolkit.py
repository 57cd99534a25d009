"""The cost of logging, saving and weight averaging, beside TensorBoard's writer and torch's EMA."""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch
from harness import header, interleaved, row
from torch import nn
from torch.optim import swa_utils
from torch.utils.tensorboard import SummaryWriter

import deadreckon as dr

NAMES = [f"metric/{number}" for number in range(10)]


def values(step):
    return {name: step / (7 + number) for number, name in enumerate(NAMES)}


def logging_speed(scratch, rows=2_000):
    """Each side opens, writes and closes, so that everything has reached its files."""
    folders = (scratch / f"log-{number}" for number in itertools.count())

    def ours():
        with dr.Run(next(folders)) as run:
            for step in run.steps(10 * rows, save_every=None):
                run.log(values(step))

    def tensorboard():
        with SummaryWriter(next(folders)) as writer:
            for step in range(rows):
                for name, value in values(step).items():
                    writer.add_scalar(name, value, step)

    seconds = interleaved({"ours": ours, "theirs": tensorboard}, rounds=3)
    ours, theirs = 10 * rows / seconds["ours"], rows / seconds["theirs"]
    row("Rows of ten values a second", f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.1f}x")


def averaging_speed(width, depth, calls):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
    ema = dr.EMA(model, decay=0.995)
    swa = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.995))
    contenders = {
        "ours": lambda: [ema.update() for _ in range(calls)],
        "theirs": lambda: [swa.update_parameters(model) for _ in range(calls)],
    }
    ours, theirs = (calls / seconds for seconds in interleaved(contenders, rounds=15).values())
    name = f"EMA updates a second, {sum(p.numel() for p in model.parameters()):,} parameters"
    row(name, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}x")


def long_run(scratch, total=1_000_000):
    header("Steps logged", "Resident MB", "CPU-ms a save")
    with dr.Run(scratch / "long") as run:
        run.restore(model=nn.Linear(128, 128))
        for reach in (total // 100, total // 10, total):
            for step in run.steps(reach, save_every=None):
                run.log(values(step))
            saves = []
            for _ in range(21):
                began = time.process_time()
                run.save()
                saves.append(time.process_time() - began)
            resident = psutil.Process().memory_info().rss / 1e6
            row(f"{reach:,}", resident, 1e3 * statistics.median(saves))


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        header("Per CPU-second", "Ours", "Peer", "Ratio")
        logging_speed(Path(folder))
        averaging_speed(width=132, depth=4, calls=500)
        averaging_speed(width=1118, depth=8, calls=10)
        long_run(Path(folder))
