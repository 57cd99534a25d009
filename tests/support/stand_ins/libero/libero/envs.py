"""A hand that actions move, with the habits of LIBERO's simulator that an adapter must handle."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np


class OffScreenRenderEnv:
    """Its state is the hand's place, then an object's height, which falls by 0.01 in each step.

    It succeeds once the hand's x is past 1. The sky is white, and the ground has a random shade.
    """

    drawing = None  # Whose OpenGL context is current. Any other copy's frames are black.

    def __init__(self, bddl_file_name, camera_heights=128, camera_widths=128, ignore_done=False):
        assert Path(bddl_file_name).exists()
        self._size = camera_heights, camera_widths
        self._horizon = np.inf if ignore_done else 1000
        context = SimpleNamespace(gl_ctx=SimpleNamespace(make_current=self._make_current))
        self.sim = SimpleNamespace(_render_context_offscreen=context)
        self.reset()

    def reset(self):
        self._make_current()
        self._ground, self._state, self._steps = np.random.randint(1, 200), np.zeros(4), 0
        return self._observation()

    def set_init_state(self, state):
        self._state = np.array(state)
        return self._observation()

    def step(self, action):
        self._steps += 1
        assert self._steps <= self._horizon
        self._state += [*0.1 * action[:3], -0.01]
        return self._observation(), float(self.check_success()), self.check_success(), {}

    def check_success(self):
        return self._state[0] > 1

    def close(self):
        del self.sim

    def _make_current(self):
        OffScreenRenderEnv.drawing = self

    def _observation(self):
        frame = np.full((*self._size, 3), self._ground, np.uint8)
        frame[len(frame) // 2 :] = 255  # OpenGL's rows run from the bottom up.
        frame *= OffScreenRenderEnv.drawing is self
        angle = np.pi + self._state[1]
        return {
            "agentview_image": frame,
            "robot0_eye_in_hand_image": frame // 2,
            "robot0_joint_pos": np.resize(self._state, 7),
            "robot0_gripper_qpos": np.array([0.04, -0.04]),
            "robot0_eef_pos": self._state[:3].copy(),
            "robot0_eef_quat": np.array([np.sin(angle / 2), 0, 0, np.cos(angle / 2)]),
        }
