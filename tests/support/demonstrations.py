"""Small data sets, and tasks whose experts are a line long.

Use the tasks as "support.demonstrations:NAME-v0".
"""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
from gymnasium import spaces

from deadreckon.data import demos
from deadreckon.envs.experts import expert_of, record

SAMPLES = Path(__file__).parents[1] / "data" / "demos" / "samples"


def sample(name):
    """A copy, to damage, of a data set that its format's own library wrote."""
    return Path(shutil.copytree(SAMPLES / name, name))


def robomimic(path, lengths=(4, 6, 5), first=0, **attributes):
    """At step t of demo e the state is (e, t), the action (t, -e), and the top row of pixels t."""
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs.update(total=sum(lengths), **attributes)
        for number, length in enumerate(lengths, first):
            steps, demo = np.arange(length), data.create_group(f"demo_{number}")
            frames = np.zeros((length, 16, 20, 3), np.uint8)
            frames[:, 0] = steps[:, None, None]
            demo["obs/state"] = np.stack([steps * 0.0 + number, steps], axis=1)
            demo["obs/front"], demo["next_obs/front"] = frames, frames
            demo["actions"] = np.stack([steps, steps * 0.0 - number], axis=1)
            demo["states"], demo["rewards"] = np.zeros((length, 9)), np.zeros(length)
    return Path(path)


def libero(path, instruction):
    problem = json.dumps({"language_instruction": instruction})
    return robomimic(path, problem_info=problem, macros_image_convention="opengl")


def shown(name, episodes=20):
    """Record a task's expert, and return the file and the task's id."""
    path, env_id = Path(f"{name}.hdf5"), f"{__name__}:{name}-v0"
    with gym.make(env_id) as env:
        demos.write(path, record(env, expert_of(env, name), episodes, seed=0))
    return path, env_id


class Reach(gym.Env):
    """Move a point to a corner that only the instruction names."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    observation_space = spaces.Box(-9, 9, (2,))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, goal, instruction, render_mode=None):
        self.goal, self.instruction, self.render_mode = np.float32(goal), instruction, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.point, {"instruction": self.instruction}

    def step(self, action):
        self.point = self.point + np.float32(action) / 2
        success = bool(np.abs(self.point - self.goal).max() < 0.6)
        return self.point, 0.0, success, False, {"success": success}

    def expert_action(self):
        return np.clip(self.goal - self.point, -1, 1)

    def render(self):
        return np.full((20, 20, 3), 100 + 10 * self.point[0], np.uint8)


class Recall(gym.Env):
    """Name, at the third step, which of four corners was lit at the first. Chance is 1 in 4."""

    action_space = spaces.Discrete(4, start=1)

    def __init__(self, pixels=False):
        self.pixels = pixels
        picture = spaces.Box(0, 255, (24, 24, 3), np.uint8)
        self.observation_space = spaces.Dict(seen=picture if pixels else spaces.Box(0, 1, (4,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.corner, self.wait = int(self.np_random.integers(4)), 0 if self.pixels else 2
        lit = np.eye(4, dtype=np.float32)[self.corner]
        if self.pixels:
            noise = self.np_random.integers(100, size=(24, 24, 3))
            lit = (np.kron(lit.reshape(2, 2), np.full((12, 12), 150))[..., None] + noise).astype(
                "u1"
            )
        return {"seen": lit}, {}

    def step(self, action):
        ended, self.wait = self.wait == 0, self.wait - 1
        dark = np.zeros_like(self.observation_space["seen"].low)
        return {"seen": dark}, 0.0, ended, False, {"success": ended and action == self.corner + 1}

    def expert_action(self):
        return self.corner + 1


for _name, _goal in {"Left": (-2, 1), "Right": (2, 1), "Down": (0, -2)}.items():
    _options = {"goal": _goal, "instruction": f"go {_name.lower()}"}
    gym.register(f"{_name}-v0", Reach, max_episode_steps=12, kwargs=_options)
gym.register("Recall-v0", Recall)
gym.register("Look-v0", Recall, kwargs={"pixels": True})
