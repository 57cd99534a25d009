"""PPO on 1,024 rows of a batched simulator, on one core, beside rejax and rsl_rl.

speed: steps a CPU-second with equal settings. The two sides take turns to make three rollouts.
solve: the CPU time of a whole process that stops at 475 on CartPole, with our defaults and with
each of several settings for rejax.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import time

import gymnasium as gym
import torch
from harness import HERE, ONE_THREAD, SEEDS, header, measure, peer_python, row, train

from deadreckon.agents.ppo.recipe import PPO

ENVS, ROLLOUTS = 1_024, 3
EQUAL = {"envs": ENVS, "rollout_size": 32 * ENVS, "batch_size": 2_048, "epochs": 4, "lr": 3e-3}
EQUAL |= {"hidden": [64, 64], "discount": 0.99, "clip_range": 0.2, "entropy_weight": 0}
REJAX = {"num_envs": ENVS, "num_steps": 32, "num_minibatches": 16, "num_epochs": 4}
REJAX |= {"learning_rate": 3e-3, "gamma": 0.99, "max_grad_norm": 0.5, "ent_coef": 0.0}
TO_SOLVE = {
    "The equal settings": REJAX,
    "With normalisation": REJAX | {"normalize_observations": True, "normalize_rewards": True},
    "Normalised, 16 steps": REJAX
    | {"normalize_observations": True, "normalize_rewards": True, "num_steps": 16},
    "Normalised, 64 copies": REJAX
    | {"normalize_observations": True, "normalize_rewards": True, "num_envs": 64},
}
ONE_CORE = "taskset", "--cpu-list", "0"  # XLA has no setting that keeps it to one thread.


def cart_poles():
    return gym.make_vec("CartPole-v1", ENVS, vectorization_mode="vector_entry_point")


def rates(env, activation, peer, theirs, rounds):
    """Ours and the peer's, as medians. The first round is a warm-up."""
    config = PPO.configure({"env": env, "activation": activation, **EQUAL})
    settings = json.dumps({**theirs, "rollouts": ROLLOUTS, "seed": 0})
    command = *ONE_CORE, peer_python(peer), HERE / "peers" / f"{peer}_ppo.py", settings
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    seconds, steps = ([], []), itertools.count(ENVS, ENVS)
    with (
        contextlib.closing(PPO.build(config, torch.device("cpu"))) as trainer,
        subprocess.Popen(command, env=os.environ | ONE_THREAD, text=True, **pipes) as other,
    ):
        for _ in range(rounds + 1):
            print(file=other.stdin, flush=True)
            seconds[1].append(float(other.stdout.readline()))
            began = time.process_time()
            for step in itertools.islice(steps, ROLLOUTS * config.rollout_length):
                trainer.advance(step)
            seconds[0].append(time.process_time() - began)
    return [ROLLOUTS * config.rollout_size / statistics.median(side[1:]) for side in seconds]


def speed(options):
    from peers.point_mass import PointMass

    header("Simulator", "Activation", "Ours", "Peer", "Its speed", "Ratio")
    for activation in options.activations:
        network = {"agent_kwargs": {"activation": activation}}
        for name, env, peer, theirs in [
            ("CartPole", cart_poles, "rejax", REJAX | network),
            ("Point mass", PointMass, "rsl_rl", EQUAL | {"activation": activation}),
        ]:
            ours, other = rates(env, activation, peer, theirs, options.rounds)
            row(name, activation, round(ours), peer, round(other), ours / other)


def solve(options):
    header("Who", "Seed", "Steps to 475", "CPU-seconds")
    for seed in options.seeds:
        flags = "--env", "batched_ppo:cart_poles", "--stop-at", 475, "--no-video", "--seed", seed
        summary, cost = train("ppo", *flags, env={"PYTHONPATH": str(HERE)})
        row(
            f"Ours, tested at {summary['score']:.0f}",
            seed,
            summary.get("stopped_at"),
            cost.cpu_seconds,
        )
        for name, settings in TO_SOLVE.items():
            rollouts = max(1, 32_768 // (settings["num_envs"] * settings["num_steps"] * 4))
            limits = {"stop_at": 475, "steps": 1_000_000, "rollouts": rollouts, "seed": seed}
            script = HERE / "peers" / "rejax_ppo.py"
            cost = measure(*ONE_CORE, peer_python("rejax"), script, json.dumps(settings | limits))
            row(f"rejax: {name}", seed, json.loads(cost.output.split()[-1]), cost.cpu_seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "solve"])
    parser.add_argument("--activations", nargs="+", default=["relu", "tanh"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    arguments = parser.parse_args(sys.argv[1:])
    torch.set_num_threads(1)
    {"speed": speed, "solve": solve}[arguments.what](arguments)
