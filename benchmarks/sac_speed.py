"""SAC on Pendulum-v1 beside Stable-Baselines3's: updates a second, then CPU time to reach -200.

The times to -200 cover whole commands. Ours runs its full schedule, scores 100 test episodes
and films one. The peer stops as soon as it first scores -200. About eight minutes in all.
"""

import argparse
import os
import statistics
import subprocess
import time

import torch
from harness import HERE, ONE_THREAD, header, measure, peer_python, row, train

from deadreckon.agents.offpolicy.recipes import SAC
from deadreckon.agents.offpolicy.sac import SAC as Agent
from deadreckon.data.replay import Replay
from deadreckon.envs.batch import Envs
from deadreckon.envs.spaces import describe
from deadreckon.runtime.seeds import generator

PEER = HERE / "peers" / "sb3_sac.py"
UPDATES = 20


def update_rates(rounds=20):
    """Both have two layers of 256, batches of 256, one-step targets and no delayed actor."""
    config = SAC.configure({"hidden": (256, 256), "batch_size": 256, "return_steps": 1, "lr": 3e-4})
    with Envs(config.env, 4) as envs:
        spaces = {"observation_space": envs.observation_space, "action_space": envs.action_space}
        agent = Agent(config, {k: describe(v) for k, v in spaces.items()}, torch.device("cpu"))
        replay, rng = Replay(config.replay_size), generator(0)
        for _ in range(250):
            decision = agent.explore(envs.situation, None, rng, step=0)
            replay.add(*envs.step(decision.action).for_replay, **decision.notes)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command, ours, theirs = [peer_python("sb3"), PEER, "updates"], [], []
    with subprocess.Popen(command, env=os.environ | ONE_THREAD, **pipes) as peer:
        for _ in range(rounds + 1):
            print(file=peer.stdin, flush=True)
            theirs.append(float(peer.stdout.readline()))
            began = time.process_time()
            for _ in range(UPDATES):
                agent.learn(replay)
            ours.append(time.process_time() - began)
    return [UPDATES / statistics.median(times[1:]) for times in (ours, theirs)]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2, 3, 4])
parser.add_argument("--no-updates", action="store_true", help="skip the first comparison")
options = parser.parse_args()
torch.set_num_threads(1)

if not options.no_updates:
    fast, slow = update_rates()
    header("Updates per CPU-second", "Stable-Baselines3", "Ratio")
    row(fast, slow, fast / slow)

header("Seed", "Score", "CPU-s", "Peer's steps", "Peer's score", "Peer's CPU-s", "Ours over peer's")
for seed in options.seeds:
    summary, ours = train("sac", "--seed", seed)
    peer = measure(peer_python("sb3"), PEER, "learn", seed)
    steps, score = peer.output.split()[-2:]
    ratio = ours.cpu_seconds / peer.cpu_seconds
    row(seed, summary["score"], ours.cpu_seconds, steps, float(score), peer.cpu_seconds, ratio)
