"""SAC's updates a CPU-second on Pendulum-v1, taking turns with Stable-Baselines3's."""

import itertools
import os
import statistics
import subprocess
import time

import torch
from harness import HERE, ONE_THREAD, header, peer_python, row

from deadreckon.agents.sac.recipe import SAC
from deadreckon.nn.precision import fastest_products

PEER = HERE / "peers" / "sb3_sac.py"
UPDATES = 10
# The peer's defaults. Both sides also train the actor and the temperature in every update.
EQUAL = {"hidden": (256, 256), "batch_size": 256, "return_steps": 1, "lr": 3e-4, "tau": 0.005}
EQUAL |= {"envs": 1, "updates_per_step": 1, "warmup": 1_000}


def update_rates(rounds=30):
    """Updates alone, and in the training loop, where each comes with a step of the environment."""
    config, device = SAC.configure(EQUAL), torch.device("cpu")
    trainer, steps = SAC.build(config, device), itertools.count(1)
    for step in itertools.islice(steps, config.warmup):
        trainer.advance(step)
    agent, replay = trainer.agent, trainer.source

    def alone():
        with fastest_products(config.precision, device):  # As in the loop.
            agent.learn(replay)

    ways = {
        "alone": alone,
        "in the loop": lambda: trainer.advance(next(steps)),
    }
    ours, theirs = {way: [] for way in ways}, {way: [] for way in ways}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = peer_python("sb3"), PEER
    with subprocess.Popen(command, env=os.environ | ONE_THREAD, **pipes) as peer:
        for way, update in [*ways.items()] * rounds:
            print(way, file=peer.stdin, flush=True)
            theirs[way].append(float(peer.stdout.readline()))
            began = time.process_time()
            for _ in range(UPDATES):
                update()
            ours[way].append(time.process_time() - began)
    header("Updates per CPU-second", "Ours", "Stable-Baselines3", "Ratio")
    for way in ways:
        mine, peers = (UPDATES / statistics.median(side[way]) for side in (ours, theirs))
        row(way.capitalize(), mine, peers, mine / peers)


torch.set_num_threads(1)
update_rates()
