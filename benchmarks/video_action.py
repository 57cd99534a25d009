"""What video-action diffusion learns, on fresh starts and held-out episodes."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from harness import SEEDS, header, row, train
from push_t import push_t_parts

import deadreckon as dr
from deadreckon.agents.video_action.recipes import VIDEO_ACTION
from deadreckon.config.imitation import BUILT_IN
from deadreckon.envs.experts import expert_of, record
from deadreckon.envs.making import make_env

META_WORLD = "MetaWorld/drawer-open-pixels"
FEW, CLIPS, FEW_STEPS = 12, 400, 1_500
ACTIONS = "policy", "inverse_dynamics", "mean_action", "held_state"
FRAMES = "forward_dynamics", "wrong_actions", "video_prediction", "last_frame"
UNCACHED = {"cache": 0, "disk_cache": 0}
FILLING = 4  # Batches of 32 that draw from each of the shuffle buffer's 128 slots.
# Copies of the data, batches to time, and settings. Twenty copies of GR1 outgrow the buffer.
LOADING = {
    "memory": (1, 20, {}),
    "disk": (1, 20, {"cache": 0, "shuffle_buffer": 0}),
    "within-buffer": (1, 20, UNCACHED),
    "beyond-buffer": (20, 512, UNCACHED),
    "no-buffer": (1, 10, {**UNCACHED, "shuffle_buffer": 0}),
}


def report(name, seed, *flags):
    summary, cost = train("video-action", "--seed", seed, "--eval-every", 0, *flags)
    errors = [summary["action_error"].get(key, "") for key in ACTIONS]
    errors += [summary["frame_error"][key] for key in FRAMES]
    row(name, seed, summary["score"], *errors, cost.cpu_seconds)
    return summary["score"]


def default(seed, options):
    report("default", seed)


def meta_world(seed, options):
    report(META_WORLD, seed, "--env", META_WORLD)


def co_training(seed, options):
    """The same few demonstrations and updates, without and with MP4 files of other episodes."""
    with tempfile.TemporaryDirectory() as clips, make_env(BUILT_IN) as env:
        for number, episode in enumerate(record(env, expert_of(env, BUILT_IN), CLIPS, seed=1)):
            dr.viz.write_video(Path(clips, f"{number}.mp4"), episode["image"], fps=10)
        few = "--demonstrations", FEW, "--steps", FEW_STEPS, "--no-video"
        alone = report("few", seed, *few)
        return report("few and video", seed, *few, "--videos", clips) - alone


def push_t(seed, options):
    """30 human demonstrations, without and with the frames alone of the other 176."""
    with tempfile.TemporaryDirectory() as folder:
        episodes, fields = dr.demos.read(options.pusht), ["img", "state", "action"]
        few, clips = push_t_parts(episodes, 30, seed, folder, fields, ["img"])
        flags = "--env", "PushT/pixels", "--data", few, "--no-video", "--test-episodes", 200
        alone = report("30", seed, *flags)
        return report("30 and video", seed, *flags, "--videos", clips) - alone


def report_gain(gains):
    """Student's interval over the seeds' differences, each between two runs with equal starts."""
    interval = dr.stats.mean_interval(gains) if len(gains) > 1 else ("", "")
    header("Seeds", "Mean gain", "95% interval, from", "to")
    row(len(gains), statistics.fmean(gains), *interval)


def lerobot(seed, options):
    report("lerobot", seed, "--data", options.lerobot, "--steps", 600)


def loading(data, ways):
    """The share of a step's CPU time that goes on its batch, with no worker to hide it."""
    torch.set_num_threads(1)
    header("Frames", "Windows", "Start-up, s", "Loading, ms", "Step, ms", "Share")
    for name in ways:
        copies, batches, values = LOADING[name]
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["DEADRECKON_CACHE"] = scratch
            folders = [shutil.copytree(data, f"{scratch}/{n}") for n in range(copies)]
            config, began = VIDEO_ACTION.configure({"data": folders, **values}), time.process_time()
            trainer = VIDEO_ACTION.build(config, torch.device("cpu"))
            for _ in range(FILLING):
                batch = next(trainer.batches)
            trainer.agent.learn(batch)
            start_up = time.process_time() - began
            load = milliseconds(partial(next, trainer.batches), batches)
            step = load + milliseconds(partial(trainer.agent.learn, batch), 20)
            row(name, sum(map(len, trainer.corpus.train)), start_up, load, step, load / step)
            trainer.close()


def milliseconds(work, times):
    began = time.process_time()
    for _ in range(times):
        work()
    return 1e3 * (time.process_time() - began) / times


CASES = {case.__name__: case for case in (default, co_training, push_t, meta_world, lerobot)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=[*CASES, "loading"])
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--ways", nargs="+", choices=LOADING, default=LOADING, help="of loading")
    parser.add_argument("--lerobot", metavar="FOLDER", help="the data of lerobot and loading")
    parser.add_argument("--pusht", metavar="FOLDER", help="pusht_cchi_v7_replay.zarr")
    options = parser.parse_args()
    if "push_t" in options.cases and not options.pusht:
        parser.error("name Push-T's demonstrations with --pusht")
    if {"lerobot", "loading"} & set(options.cases) and not options.lerobot:
        parser.error("name the data set with --lerobot")
    for case in options.cases:
        if case == "loading":
            loading(options.lerobot, options.ways)
            continue
        header("Run", "Seed", "Score", *ACTIONS, *FRAMES, "CPU-s")
        results = [CASES[case](seed, options) for seed in options.seeds]
        if case in ("co_training", "push_t"):
            report_gain(results)
