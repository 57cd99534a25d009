"""LIBERO's tasks under its own protocol, observed as the reader gives its demonstrations.

Importing this module registers `LIBERO/SUITE_NUMBER`.
"""

import contextlib
import importlib
import importlib.util
import io
import os
import sys
import weakref
import zipfile
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from deadreckon import pickles
from deadreckon.envs import osmesa
from deadreckon.envs.libero_observations import CAMERAS, as_recorded
from deadreckon.envs.libero_suites import SUITES, tasks
from deadreckon.errors import InputError
from deadreckon.runtime.seeds import preserve_rng
from deadreckon.types import Record

Observation = dict[str, np.ndarray]

_WIDTHS = {"joint_states": 7, "gripper_states": 2, "ee_pos": 3, "ee_ori": 3, "ee_states": 6}
_SETTLING_STEPS = 5  # The objects start a little above where they rest.
_INSTALLING = "The section on LIBERO in docs/suites.md says how to install it."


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
        if not isinstance(pixels, int) or pixels < 1:
            raise InputError(f"pixels must be a whole number above 0, and is {pixels!r}.")
        self.render_mode, self.initial_state = render_mode, initial_state
        self._task = task = tasks(suite)[number]
        libero, envs = _load_libero()
        scene = Path(libero.get_libero_path("bddl_files"), SUITES[suite], f"{task.name}.bddl")
        states = Path(libero.get_libero_path("init_states"), SUITES[suite])
        states /= f"{task.name}.pruned_init"
        if absent := [path for path in (scene, states) if not path.is_file()]:
            config = libero.config_file
            raise InputError(f"{absent[0]} does not exist. Check the folders in {config}.")
        self._states = _read_states(states)
        self._simulator = _Simulator(envs, scene, pixels)
        self._close = weakref.finalize(self, self._simulator.close)
        self._close.atexit = False  # robosuite may have shut EGL down by then.
        self.action_space = spaces.Box(-1, 1, (7,))
        self.observation_space = spaces.Dict(
            {name: spaces.Box(0, 255, (pixels, pixels, 3), np.uint8) for name in CAMERAS}
            | {name: spaces.Box(-np.inf, np.inf, (width,)) for name, width in _WIDTHS.items()}
        )

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[Observation, Record]:
        super().reset(seed=seed)
        count = len(self._states)
        drawn = int(self.np_random.integers(count))
        chosen = drawn if self.initial_state is None else self.initial_state
        if not isinstance(chosen, int | np.integer) or not 0 <= chosen < count:
            raise InputError(f"initial_state must be from 0 to {count - 1}, and is {chosen!r}.")
        self._raw = self._simulator.start(self._states[chosen], seed=chosen)
        info = {"instruction": self._task.instruction, "initial_state": chosen}
        return as_recorded(self._raw), info

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, Record]:
        self._raw, _, done, _ = self._simulator.world.step(np.array(action, float))
        success = bool(done)  # LIBERO's `done` means nothing else.
        info = {"instruction": self._task.instruction, "success": success}
        return as_recorded(self._raw), float(success), success, False, info

    def render(self) -> np.ndarray:
        return as_recorded(self._raw)["agentview_rgb"]

    def close(self) -> None:
        self._close()


class _Simulator:
    """LIBERO's, with the starts of its evaluation, but without compiling the scene for each."""

    _first_process: ClassVar[int | None] = None  # To have drawn. One that is forked inherits it.

    def __init__(self, envs: ModuleType, scene: Path, pixels: int) -> None:
        _Simulator._first_process = self._first_process or os.getpid()
        if self._first_process != os.getpid() and os.environ.get("LP_NUM_THREADS") != "0":
            raise InputError(
                "LIBERO would hang in a worker that was forked after OpenGL had started. Use no "
                "workers, or call multiprocessing.set_start_method('spawn') first, or in software "
                "rendering set LP_NUM_THREADS=0."
            )
        try:
            with preserve_rng(accelerators=False):
                np.random.seed(0)
                self.world = envs.OffScreenRenderEnv(
                    bddl_file_name=str(scene),
                    camera_heights=pixels,
                    camera_widths=pixels,
                    hard_reset=False,
                    ignore_done=True,  # Or it refuses to go on after 1,000 steps.
                )
        except (ImportError, OSError, ValueError) as error:  # From EGL, or for a missing asset.
            raise InputError(f"LIBERO cannot build its scene ({error}). {_INSTALLING}") from error
        sim = self.world.sim
        self._furniture = sim.model.body_pos.copy(), sim.model.body_quat.copy()
        self._context, self._drawing = sim._render_context_offscreen, True
        self._render, sim.render = sim.render, self._draw

    def start(self, state: np.ndarray, seed: int) -> dict[str, np.ndarray]:
        """The observation once `state` has settled. `seed` places the furniture, which it lacks."""
        world, still = self.world, np.zeros(7)
        # A soft reset keeps the gripper's command, and places objects by where the furniture was.
        gripper = world.robots[0].gripper
        gripper.current_action = np.zeros(gripper.dof)
        world.sim.model.body_pos[:], world.sim.model.body_quat[:] = self._furniture
        # Turning the cameras off instead would shift the moment in each step at which they sample.
        self._drawing = False
        with preserve_rng(accelerators=False):
            np.random.seed(seed)
            world.reset()
        world.set_init_state(state)
        for _ in range(_SETTLING_STEPS - 1):
            world.step(still)
        self._drawing = True
        return world.step(still)[0]

    def close(self) -> None:
        """Left to the garbage collector, this would free the textures of another copy."""
        self._context.gl_ctx.make_current()
        self._context.con.free()
        self._context.gl_ctx.free()
        self.world.close()

    def _draw(self, width: int, height: int, **options: Any) -> np.ndarray:
        if not self._drawing:
            return np.zeros((height, width, 3), np.uint8)
        # robosuite draws with whichever OpenGL context is current, which may be another copy's.
        self._context.gl_ctx.make_current()
        return self._render(width=width, height=height, **options)


def _load_libero() -> tuple[ModuleType, ModuleType]:
    if importlib.util.find_spec("libero") is None:
        raise InputError(f"This needs the libero package. {_INSTALLING}")
    osmesa.import_triton_first()
    # Its first import asks whether to keep data sets in a folder of one's own.
    keyboard, sys.stdin = sys.stdin, io.StringIO("n\n")
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            libero = importlib.import_module("libero.libero")
        return libero, importlib.import_module("libero.libero.envs")
    except (ImportError, AttributeError) as error:  # PyOpenGL's, if a library is missing.
        raise InputError(
            f"LIBERO cannot be imported ({error}). It needs robosuite 1.4, and EGL or OSMesa. "
            f"{_INSTALLING}"
        ) from error
    finally:
        sys.stdin = keyboard


def _read_states(path: Path) -> np.ndarray:
    """torch.save wrote the file: a zip archive, in which data.pkl is one pickled array."""
    try:
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as file:
                return np.array(pickles.load(file), float)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{path} is not an array of LIBERO's initial states.") from error


for _task in (task for suite in SUITES for task in tasks(suite)):
    _arguments = {"suite": _task.suite, "number": _task.number}
    gym.register(_task.env, f"{__name__}:Libero", max_episode_steps=600, kwargs=_arguments)
