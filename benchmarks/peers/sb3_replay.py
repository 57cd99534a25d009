"""Fills Stable-Baselines3's buffer with 84x84 frames, then saves it for each line of input.

It gets single frames, not stacks. A line says which buffer to save: the "default" one, or the
"compact" one, which does not hold each frame twice.
"""

import sys
import time

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import save_to_pkl

size, path, envs = int(sys.argv[1]), sys.argv[2], 50
frames = np.random.default_rng(0).integers(256, size=(envs, 1, 84, 84), dtype=np.uint8)
shared = size, spaces.Box(0, 255, (1, 84, 84), np.uint8), spaces.Discrete(4), "cpu", envs
buffers = {
    "default": ReplayBuffer(*shared),
    "compact": ReplayBuffer(*shared, optimize_memory_usage=True, handle_timeout_termination=False),
}


def add(buffer, steps):
    zeros = np.zeros(envs)
    for _ in range(steps // envs):
        buffer.add(frames, frames, zeros, zeros, zeros, [{}] * envs)


for buffer in buffers.values():
    add(buffer, size)
for line in sys.stdin:
    add(buffer := buffers[line.strip()], 1_000)
    cpu, wall = time.process_time(), time.perf_counter()
    save_to_pkl(path, buffer)  # All that `save_replay_buffer` does.
    print(time.process_time() - cpu, time.perf_counter() - wall, flush=True)
