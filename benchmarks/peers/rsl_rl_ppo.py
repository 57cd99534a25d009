"""rsl_rl's PPO on the point mass. It takes our settings as JSON.

For each line on standard input, it makes `rollouts` iterations, and prints their CPU-seconds.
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
    num_actions, device = 2, "cpu"

    def __init__(self, count):
        self.simulator, self.num_envs, self.cfg = PointMass(count), count, {}
        self.simulator.reset(seed=0)

    def get_observations(self):
        return TensorDict({"policy": self.simulator.state}, [self.num_envs])

    def step(self, action):
        _, reward, _, truncated, _ = self.simulator.step(action)
        return self.get_observations(), reward, truncated.long(), {"time_outs": truncated}


torch.set_num_threads(1)
ours = json.loads(sys.argv[1])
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
    runner = OnPolicyRunner(Adapter(ours["envs"]), settings)
for _ in sys.stdin:
    began = time.process_time()
    with contextlib.redirect_stdout(sys.stderr):
        runner.learn(ours["rollouts"])
    print(time.process_time() - began, flush=True)
