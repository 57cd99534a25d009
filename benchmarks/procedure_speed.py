"""The procedure planner at the sizes of CrossTask and COIN, on one thread, with generated data."""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from harness import header, interleaved, row

import deadreckon as dr
from deadreckon.agents.procedure.agent import ProcedureAgent
from deadreckon.agents.procedure.config import ProcedureConfig
from deadreckon.agents.procedure.policy import ProcedurePlanner
from deadreckon.agents.procedure.trainer import ProcedureTrainer
from deadreckon.config.settings import override
from deadreckon.data import procedures
from deadreckon.data.procedures import PlanWindows

WIDTH = 512


def updates(kind, batch=256, actions=105, tasks=18):
    """An update and a batch of forecasts, at CrossTask's sizes."""
    rng, config = np.random.default_rng(0), override(ProcedureConfig(), {"model.kind": kind})
    start, goal = rng.standard_normal((2, batch, 3, WIDTH), dtype=np.float32)
    plan, task = rng.integers(actions, size=(batch, 3)), rng.integers(tasks, size=batch)
    windows = PlanWindows(start, goal, plan, task, np.arange(batch))
    spec = {"width": WIDTH, "actions": range(actions), "tasks": range(tasks)}
    planner = ProcedurePlanner(config, spec)
    planner.fit(windows)
    agent, batches = ProcedureAgent(planner), dr.Batches(windows, batch)
    work = {
        "update": lambda: agent.learn(next(batches)),
        "forecast": lambda: list(planner.forecast(start, goal)),
    }
    row(kind, *interleaved(work).values(), f"{sum(p.numel() for p in planner.parameters()):,}")


def write_like_coin(folder, test_windows, actions=778, tasks=180):
    """Videos of four steps, which is two windows. Each task has its own actions, in any order."""
    rng, own = np.random.default_rng(0), np.array_split(np.arange(actions), tasks)
    looks, scenes = rng.normal(size=(actions, WIDTH)), rng.normal(size=(tasks, WIDTH))
    lines, features = ["video,task,action,start,end,split"], {}
    for video in range(4_000 + test_windows // 2):
        task, split = video % tasks, "train" if video < 4_000 else "test"
        steps = rng.choice(own[task], 4)
        lines += [f"v{video},{task},{a},{3 * i},{3 * i + 2},{split}" for i, a in enumerate(steps)]
        rows = np.repeat(looks[steps] + scenes[task], 3, axis=0)
        features[f"v{video}"] = (rows + rng.normal(0, 12, rows.shape)).astype(np.float16)
    (folder / "steps.csv").write_text("\n".join(lines))
    np.savez(folder / "features.npz", **features)


def scoring(folder, kind, windows, steps):
    """All that follows training: the exponents, every calibration, the metrics and the sets."""
    write_like_coin(folder, windows)
    config = override(ProcedureConfig(), {"data": str(folder), "context": 0, "model.kind": kind})
    trainer = ProcedureTrainer(config, torch.device("cpu"))
    for step in range(steps):
        trainer.advance(step)
    began = time.process_time()
    outcome = trainer.test(folder)
    row(kind, steps, time.process_time() - began, outcome.score, outcome.metrics["set_size"])


def reading(folder, videos):
    """A function that reads a steps.csv without a split column."""
    folder.mkdir()
    lines = [f"v{video},step {i},{i},{i + 1}" for video in range(videos) for i in range(4)]
    (folder / "steps.csv").write_text("\n".join(["video,action,start,end", *lines]))
    np.savez(folder / "features.npz", **{f"v{video}": np.zeros((5, 1)) for video in range(videos)})
    return functools.partial(procedures.read, folder)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kind", default="crf", help="the model to score with")
parser.add_argument("--windows", type=int, default=6_400, help="to score")
parser.add_argument("--steps", type=int, nargs="+", default=[100], help="of training first")
options = parser.parse_args()
torch.set_num_threads(1)

header("CrossTask's sizes, 256 windows", "Update, CPU-s", "Forecast, CPU-s", "Parameters")
for kind in ("crf", "diffusion"):
    updates(kind)
with tempfile.TemporaryDirectory() as scratch:
    header("Videos in steps.csv", "Reading, CPU-s")
    readers = {videos: reading(Path(scratch, str(videos)), videos) for videos in (2_000, 20_000)}
    for videos, seconds in interleaved(readers, rounds=2).items():
        row(videos, seconds)
    header(f"COIN's sizes, {options.windows:,} windows", "Updates", "CPU-s", "Success", "Set size")
    for steps in options.steps:
        scoring(Path(scratch), options.kind, options.windows, steps)
