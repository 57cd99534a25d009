"""Steps a second of Stable-Baselines3's SAC on a GPU, at its defaults: ENV WARMUP STEPS."""

import sys
import time

import torch
from stable_baselines3 import SAC

env, warmup, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
assert torch.cuda.is_available()
model = SAC("MlpPolicy", env, learning_starts=warmup, seed=0, device="cuda")
model.learn(warmup + 50)
began = time.perf_counter()
model.learn(steps, reset_num_timesteps=False)
torch.cuda.synchronize()
print("rate", steps / (time.perf_counter() - began))
