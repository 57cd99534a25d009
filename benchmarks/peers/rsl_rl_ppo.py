"""rsl_rl's PPO on the point mass. It takes our settings as JSON.

For each line on standard input, it makes `rollouts` iterations, and prints their CPU-seconds. On a
GPU, it prints their rate by the clock.
"""

import contextlib
import json
import sys
import time

import torch
from point_mass import PointMass
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict


class Adapter:
    num_actions = 2

    def __init__(self, count, device):
        self.simulator, self.num_envs = PointMass(count, device), count
        self.device, self.cfg = device, {}
        self.simulator.reset(seed=0)

    def get_observations(self):
        return TensorDict({"policy": self.simulator.state}, [self.num_envs])

    def step(self, action):
        _, reward, _, truncated, _ = self.simulator.step(action)
        return self.get_observations(), reward, truncated.long(), {"time_outs": truncated}


torch.set_num_threads(1)
ours = json.loads(sys.argv[1])
device = ours.get("device", "cpu")
network = {
    "class_name": "MLPModel",
    "hidden_dims": ours["hidden"],
    "activation": ours["activation"],
}
settings = {
    "num_steps_per_env": ours["rollout_size"] // ours["envs"],
    "save_interval": 10**9,
    "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
    "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
    "critic": dict(network),
    "algorithm": {
        "class_name": "PPO",
        "num_learning_epochs": ours["epochs"],
        "num_mini_batches": ours["rollout_size"] // ours["batch_size"],
        "learning_rate": ours["lr"],
        "schedule": "fixed",
        "use_clipped_value_loss": False,
    },
}
with contextlib.redirect_stdout(sys.stderr):
    runner = OnPolicyRunner(Adapter(ours["envs"], device), settings, device=device)
for _ in sys.stdin:
    began, clock = time.process_time(), time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        runner.learn(ours["rollouts"])
    if device == "cpu":
        print(time.process_time() - began, flush=True)
    else:
        torch.cuda.synchronize()
        print("rate", ours["rollouts"] * ours["rollout_size"] / (time.perf_counter() - clock))
