"""PPO's environment steps a CPU-second, beside Stable-Baselines3's with equal settings.

The two take turns to collect a rollout and learn from it. Both normalise observations and returns.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import time

import torch
from harness import HERE, ONE_THREAD, header, peer_python, row

import deadreckon as dr
from deadreckon.agents.ppo.recipe import PPO

PEERS = {"envs": 1, "rollout_size": 2_048, "batch_size": 64, "epochs": 10, "lr": 3e-4}
PEERS |= {"discount": 0.99, "clip_range": 0.2, "entropy_weight": 0, "initial_std": 1}
SETTINGS = {"The peer's": PEERS, "Ours": {}}


def rates(config, rounds):
    """Ours and the peer's, as medians over rollouts. The first is a warm-up."""
    command = peer_python("sb3"), HERE / "peers" / "sb3_ppo.py", json.dumps(dr.plain_config(config))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ours, theirs, steps = [], [], itertools.count(config.envs, config.envs)
    with (
        contextlib.closing(PPO.build(config, torch.device("cpu"))) as trainer,
        subprocess.Popen(command, env=os.environ | ONE_THREAD, **pipes) as peer,
    ):
        for _ in range(rounds + 1):
            print(file=peer.stdin, flush=True)
            theirs.append(float(peer.stdout.readline()))
            began = time.process_time()
            for step in itertools.islice(steps, config.rollout_length):
                trainer.advance(step)
            ours.append(time.process_time() - began)
    return [config.rollout_size / statistics.median(side[1:]) for side in (ours, theirs)]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--envs", nargs="+", default=["LunarLander-v3", "HalfCheetah-v5", "Hopper-v5"])
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()
torch.set_num_threads(1)

header("Environment", "Whose defaults", "Ours", "Stable-Baselines3", "Ratio")
for env, (name, settings) in itertools.product(options.envs, SETTINGS.items()):
    ours, theirs = rates(PPO.configure({"env": env, **settings}), options.rounds)
    row(env, name, round(ours), round(theirs), ours / theirs)
