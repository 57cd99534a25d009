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


class Catch(gym.Env):
    """Ten balls fall in turn, for two steps, in one of three columns. A catch pays 1, a miss -1.

    The paddle may need both steps to get there. Play that ignores the frames scores -10 / 3.
    """

    observation_space = spaces.Box(0, 255, (24, 24, 3), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, (self.ball, self.paddle) = 0, self.np_random.integers(3, size=2)
        return self.frame(), {}

    def step(self, action):
        self.time, self.paddle = self.time + 1, np.clip(self.paddle + action - 1, 0, 2)
        reward = 0
        if self.time % 2 == 0:
            reward, self.ball = 1 if self.paddle == self.ball else -1, self.np_random.integers(3)
        return self.frame(), reward, self.time == 20, False, {}

    def frame(self):
        cells = np.zeros((3, 3, 3), np.uint8)
        cells[self.time % 2, self.ball, 0] = cells[2, self.paddle, 2] = 255
        return cells.repeat(8, 0).repeat(8, 1)


class Switches(gym.Env):
    """Has too many actions to list. It pays for each switch that is on, and ends at once."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.MultiBinary(9)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action.sum()), True, False, {}


gym.register("Switches-v0", Switches)
gym.register("Catch-v0", Catch)
gym.register("Gamble-v0", Gamble)
gym.register("Dial-v0", Dial)
