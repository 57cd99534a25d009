"""Stable-Baselines3's SAC on Pendulum-v1.

For each line of input it prints the CPU seconds of 10 updates: "alone", or in its loop.
"""

import sys
import time

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.logger import Logger

torch.set_num_threads(1)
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
