"""The environments of the runs in tests/formats. A resume replays them, so they must not change.

They are learned in a few hundred updates, and compute nothing that a processor rounds its own way.
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

_LAMPS, _EPISODE = 4, 7


class Lamps(gym.Env):
    """Four lamps take a new brightness at each step. Picking the one bright lamp earns 1.

    A continuous action earns more the nearer it is to the brightness of the first two.
    """

    def __init__(self, view="vector", continuous=False, masked=False, side=6, shift=0):
        self.view, self.continuous, self.masked = view, continuous, masked
        self.side, self.shift = side, shift
        vector, image = spaces.Box(0, 1, (_LAMPS,)), spaces.Box(0, 255, (side, side, 3), np.uint8)
        both = spaces.Dict(image=image, rest=spaces.Box(0, 1, (_LAMPS - 1,)))
        self.observation_space = {"vector": vector, "image": image, "dict": both}[view]
        self.action_space = spaces.Box(0, 1, (2,)) if continuous else spaces.Discrete(_LAMPS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        observation, info = self._relight()
        return observation, {**info, "instruction": ("look here", "look further")[self.shift]}

    def step(self, action):
        if self.continuous:
            reward = 1 - np.abs(action - self.expert_action()).sum()
        else:
            assert self.legal[action], "illegal action"
            reward = action == self.expert_action()
        self.steps += 1
        observation, info = self._relight()
        ended = self.steps == _EPISODE
        return observation, float(reward), ended, False, {**info, "success": ended}

    def expert_action(self):
        if self.continuous:
            return np.roll(self.lamps, self.shift)[:2]
        return (int(self.lamps.argmax()) + self.shift) % _LAMPS

    def _relight(self):
        levels = self.np_random.integers(8, size=_LAMPS)
        levels[self.np_random.integers(_LAMPS)] += 8
        self.lamps, self.legal = (levels / 16).astype(np.float32), np.ones(_LAMPS, np.int8)
        if self.masked:
            self.legal[self.np_random.integers(_LAMPS)] = 0
        # Each lamp fills a quarter of the image, in a colour that tells the channels apart.
        quarters = levels.reshape(2, 2).repeat(self.side // 2, 0).repeat(self.side // 2, 1)
        image = (quarters[..., None] * [16, 8, 4]).astype(np.uint8)
        both = {"image": image, "rest": self.lamps[1:]}
        observation = {"vector": self.lamps, "image": image, "dict": both}[self.view]
        return observation, {"action_mask": self.legal} if self.masked else {}


for _name, _options in {
    "Lamps": {},
    "MaskedLamps": {"masked": True},
    "ImageLamps": {"view": "image", "masked": True},
    "ContinuousLamps": {"continuous": True},
    "DictLamps": {"view": "dict", "continuous": True},
    "CameraLamps": {"view": "dict", "continuous": True, "side": 16},
    "ShiftedCameraLamps": {"view": "dict", "continuous": True, "side": 16, "shift": 1},
    "ShiftedLamps": {"shift": 1},
}.items():
    gym.register(f"{_name}-v0", Lamps, kwargs=_options)


def lamps_in_a_row():
    return gym.vector.SyncVectorEnv([Lamps] * 4)
