"""A hand that actions move, with the habits of LIBERO's simulator that an adapter must handle."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np


class _OpenGl:
    current = None
    has_textures = True

    def make_current(self):
        _OpenGl.current = self

    def free(self):
        if _OpenGl.current is self:
            _OpenGl.current = None


class _Textures:
    """Freeing them, as the garbage collector also does, acts on the current context."""

    freed = False

    def free(self):
        if _OpenGl.current and not self.freed:
            _OpenGl.current.has_textures = False
        self.freed = True

    __del__ = free


class _Sim:
    """The sky is white, and the ground's shade shows where the furniture is."""

    def __init__(self):
        self.model = SimpleNamespace(body_pos=np.zeros(1), body_quat=np.zeros(1))
        self._render_context_offscreen = SimpleNamespace(gl_ctx=_OpenGl(), con=_Textures())
        self._render_context_offscreen.gl_ctx.make_current()
        self.frames = 0

    def render(self, width, height, camera_name, depth):
        self.frames += 1
        frame = np.full((height, width, 3), self.model.body_pos[0], np.uint8)
        frame[height // 2 :] = 255  # OpenGL's rows run from the bottom up.
        own = self._render_context_offscreen.gl_ctx
        frame *= _OpenGl.current is own and own.has_textures
        return frame if camera_name == "agentview" else frame // 2


class OffScreenRenderEnv:
    """Its state is the hand's place, then an object's height, which falls by 0.01 in each step.

    It succeeds once the hand's x is past 1. A scene's file may name an asset that it needs.
    """

    def __init__(
        self, *, bddl_file_name, camera_heights, camera_widths, hard_reset=True, ignore_done=False
    ):
        if asset := Path(bddl_file_name).read_text():
            raise ValueError(f"Error opening file '{asset}'")
        self._size = {"height": camera_heights, "width": camera_widths}
        self._horizon = np.inf if ignore_done else 1000
        self._hard_reset, self.builds = hard_reset, 0
        self.reset()

    def reset(self):
        if self._hard_reset or not self.builds:
            self.sim, self.builds = _Sim(), self.builds + 1
            gripper = SimpleNamespace(dof=1, current_action=np.zeros(1))
            self.robots = [SimpleNamespace(gripper=gripper)]
        self.sim.model.body_pos[0] = np.random.randint(1, 200)
        self._state, self._steps = np.zeros(4), 0
        return self._observation()

    def set_init_state(self, state):
        self._state = np.array(state)
        return self._observation()

    def step(self, action):
        self._steps += 1
        assert self._steps <= self._horizon
        self._state += [*0.1 * action[:3], -0.01]
        gripper = self.robots[0].gripper
        gripper.current_action = np.clip(gripper.current_action + np.sign(action[6]) / 4, -1, 1)
        success = self._state[0] > 1
        return self._observation(), float(success), success, {}

    def close(self):
        del self.sim

    def _observation(self):
        angle = np.pi + self._state[1]
        opening = 0.02 * (1 - self.robots[0].gripper.current_action[0])
        return {
            f"{name}_image": self.sim.render(camera_name=name, depth=False, **self._size)
            for name in ("agentview", "robot0_eye_in_hand")
        } | {
            "robot0_joint_pos": np.resize(self._state, 7),
            "robot0_gripper_qpos": np.array([opening, -opening]),
            "robot0_eef_pos": self._state[:3].copy(),
            "robot0_eef_quat": np.array([np.sin(angle / 2), 0, 0, np.cos(angle / 2)]),
        }
