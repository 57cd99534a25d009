"""LIBERO's tasks under its own protocol, observed as the reader gives its demonstrations.

Importing this module registers `LIBERO/SUITE_NUMBER`.
"""

import contextlib
import importlib
import importlib.util
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy.spatial.transform import Rotation

from deadreckon.envs.libero_suites import SUITES, tasks
from deadreckon.errors import InputError
from deadreckon.types import Record

Observation = dict[str, np.ndarray]

_CAMERAS = {"agentview_rgb": "agentview_image", "eye_in_hand_rgb": "robot0_eye_in_hand_image"}
_WIDTHS = {"joint_states": 7, "gripper_states": 2, "ee_pos": 3, "ee_ori": 3, "ee_states": 6}
_SETTLING_STEPS = 5  # The objects start a little above where they rest.


class Libero(gym.Env):
    """One task. Success pays 1 and ends the episode.

    An episode starts from one of the benchmark's fixed states: number `initial_state`, which may
    be set before any reset, or else one that the seed picks.
    """

    metadata: ClassVar = {  # type: ignore[misc]
        "render_modes": ["rgb_array"],
        "render_fps": 20,
        "upright": True,
    }

    def __init__(
        self,
        suite: str,
        number: int,
        pixels: int = 128,
        initial_state: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        self.render_mode, self.initial_state = render_mode, initial_state
        self._task = task = tasks(suite)[number]
        libero, envs = _load_libero()
        scene = Path(libero.get_libero_path("bddl_files"), SUITES[suite], f"{task.name}.bddl")
        states = Path(libero.get_libero_path("init_states"), SUITES[suite])
        states /= f"{task.name}.pruned_init"
        if absent := [path for path in (scene, states) if not path.is_file()]:
            raise InputError(f"{absent[0]} does not exist. Check the folders in {_config_file()}.")
        self._states = _read_states(states)
        with _numpy_seeded(0):
            self._world = envs.OffScreenRenderEnv(
                bddl_file_name=str(scene),
                camera_heights=pixels,
                camera_widths=pixels,
                ignore_done=True,  # Or it refuses to go on after 1,000 steps.
            )
        self.action_space = spaces.Box(-1, 1, (7,))
        self.observation_space = spaces.Dict(
            {name: spaces.Box(0, 255, (pixels, pixels, 3), np.uint8) for name in _CAMERAS}
            | {name: spaces.Box(-np.inf, np.inf, (width,)) for name, width in _WIDTHS.items()}
        )

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[Observation, Record]:
        super().reset(seed=seed)
        count = len(self._states)
        drawn = int(self.np_random.integers(count))
        chosen = drawn if self.initial_state is None else self.initial_state
        if chosen not in range(count):
            raise InputError(f"initial_state must be from 0 to {count - 1}, and is {chosen!r}.")
        self._own_open_gl()
        # A state lacks the furniture's places, which a reset draws from NumPy's global generator.
        with _numpy_seeded(chosen):
            self._world.reset()
        self._world.set_init_state(self._states[chosen])
        for _ in range(_SETTLING_STEPS):
            self._state, *_ = self._world.step(np.zeros(7))
        return self._observation(), {"instruction": self._task.instruction, "initial_state": chosen}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, Record]:
        self._own_open_gl()
        self._state, *_ = self._world.step(np.array(action, float))
        success = bool(self._world.check_success())
        info = {"instruction": self._task.instruction, "success": success}
        return self._observation(), float(success), success, False, info

    def render(self) -> np.ndarray:
        return self._observation()["agentview_rgb"]

    def close(self) -> None:
        if self._world is not None:  # LIBERO's cannot be closed twice.
            self._own_open_gl()
            self._world.close()
            self._world = None

    def _own_open_gl(self) -> None:
        """robosuite draws with whichever OpenGL context is current, which may be another copy's."""
        self._world.sim._render_context_offscreen.gl_ctx.make_current()

    def _observation(self) -> Observation:
        state = self._state
        position = state["robot0_eef_pos"]
        turn = Rotation.from_quat(state["robot0_eef_quat"]).as_rotvec()
        # LIBERO's angles run to a whole turn, and SciPy's to half. The hand is mostly near half.
        if state["robot0_eef_quat"][3] < 0 and (angle := np.linalg.norm(turn)):
            turn *= 1 - 2 * np.pi / angle
        numbers = {
            "joint_states": state["robot0_joint_pos"],
            "gripper_states": state["robot0_gripper_qpos"],
            "ee_pos": position,
            "ee_ori": turn,
            "ee_states": [*position, *turn],
        }
        frames = {name: state[camera][::-1].copy() for name, camera in _CAMERAS.items()}
        return frames | {name: np.array(value, np.float32) for name, value in numbers.items()}


def _config_file() -> Path:
    return Path(os.environ.get("LIBERO_CONFIG_PATH", Path.home() / ".libero"), "config.yaml")


def _load_libero() -> tuple[ModuleType, ModuleType]:
    advice = "Install it from https://github.com/Lifelong-Robot-Learning/LIBERO."
    if importlib.util.find_spec("libero") is None:
        raise InputError(f"This needs the libero package. {advice}")
    if not _config_file().exists():  # Its import would wait for an answer, also in a worker.
        raise InputError(
            f"LIBERO has no {_config_file()} yet. To make it, run this and answer its question: "
            "python -c 'import libero.libero'"
        )
    try:
        libero = importlib.import_module("libero.libero")
        return libero, importlib.import_module("libero.libero.envs")
    except ImportError as error:
        raise InputError(f"LIBERO cannot be imported ({error}). {advice}") from error


def _read_states(path: Path) -> np.ndarray:
    """The file is a pickle, of which only NumPy's arrays are allowed."""
    import torch

    rebuild = np.empty(0).__reduce__()[0]
    allowed = [np.ndarray, np.dtype, np.dtypes.Float64DType, np.dtypes.Float32DType, rebuild]
    under_numpy_1 = rebuild, "numpy.core.multiarray._reconstruct"
    try:
        with torch.serialization.safe_globals([*allowed, under_numpy_1]):  # type: ignore[list-item]
            return np.asarray(torch.load(path, weights_only=True), float)
    except (pickle.UnpicklingError, EOFError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not an array of LIBERO's initial states.") from error


@contextlib.contextmanager
def _numpy_seeded(seed: int) -> Iterator[None]:
    before = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(before)


for _task in (task for suite in SUITES for task in tasks(suite)):
    _arguments = {"suite": _task.suite, "number": _task.number}
    gym.register(_task.env, f"{__name__}:Libero", max_episode_steps=600, kwargs=_arguments)
