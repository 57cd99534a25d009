"""Stable-Baselines3's SAC on Pendulum-v1.

`learn SEED` trains until 20 episodes score -200, at a learning rate of 1e-3.
`updates` prints the CPU seconds of 10 updates for each line of input: "alone", or in its loop.
"""

import sys
import time

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.logger import Logger

torch.set_num_threads(1)


def score(model, episodes=20):
    """All episodes at once, so that checking costs the peer little."""
    envs = gym.make_vec("Pendulum-v1", episodes, vectorization_mode="sync")
    observation, total = envs.reset(seed=1_000)[0], np.zeros(episodes)
    for _ in range(200):
        observation, reward, *_ = envs.step(model.predict(observation, deterministic=True)[0])
        total += reward
    return total.mean()


if sys.argv[1] == "learn":
    model = SAC("MlpPolicy", "Pendulum-v1", learning_rate=1e-3, seed=int(sys.argv[2]))
    model.learn(2_000)
    while score(model) < -200 and model.num_timesteps < 20_000:
        model.learn(250, reset_num_timesteps=False)
    print(model.num_timesteps, score(model))
else:
    model = SAC("MlpPolicy", "Pendulum-v1", learning_starts=1_000, seed=0)
    model.set_logger(Logger(None, []))
    model.learn(1_000)
    for line in sys.stdin:
        began = time.process_time()
        if line.strip() == "alone":
            model.train(gradient_steps=10, batch_size=256)
        else:
            model.learn(10, reset_num_timesteps=False)
        print(time.process_time() - began, flush=True)
