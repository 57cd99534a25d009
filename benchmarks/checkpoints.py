"""The time and memory of large checkpoints, beside torch.save with fsync. It needs Linux.

python benchmarks/checkpoints.py [--gigabytes 0.4 4] [--disk FOLDER]
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import re
import signal
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from harness import header, row
from torch import nn

import deadreckon as dr
from deadreckon.run.folder import checkpoint_steps

SPAWN = multiprocessing.get_context("spawn")
WIDTH = 2048


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_growth(work):
    """How far resident memory rose above its level before `work`, mapped files included."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def build(gigabytes, trained=True):
    """A model and AdamW, whose weights and two moments come to that size."""
    layers = round(gigabytes * 1e9 / (3 * 4 * WIDTH**2))
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    optimizer = dr.adamw(model)
    if trained:
        model(torch.randn(2, WIDTH)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def weight_bytes(parts):
    return sum(parameter.nbytes for parameter in parts["model"].parameters())


def saving(gigabytes, folder, turns):
    """Each contender in turn, so that a busy disk slows all alike. Old files go untimed."""
    parts, steps = build(gigabytes), itertools.count(1)

    def theirs():
        with (folder / "state.pt").open("wb") as file:
            torch.save({name: part.state_dict() for name, part in parts.items()}, file)
            file.flush()
            os.fsync(file.fileno())

    times = {"theirs": [], "ours": [], "stall": []}
    with dr.Run(folder / "run", keep=1) as run:
        run.restore(**parts)
        growth = peak_growth(lambda: run.save(next(steps)))
        with dr.Run(folder / "background", keep=1, background_saves=True) as background:
            background.restore(**parts)
            for _ in range(turns):
                times["theirs"].append(seconds(theirs))
                (folder / "state.pt").unlink()
                # This includes deleting the checkpoint before, which torch.save is spared.
                times["ours"].append(seconds(lambda: run.save(next(steps))))
                times["stall"].append(seconds(lambda: background.save(next(steps))))
                background._state.checkpoints.wait()
    return 3 * weight_bytes(parts), growth, times


def restoring(gigabytes, folder):
    """The growth beyond the two moments, which a restore has to allocate."""
    parts = build(gigabytes, trained=False)
    with dr.Run(folder / "run") as run:
        growth = peak_growth(lambda: (run.restore(**parts), list(run.steps(run.step))))
    return growth - 2 * weight_bytes(parts)


def counting(gigabytes, folder):
    """Counts its steps in every weight, and saves each step in the background."""
    with dr.Run(folder / "background", keep=1, background_saves=True) as run:
        start = run.restore(**(parts := build(gigabytes, trained=False)))
        for step in run.steps(start + 3, save_every=1):
            for weight in parts["model"].parameters():
                nn.init.constant_(weight, step)


def survives_a_kill(gigabytes, folder):
    """Whether a run killed while its second background save is on its way keeps the first."""
    [start] = checkpoint_steps(run := folder / "background")
    (process := SPAWN.Process(target=counting, args=(gigabytes, folder))).start()
    while not any(run.glob(f"checkpoints/.{start + 2}.draft/*")) and process.is_alive():
        time.sleep(0.001)
    process.kill()
    process.join()
    whole = all((weight == start + 1).all() for weight in dr.load_model(run).weights.values())
    return process.exitcode == -signal.SIGKILL and checkpoint_steps(run) == [start + 1] and whole


def replay_run(gigabytes, folder, shape, envs):
    """Fills and saves a replay, or else restores it. Returns that peak over the replay's size."""
    frames = np.random.default_rng(0).integers(256, size=(2, envs, *shape), dtype=np.uint8)
    zeros, row_bytes = np.zeros(envs, np.int64), frames[0, 0].nbytes + 29
    replay = dr.Replay(int(gigabytes * 1e9 / row_bytes))
    with dr.Run(folder / "replay") as run:
        growth = peak_growth(lambda: run.restore(replay=replay))
        if run.step == 0:
            for step in range(replay.capacity // envs):
                frames[(step + 1) % 2].reshape(-1)[:4] = list(step.to_bytes(4))
                replay.add(frames[step % 2], zeros, zeros, frames[(step + 1) % 2], zeros, zeros)
            run.save(1)
    return growth / (len(replay) * row_bytes)


def alone(function, *arguments):
    """Its result in a new process, whose memory holds nothing else."""
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *arguments).result()


@contextlib.contextmanager
def scratch(disk):
    with tempfile.TemporaryDirectory(dir=disk) as folder:
        yield Path(folder)


def main(options):
    header(
        *("GB", "torch.save, s", "Save, s", "Ratio", "Background stall, ratio", "Its first"),
        *("More memory to save", "To restore", "Survives a kill"),
    )
    for gigabytes in options.gigabytes:
        with scratch(options.disk) as folder:
            size, growth, times = alone(saving, gigabytes, folder, options.turns)
            restored = alone(restoring, gigabytes, folder)
            survived = alone(survives_a_kill, gigabytes, folder)
        theirs, ours = (statistics.median(times[name]) for name in ("theirs", "ours"))
        first, *later = times["stall"]
        ratios = (f"{taken / theirs:.2f}x" for taken in (ours, statistics.median(later), first))
        shares = (f"{extra / size:.1%}" for extra in (growth, restored))
        row(f"{size / 1e9:.2f}", f"{theirs:.2f}", f"{ours:.2f}", *ratios, *shares, survived)
    header("Replay, GB", "Observation", "Peak of a restore, over its size")
    for gigabytes, (shape, envs) in itertools.product(options.gigabytes, OBSERVATIONS):
        with scratch(options.disk) as folder:
            _, peak = (alone(replay_run, gigabytes, folder, shape, envs) for _ in range(2))
        row(gigabytes, f"{np.prod(shape):,} bytes", f"{peak:.2f}x")


OBSERVATIONS = ((84, 84), 64), ((16,), 16_384)  # A shape, and how many environments fill it.

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.4, 4.0])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--disk", help="a folder on the disk to measure, and not a tmpfs")
    main(parser.parse_args())
