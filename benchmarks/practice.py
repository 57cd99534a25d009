"""Improving on demonstrations: q-chunking, xqc with demonstrations, and iql on a replay.

Each finished step is kept in --dir, so the command goes on where it was stopped. --pusht names
Diffusion Policy's pusht_cchi_v7_replay.zarr, and --door the door demonstrations of Rajeswaran et
al. (2018), as an .npz file with their lengths, actions and starts.
"""

import argparse
import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from harness import SEEDS, header, measure, row, train

import deadreckon as dr

TEST = "--test-episodes", 200, "--eval-every", 0, "--no-video"
DOOR, HOPPER = "gymnasium_robotics:AdroitHandDoorSparse-v1", "Hopper-v4"


def run(name, agent, *flags):
    """Its summary, with its folder and its CPU-minutes."""
    kept, folder = options.dir / f"{name}.json", options.dir / name
    if not kept.exists():
        summary, cost = train(agent, *TEST, *flags, folder=folder)
        kept.write_text(json.dumps(summary | {"minutes": cost.cpu_seconds / 60}))
    return json.loads(kept.read_text()) | {"folder": folder}


def collect(name, policy, episodes, seed):
    if not (out := options.dir / f"{name}.hdf5").exists():
        flags = "--episodes", episodes, "--seed", seed, "--failures", "--out", out, "--overwrite"
        measure(sys.executable, "-m", "deadreckon", "data", "collect", policy["folder"], *flags)
    return out


def imitation(seed):
    flags = "--env", "PushT/state", "--data", options.pusht, "--seed", seed
    return run(f"imitation-{seed}", "diffusion-policy", *flags)


def practised(name, policy, seed, *flags):
    return run(
        f"{name}-{seed}", "q-chunking", "--pretrained", policy["folder"], "--seed", seed, *flags
    )


def push_t(seed):
    return {"imitation": (first := imitation(seed)), "q-chunking": practised("push_t", first, seed)}


def successes(seed):
    """As many steps of the imitation policy as q-chunking takes, of which the good are imitated."""
    first = imitation(seed)
    data = collect(f"many-{seed}", first, round(200_000 / first["mean_length"]), seed)
    flags = "--env", "PushT/state", "--data", data, "--select", "success", "--no-clean"
    more = "--pretrained", first["folder"], "--seed", seed
    return {"imitating successes": run(f"successes-{seed}", "diffusion-policy", *flags, *more)}


def rounds(seed):
    found, data = {"imitation": (policy := imitation(seed))}, []
    for number in 1, 2, 3:
        data.append(collect(f"round{number}-{seed}", policy, 100, 10 * seed + number))
        found[f"round {number}"] = policy = practised(
            f"round{number}", policy, seed, "--data", *data
        )
    return found


def from_few(name, env, demonstrations, seed):
    flags = "--env", env, "--demonstrations", demonstrations, "--steps", 3_000, "--seed", seed
    first = run(f"{name}-few-{seed}", "diffusion-policy", *flags)
    return {"imitation": first, "q-chunking": practised(name, first, seed)}


def meta_world(seed):
    return from_few("meta_world", "MetaWorld/pick-place", 5, seed)


def camera(seed):
    return from_few("camera", "deadreckon/PickAndPlace", 20, seed)


def replayed_door():
    """The recorded observations are of an older simulator, so the actions are played again."""
    env, recorded = gym.make(DOOR).unwrapped, np.load(options.door)
    every = np.split(recorded["actions"], recorded["lengths"].cumsum()[:-1])
    for number, actions in enumerate(every):
        start = {key: recorded[f"start_{key}"][number] for key in ("qpos", "qvel", "door_body_pos")}
        first, _ = env.reset(options={"initial_state_dict": start})
        seen, rewards, *_ = zip(*map(env.step, actions), strict=True)
        steps = {"state": [first, *seen[:-1]], "action": actions, "reward": rewards}
        yield steps | {"final": {"state": seen[-1]}, "terminated": False, "truncated": True}


def door(seed):
    if not (data := options.dir / "door.hdf5").exists():
        dr.demos.write(data, replayed_door(), overwrite=True)
    flags = "--env", DOOR, "--steps", 150_000, "--seed", seed
    return {
        "xqc with demonstrations": run(f"door-{seed}", "xqc", *flags, "--data", data),
        "xqc": run(f"door-alone-{seed}", "xqc", *flags),
    }


def hopper(seed):
    """xqc's best is about 3,500, so its run stops at the first validation above a third of that."""
    flags = "--env", HOPPER, "--seed", seed
    source = run(f"hopper-{seed}", "xqc", *flags, "--stop-at", 1_150, "--eval-every", 500)
    logs = *flags, "--data", source["folder"]
    offline = run(f"iql-{seed}", "iql", *logs)
    more = (
        "--pretrained",
        offline["folder"],
        "--seed",
        seed,
        "--steps",
        30_000,
        "--eval-every",
        3_000,
    )
    online = run(f"online-{seed}", "iql", *more)
    curve = [
        each["eval/score"] for each in dr.read_metrics(online["folder"]) if "eval/score" in each
    ]
    return {
        "xqc, stopped": source | {"steps": source.get("stopped_at", source["steps"])},
        "bc": run(f"bc-{seed}", "bc", *logs),
        "iql": offline,
        "iql, online": online,
        "its worst validation": {"score": min(curve)},
    }


CASES = {f.__name__: f for f in (push_t, successes, rounds, meta_world, camera, door, hopper)}
FIGURES = "steps", "score", "success_rate", "steps_to_success", "minutes"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="+", choices=CASES)
parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
parser.add_argument("--dir", type=Path, default=Path("runs/practice"))
parser.add_argument("--pusht", metavar="FOLDER")
parser.add_argument("--door", metavar="FILE")
options = parser.parse_args()
options.dir.mkdir(parents=True, exist_ok=True)

header("Case", "Policy", "Steps", "Score", "Success", "Steps to success", "CPU-minutes")
for case in options.cases:
    results = [CASES[case](seed) for seed in options.seeds]
    for name in results[0]:
        runs = [each[name] for each in results]
        row(case, name, *([round(r[key], 3) for r in runs if key in r] for key in FIGURES))
