"""Environments small enough that their true values are known, and some that misbehave.

Use them as "support.tiny_envs:NAME-v0".
"""

import os

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Drip(gym.Env):
    """Pays 1 a step in states that look alike: worth 1 / (1 - discount), if only truncated."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, terminates=False):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, self.terminates, False, {}


class Corridor(gym.Env):
    """Four cells. Action 6 walks on, to a reward of 1 at the end. Action 5 quits, for 0.1."""

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return self.cell, {}

    def step(self, action):
        assert self.action_space.contains(action)
        if action == 5:
            return self.cell, 0.1, True, False, {}
        self.cell += 1
        return self.cell, float(self.cell == 3), self.cell == 3, False, {}


class Masked(gym.Env):
    """Allows two of five actions at random, and raises on any other."""

    observation_space = spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(5)])
    action_space = spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = self.np_random.permutation([1, 1, 0, 0, 0]).astype(np.int8)
        return (0, self.mask), {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action], "illegal action"
        observation, info = self.reset()
        return observation, float(action), False, False, info


class Faulty(Drip):
    """Returns NaN, as its reward or its observation, from its 50th step."""

    def __init__(self, field):
        super().__init__()
        self.field, self.steps = field, 0

    def step(self, action):
        self.steps += 1
        observation, reward, *rest = super().step(action)
        if self.steps >= 50 and self.field == "reward":
            reward = np.nan
        if self.steps >= 50 and self.field == "observation":
            observation += np.nan
        return observation, reward, *rest


class Unseeded(Drip):
    """Ignores its seed, so no episode can be played again."""

    def step(self, action):
        noise = np.frombuffer(os.urandom(4), np.uint32) / 2**32
        return noise.astype(np.float32), 1.0, False, False, {}


class Wordy(Drip):
    observation_space = spaces.Text(5)


gym.register("Truncated-v0", Drip, max_episode_steps=1)
gym.register("Terminated-v0", Drip, kwargs={"terminates": True})
gym.register("Corridor-v0", Corridor)
gym.register("Masked-v0", Masked, max_episode_steps=5)
gym.register("NanReward-v0", Faulty, max_episode_steps=7, kwargs={"field": "reward"})
gym.register("NanObservation-v0", Faulty, max_episode_steps=7, kwargs={"field": "observation"})
gym.register("Unseeded-v0", Unseeded, max_episode_steps=7)
gym.register("Wordy-v0", Wordy)
