"""Stable-Baselines3's PPO, given an environment and our settings as JSON.

For each line of input it collects one rollout, learns from it, and prints the CPU seconds.
"""

import json
import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize

torch.set_num_threads(1)
ours = json.loads(sys.argv[1])
model = PPO(
    "MlpPolicy",
    VecNormalize(make_vec_env(ours["env"], ours["envs"], seed=0), gamma=ours["discount"]),
    n_steps=ours["rollout_size"] // ours["envs"],
    batch_size=ours["batch_size"],
    n_epochs=ours["epochs"],
    learning_rate=ours["lr"],
    gamma=ours["discount"],
    gae_lambda=ours["gae_lambda"],
    clip_range=ours["clip_range"],
    ent_coef=ours["entropy_weight"],
    policy_kwargs={
        "net_arch": ours["hidden"],
        "log_std_init": torch.tensor(ours["initial_std"]).log().item(),
    },
    seed=0,
)
model.set_logger(Logger(None, []))
for _ in sys.stdin:
    began = time.process_time()
    model.learn(ours["rollout_size"], reset_num_timesteps=False)
    print(time.process_time() - began, flush=True)
