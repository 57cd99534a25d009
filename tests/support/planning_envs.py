"""Small environments with known values, for the members of the MuZero family."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Gamble(gym.Env):
    """From state 0, action 0 pays 0.5 and ends. Action 1 leads to state 1 or, 1 time in 4, to 2.

    State 1 pays 1 for action 0, and state 2 pays 3 for action 1. So gambling is worth 1.5, but
    only to someone who sees where it led.
    """

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        if self.state == 0 and action == 1:
            self.state = 1 + int(self.np_random.random() < 0.25)
            return self.state, 0.0, False, False, {}
        return self.state, [[0.5], [1.0, 0.0], [0.0, 3.0]][self.state][action], True, False, {}


class Dial(gym.Env):
    """Shows a number from 2 to 4, and pays minus the action's distance from it."""

    observation_space = spaces.Box(2, 4, (1,))
    action_space = spaces.Box(1, 5, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(2, 4, 1).astype(np.float32)
        return self.target, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.target, -abs(action - self.target).item(), True, False, {}


gym.register("Gamble-v0", Gamble)
gym.register("Dial-v0", Dial)
