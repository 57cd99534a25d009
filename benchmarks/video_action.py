"""What video-action diffusion learns, on fresh starts and held-out episodes."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from harness import header, row, train

import deadreckon as dr
from deadreckon.agents.video_action.config import BUILT_IN
from deadreckon.agents.video_action.recipes import VIDEO_ACTION
from deadreckon.envs.experts import expert_of, record
from deadreckon.envs.making import make_env

META_WORLD = "MetaWorld/drawer-open-pixels"
FEW, CLIPS, FEW_STEPS = 12, 400, 1_500
ACTIONS = "policy", "inverse_dynamics", "mean_action", "held_state"
FRAMES = "forward_dynamics", "wrong_actions", "video_prediction", "last_frame"


def report(name, seed, *flags):
    summary, cost = train("video-action", "--seed", seed, "--eval-every", 0, *flags)
    errors = [summary["action_error"].get(key, "") for key in ACTIONS]
    errors += [summary["frame_error"][key] for key in FRAMES]
    row(name, seed, summary["score"], *errors, cost.cpu_seconds)


def default(seed, options):
    report("default", seed)


def meta_world(seed, options):
    report(META_WORLD, seed, "--env", META_WORLD)


def co_training(seed, options):
    """The same few demonstrations and updates, without and with MP4 files of other episodes."""
    with tempfile.TemporaryDirectory() as clips, make_env(BUILT_IN) as env:
        for number, episode in enumerate(record(env, expert_of(env, BUILT_IN), CLIPS, seed=1)):
            dr.viz.write_video(Path(clips, f"{number}.mp4"), episode["image"], fps=10)
        few = "--demonstrations", FEW, "--steps", FEW_STEPS, "--lr-updates", FEW_STEPS, "--no-video"
        report("few", seed, *few)
        report("few and video", seed, *few, "--videos", clips)


def lerobot(seed, options):
    report("lerobot", seed, "--data", options.lerobot, "--steps", 600, "--lr-updates", 600)


def loading(data, steps=60):
    """The share of a step's wall time that goes on waiting for its batch."""
    torch.set_num_threads(1)
    header("Data", "Loading, ms", "Step, ms", "Share")
    for name, values in ("In memory", {}), ("Decoded by one worker", {"cache": 0, "workers": 1}):
        config = VIDEO_ACTION.configure({"data": [data], **values})
        experiment, times = VIDEO_ACTION.experiment(config, torch.device("cpu")), []
        for _ in range(steps):
            began, batch, loaded = (
                time.perf_counter(),
                next(experiment.batches),
                time.perf_counter(),
            )
            experiment.agent.learn(batch)
            times.append((loaded - began, time.perf_counter() - began))
        experiment.close()
        load, step = (1e3 * statistics.fmean(part[10:]) for part in zip(*times, strict=True))
        row(name, load, step, load / step)


CASES = {case.__name__: case for case in (default, co_training, meta_world, lerobot)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=[*CASES, "loading"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--lerobot", metavar="FOLDER", help="the data of lerobot and loading")
    options = parser.parse_args()
    if {"lerobot", "loading"} & set(options.cases) and not options.lerobot:
        parser.error("name the data set with --lerobot")
    for case in options.cases:
        if case == "loading":
            loading(options.lerobot)
            continue
        header("Run", "Seed", "Score", *ACTIONS, *FRAMES, "CPU-s")
        for seed in options.seeds:
            CASES[case](seed, options)
