"""Pay a debt in the fewest coins of 1, 4, 9 and 16. Kill this at any moment, and run it again."""

import gymnasium as gym
from torch import nn

import deadreckon as dr


class Coins(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(21), gym.spaces.Discrete(4, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.debt = self.np_random.integers(1, 21)
        return self.debt, {"action_mask": [n**2 <= self.debt for n in (1, 2, 3, 4)]}

    def step(self, action):
        self.debt = debt = self.debt - action**2
        return debt, -1.0, debt == 0, False, {"action_mask": [n**2 <= debt for n in (1, 2, 3, 4)]}


own = {"encoder": lambda space: nn.Embedding(space.n, 32)}
result = dr.train_agent("muzero", env=Coins, **own, steps=5_000, return_steps=1, save_every=500)
print(result.score, dr.load_policy(result.folder, step="best", **own).analyse(18))
