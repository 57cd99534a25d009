"""Stable-Baselines3, or with the argument "sbx" that library, on a task of the suite.

The settings are those of RL Baselines3 Zoo at 22e3ff2.
"""

import importlib
import sys

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from watch import Watch


def falling(start):
    return lambda left: start * left


def named(names, *values):
    return dict(zip(names.split(), values, strict=True))


PPO = "envs steps normalise n_steps batch_size n_epochs gamma gae_lambda learning_rate ent_coef"
DQN = """steps learning_rate batch_size buffer_size learning_starts gamma target_update_interval
    train_freq gradient_steps exploration_fraction exploration_final_eps"""
WIDE = {"policy_kwargs": {"net_arch": [256, 256]}}
MUJOCO = {"policy_kwargs": {**WIDE["policy_kwargs"], "log_std_init": -2, "ortho_init": False}}
LANDER_PPO = named(PPO, 16, 1e6, False, 1024, 64, 4, 0.999, 0.98, 3e-4, 0.01)
LANDER_DQN = named(DQN, 1e5, 6.3e-4, 128, 50_000, 0, 0.99, 250, 4, -1, 0.12, 0.1) | WIDE
MUJOCO_SAC = {"steps": 1e6, "learning_starts": 10_000}
ZOO = {
    "CartPole-v1": {
        "PPO": named(PPO, 8, 1e5, False, 32, 256, 20, 0.98, 0.8, falling(1e-3), 0)
        | {"clip_range": falling(0.2)},
        "DQN": named(DQN, 5e4, 2.3e-3, 64, 100_000, 1000, 0.99, 10, 256, 128, 0.16, 0.04) | WIDE,
    },
    "Acrobot-v1": {
        "PPO": named(PPO, 16, 1e6, True, 256, 64, 4, 0.99, 0.94, 3e-4, 0),
        "DQN": LANDER_DQN,
    },
    "MountainCar-v0": {
        "PPO": named(PPO, 16, 1e6, True, 16, 64, 4, 0.99, 0.98, 3e-4, 0),
        "DQN": named(DQN, 1.2e5, 4e-3, 128, 10_000, 1000, 0.98, 600, 16, 8, 0.2, 0.07) | WIDE,
    },
    "Pendulum-v1": {
        "PPO": named(PPO, 4, 1e5, False, 1024, 64, 10, 0.9, 0.95, 1e-3, 0)
        | {"use_sde": True, "sde_sample_freq": 4},
        "SAC": {"steps": 2e4, "learning_rate": 1e-3},
    },
    "LunarLander-v3": {"PPO": LANDER_PPO, "DQN": LANDER_DQN},
    "LunarLanderContinuous-v3": {
        "PPO": LANDER_PPO,
        "SAC": {"steps": 5e5, "learning_rate": falling(7.3e-4), "tau": 0.01}
        | {"learning_starts": 10_000, "policy_kwargs": {"net_arch": [400, 300]}},
    },
    "Hopper-v4": {
        "PPO": named(PPO, 1, 1e6, True, 512, 32, 5, 0.999, 0.99, 9.80828e-5, 0.00229519)
        | {"max_grad_norm": 0.7, "vf_coef": 0.835671, **MUJOCO},
        "SAC": MUJOCO_SAC,
    },
    "HalfCheetah-v4": {
        "PPO": named(PPO, 1, 1e6, True, 512, 64, 20, 0.98, 0.92, 2.0633e-5, 0.000401762)
        | {"clip_range": 0.1, "max_grad_norm": 0.8, "vf_coef": 0.58096, **MUJOCO},
        "SAC": MUJOCO_SAC,
    },
}


class Watching(BaseCallback):
    def _on_step(self):
        watch(act, self.num_timesteps)
        return True


def act(seen):
    return model.predict(envs.normalize_obs(seen) if normalise else seen, deterministic=True)[0]


torch.set_num_threads(1)
watch, is_sbx = Watch(), sys.argv[2:] == ["sbx"]
name, agent, seed = (watch.task[key] for key in ("env", "agent", "seed"))
settings, relu = ZOO[name][agent], torch.nn.ReLU
if is_sbx:  # It has no state-dependent exploration.
    settings = {key: value for key, value in settings.items() if "sde" not in key}
    relu = importlib.import_module("flax.linen").relu
if settings.get("policy_kwargs") is MUJOCO["policy_kwargs"]:
    settings["policy_kwargs"]["activation_fn"] = relu
envs, steps = make_vec_env(name, settings.pop("envs", 1), seed), int(settings.pop("steps"))
if normalise := settings.pop("normalise", False):
    envs = VecNormalize(envs, gamma=settings["gamma"])
library = importlib.import_module("sbx" if is_sbx else "stable_baselines3")
model = getattr(library, agent)("MlpPolicy", envs, seed=seed, **settings)
model.learn(steps, Watching())
watch(act, steps, is_last=True)
