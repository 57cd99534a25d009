"""What video-action diffusion learns, on fresh starts and held-out episodes."""

import argparse
import os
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


def loading(data, steps=20):
    """The share of a step's CPU time that goes on its batch, with no worker to hide it."""
    torch.set_num_threads(1)
    header("Frames", "Start-up, s", "Loading, ms", "Step, ms", "Share")
    ways = {
        "In memory": {},
        "In the disk cache": {"cache": 0},
        "Decoded for each batch": {"cache": 0, "disk_cache": 0},
    }
    for name, values in ways.items():
        with tempfile.TemporaryDirectory() as empty:
            os.environ["DEADRECKON_CACHE"] = empty
            config, began = VIDEO_ACTION.configure({"data": [data], **values}), time.process_time()
            experiment, times = VIDEO_ACTION.experiment(config, torch.device("cpu")), []
            experiment.agent.learn(next(experiment.batches))
            start_up = time.process_time() - began
            for _ in range(steps):
                began = time.process_time()
                batch = next(experiment.batches)
                loaded = time.process_time()
                experiment.agent.learn(batch)
                times.append((loaded - began, time.process_time() - began))
            experiment.close()
        load, step = (1e3 * statistics.fmean(part) for part in zip(*times, strict=True))
        row(name, start_up, load, step, load / step)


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
