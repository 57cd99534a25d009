"""What bc, diffusion-policy and act learn, and how long a robot waits for an action.

--pusht names Diffusion Policy's pusht_cchi_v7_replay.zarr, and --lerobot a LeRobot data set.
"""

import argparse
import contextlib
import tempfile
import time

import numpy as np
import torch
from harness import SEEDS, header, row, train
from push_t import push_t_parts

import deadreckon as dr
from deadreckon.data import demos

AGENTS = "diffusion-policy", "bc", "act"
QUIET = "--eval-every", 0, "--no-video"
ENVS = {
    "state": "PushT/state",
    "pixels": "PushT/pixels",
    "lift": "robosuite/Lift",
    "built-in": "deadreckon/PickAndPlace",
}
# From the cameras alone, since a robot's state tells most of its next action to any encoder.
# Every episode of the GR1 data has an instruction of its own, so none is given.
ENCODING = (
    *("--language", "none", "--history", 1, "--chunk", 8, "--vision.size", 112),
    *("--batch-size", 16, "--steps", 400, "--lr", 1e-3, "--head.temperature", 0),
)
BACKBONES = "facebook/dinov2-small", "resnet18", "small"
RATE, CALLS = 30, 900
STATE_STEPS, STATE_EPISODES = 24_000, 300


def learning(case, options):
    data = ("--data", options.pusht) if case in ("state", "pixels") else ()
    data += ("--test-episodes", STATE_EPISODES) if case == "state" else ()
    header("Environment", "Agent", "Seed", "Steps", "Score", "Success", "CPU-s")
    for agent in options.agents:
        for seed in options.seeds:
            summary, cost = train(agent, "--env", ENVS[case], *data, "--seed", seed, *QUIET)
            cells = summary["steps"], summary["score"], summary["success_rate"], cost.cpu_seconds
            row(ENVS[case], agent, seed, *cells)


def fine_tuning(options):
    """150 of Push-T's episodes and then all 206, for a fifth of the updates."""
    episodes = demos.read(options.pusht)
    header("Seed", "Trained on", "Steps", "Score", "Success", "CPU-s")
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            first, later = push_t_parts(episodes, 150, seed, folder, ["state", "action"])
            pretrained = "--pretrained", f"{folder}/150", "--steps", STATE_STEPS // 5
            runs = {"150": [first], "then-206": [first, later, *pretrained]}
            for name, data in runs.items():
                flags = "--env", ENVS["state"], "--seed", seed, *QUIET
                flags += "--test-episodes", STATE_EPISODES
                summary, cost = train(
                    "diffusion-policy", *flags, "--data", *data, folder=f"{folder}/{name}"
                )
                row(
                    seed,
                    name,
                    summary["steps"],
                    summary["score"],
                    summary["success_rate"],
                    cost.cpu_seconds,
                )


def encoders(options):
    fields = demos.read(options.lerobot)[0].fields
    cameras = [name for name, field in fields.items() if field.is_image]
    header("Backbone", "Seed", "Held-out action error", "The mean chunk's", "CPU-s")
    for seed in options.seeds:
        for backbone in BACKBONES:
            flags = "--data", options.lerobot, "--inputs", *cameras, "--vision.backbone", backbone
            summary, cost = train("diffusion-policy", *flags, *ENCODING, "--seed", seed, *QUIET)
            errors = summary["score"], summary["error_of_the_mean_chunk"]
            row(backbone, seed, *errors, cost.cpu_seconds)


def latency(options):
    """Wall time, so take it on a quiet machine. Weights do not matter, so it barely trains."""
    torch.set_num_threads(1)
    header("Backbone", "Replanning", "Median, ms", "99th percentile", "Longest", "Under 5 ms")
    for backbone in "small", "resnet18":
        with tempfile.TemporaryDirectory() as folder:
            flags = "--env", ENVS["pixels"], "--data", options.pusht, "--vision.backbone", backbone
            brief = "--steps", 1, "--demonstrations", 4, "--test-episodes", 1, "--episode-limit", 1
            train("diffusion-policy", *flags, *brief, *QUIET, folder=folder)
            policy = dr.load_policy(folder)
        ways = {"In act": contextlib.nullcontext, "Background": policy.replanning_in_background}
        for name, way in ways.items():
            with way():
                waits = 1e3 * waits_at_a_steady_rate(policy)
            row(backbone, name, *np.percentile(waits, [50, 99, 100]), f"{np.mean(waits < 5):.1%}")


def waits_at_a_steady_rate(policy):
    """Seconds in each call of one episode. The first must wait for a chunk, and counts too."""
    policy.reset()
    observation, waits = policy.observation_space.sample(), []
    for _ in range(CALLS):
        began = time.perf_counter()
        policy.act(observation)
        waits.append(time.perf_counter() - began)
        time.sleep(max(0, 1 / RATE - waits[-1]))
    return np.array(waits)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=[*ENVS, "fine_tuning", "encoders", "latency"])
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=AGENTS)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--pusht", metavar="FOLDER")
    parser.add_argument("--lerobot", metavar="FOLDER")
    options = parser.parse_args()
    if {"state", "pixels", "fine_tuning", "latency"} & set(options.cases) and not options.pusht:
        parser.error("name Push-T's demonstrations with --pusht")
    if "encoders" in options.cases and not options.lerobot:
        parser.error("name the data set with --lerobot")
    for case in options.cases:
        if case in ENVS:
            learning(case, options)
        else:
            {"fine_tuning": fine_tuning, "encoders": encoders, "latency": latency}[case](options)
