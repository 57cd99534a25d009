"""Environments small enough that their true values are known, and some that misbehave.

Use them as "support.tiny_envs:NAME-v0".
"""

import os
import signal
from pathlib import Path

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


class Aim(gym.Env):
    """One step, which pays for an action near the observed point. The bounds are lopsided."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(
        np.array([[10.1, -0.3, 2]]), np.array([[30.1, -0.1, 2]]), dtype=np.float64
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point = self.np_random.uniform(0.1, 0.9, 1).astype(np.float32)
        return self.point, {}

    def step(self, action):
        assert self.action_space.contains(action)
        low, high = self.action_space.low[0, :2], self.action_space.high[0, :2]
        miss = np.abs((action[0, :2] - low) / (high - low) - self.point).mean()
        return self.point, -miss, True, False, {}


class Flash(gym.Env):
    """Lights the left or right of an image for one step, and asks on the next which it was."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (6, 6), np.uint8), asking=spaces.Discrete(2)
    )

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(0, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.asked = self.np_random.integers(2), False
        image = np.zeros((6, 6), np.uint8)
        image[:, 3 * self.side : 3 * self.side + 3] = 255
        return {"image": image, "asking": 0}, {}

    def step(self, action):
        ended, self.asked = self.asked, True
        reward = ended * (1 - abs(np.sum(action) - self.side))
        return {"image": np.zeros((6, 6), np.uint8), "asking": 1}, reward, ended, False, {}


class Breakable(Drip):
    """Fails on its 70th step, in the way that a file named `break` says, if there is one."""

    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 70 and (order := Path("break")).exists():
            if order.read_text() == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ZeroDivisionError("the solver diverged")
        return super().step(action)


gym.register("Aim-v0", Aim)
gym.register("Flash-v0", Flash)
gym.register("ContinuousFlash-v0", Flash, kwargs={"continuous": True})
gym.register("Breakable-v0", Breakable, max_episode_steps=7)
