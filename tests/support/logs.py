"""Small problems in which data makes the difference, and recordings of them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import deadreckon as dr
from deadreckon.envs.experts import record


class Lock(gym.Env):
    """Only the right one of four keys, ten times in a row, earns 1. A wrong one ends it."""

    observation_space, action_space = spaces.Discrete(11), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return 0, {}

    def step(self, action):
        if action != self.expert_action():
            return self.place, 0.0, True, False, {}
        self.place += 1
        return self.place, float(self.place == 10), self.place == 10, False, {}

    def expert_action(self):
        return 3 * self.place % 7 % 4


class Aim(gym.Env):
    """One step, which pays for an action near 3 times the observation."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-4, 4, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.seen, {}

    def step(self, action):
        return self.seen, -abs(action - 3 * self.seen).item(), True, False, {}


class Fork(gym.Env):
    """Walk to 1 and succeed, or to -1 and fail. Its expert picks a side at random.

    Every step pays, and the wrong side is further off, so the return is highest for a failure.
    """

    observation_space = action_space = spaces.Box(-2, 2, (1,))

    def __init__(self, says=True):
        self.says = says

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps, self.side = (
            np.zeros(1, np.float32),
            0,
            self.np_random.choice([-1, 1]),
        )
        return self.place, {}

    def step(self, action):
        self.place, self.steps = self.place + np.float32(0.2 * action), self.steps + 1
        success = bool(self.place >= 0.7)
        ended = success or bool(self.place < -1.5)
        info = {"success": success} if self.says else {}
        return self.place, 1.0, ended, self.steps == 12, info

    def expert_action(self):
        return np.float32([self.side + self.np_random.normal(0, 0.1)])


def recorded(path, env, count, act=None, change=lambda episode: episode):
    """Of random play, unless `act` takes the environment and gives an action."""
    env.action_space.seed(0)
    choose = act or (lambda env: env.action_space.sample())
    episodes = record(env, lambda _: choose(env), count, seed=0, failures=True)
    dr.demos.write(path, map(change, episodes))
    return [path]


def without(*keys):
    return lambda episode: {key: value for key, value in episode.items() if key not in keys}
