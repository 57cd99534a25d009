"""A batched simulator in torch: push a point to the origin. It resets rows within the step."""

import gymnasium as gym
import numpy as np
import torch


class PointMass(gym.vector.VectorEnv):
    single_observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
    single_action_space = gym.spaces.Box(-1, 1, (2,))
    max_episode_length = 100

    def __init__(self, num_envs=1024, device="cpu"):
        self.num_envs, self.device, self.rng = num_envs, device, torch.Generator(device)
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def reset(self, *, seed=None, options=None):
        self.rng.manual_seed(seed)
        self.state = self._starts()
        self.time = torch.zeros(self.num_envs, dtype=torch.long, device=self.device)
        return self.state, {}

    def step(self, action):
        velocity = 0.9 * self.state[:, 2:] + 0.1 * action.clamp(-1, 1)
        position = self.state[:, :2] + 0.1 * velocity
        self.state, self.time = torch.cat([position, velocity], 1), self.time + 1
        reward, over, info = -position.norm(dim=1), self.time >= self.max_episode_length, {}
        if over.any():
            info["final_obs"] = self.state
            self.state = torch.where(over[:, None], self._starts(), self.state)
            self.time[over] = 0
        return self.state, reward, torch.zeros_like(over), over, info

    def _starts(self):
        position = 2 * torch.rand(self.num_envs, 2, generator=self.rng, device=self.device) - 1
        return torch.cat([position, torch.zeros_like(position)], 1)
