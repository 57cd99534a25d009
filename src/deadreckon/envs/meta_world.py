"""Meta-World's fifty manipulation tasks, with seeded starts and their scripted experts.

Importing this module registers `MetaWorld/TASK` and `MetaWorld/TASK-pixels`.
"""

import warnings
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from deadreckon.envs.mujoco_camera import MujocoCamera
from deadreckon.errors import require
from deadreckon.runtime.nested import Nested
from deadreckon.types import Record

_TASKS = require("metaworld.env_dict", "robots").ALL_V3_ENVIRONMENTS
_EXPERTS = require("metaworld.policies", "robots").ENV_POLICY_MAP
_HAND = 4  # An observation begins with the hand's position and opening.
_VIDEO_SIDE = 160
_NEED_CONTACT = ("stick-push",)  # Their success requires the object to be in the gripper.


class MetaWorld(gym.Env):
    """One task, with a fresh start for every seed. Success pays 1 and ends the episode.

    An observation is Meta-World's 39 numbers, goal included. With `pixels` it is an "image" of
    that many pixels a side, and the "hand": objects and goal must then be seen.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 80}  # type: ignore[misc]

    def __init__(self, task: str, pixels: int = 0, render_mode: str | None = None) -> None:
        self.render_mode, self._pixels = render_mode, pixels
        self._instruction = task.replace("-", " ")
        self._expert = _EXPERTS[f"{task}-v3"]()
        self._world = world = _TASKS[f"{task}-v3"]()
        # Its public interface offers only 50 fixed starts, and ignores seeds.
        world._set_task_called = world.seeded_rand_vec = True
        world._freeze_rand_vec = world._partially_observable = False
        del world.sawyer_observation_space  # Cached with the goal clipped to zero.
        # These cost more than the physics, and serve only the shaped reward of most tasks.
        world._gripper_caging_reward = lambda *_, **__: 0.0
        if task not in _NEED_CONTACT:
            world.touching_object = lambda *_: False
        self._camera = MujocoCamera(world.model, world.data, "corner2", upside_down=True)
        self.action_space = spaces.Box(-1, 1, (4,))
        self.observation_space = spaces.Box(-np.inf, np.inf, (39,))
        if pixels:
            image = spaces.Box(0, 255, (pixels, pixels, 3), np.uint8)
            hand = spaces.Box(-np.inf, np.inf, (_HAND,))
            self.observation_space = spaces.Dict({"hand": hand, "image": image})

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Nested, Record]:
        super().reset(seed=seed)
        self._world.np_random = self.np_random
        self._state, _ = self._world.reset()
        return self._observation(), {"instruction": self._instruction}

    def step(self, action: np.ndarray) -> tuple[Nested, float, bool, bool, Record]:
        self._state, _, _, truncated, info = self._world.step(np.clip(action, -1, 1))
        success = bool(info["success"])
        return self._observation(), float(success), success, truncated, {"success": success}

    def expert_action(self) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # That it asks for more than the limits.
            action = self._expert.get_action(self._state.copy())
        return np.clip(action, -1, 1).astype(np.float32)

    def render(self) -> Any:
        return self._camera.picture(_VIDEO_SIDE)

    def close(self) -> None:
        self._camera.close()

    def _observation(self) -> Nested:
        state = self._state.astype(np.float32)
        if self._pixels:
            return {"hand": state[:_HAND], "image": self._camera.picture(self._pixels)}
        return state


for _task in (name.removesuffix("-v3") for name in _TASKS):
    for _id, _side in (f"MetaWorld/{_task}", 0), (f"MetaWorld/{_task}-pixels", 64):
        _arguments = {"task": _task, "pixels": _side}
        gym.register(_id, f"{__name__}:MetaWorld", max_episode_steps=200, kwargs=_arguments)
