"""Plain, quick pictures of a MuJoCo scene, on machines with no screen or GPU too."""

import ctypes.util
import importlib
import os
import sys
from types import ModuleType
from typing import Any

import numpy as np

from deadreckon.envs import osmesa
from deadreckon.errors import InputError, require

mujoco = require("mujoco", "robots")


class MujocoCamera:
    """Draws without shadows, reflections or antialiasing, which are slow in software.

    Nothing is set up before the first picture, so a scene that nobody looks at needs no OpenGL.
    """

    def __init__(self, model: Any, data: Any, name: str, *, upside_down: bool = False) -> None:
        self._model, self._data, self._upside_down = model, data, upside_down
        self._view = mujoco.MjvCamera()
        self._view.type, self._view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.cam(name).id
        self._open_gl: Any = None

    def picture(self, side: int) -> np.ndarray:
        """The scene now, as uint8 [side, side, 3]."""
        if self._open_gl is None:
            self._start()
        self._open_gl.make_current()
        everything, area = mujoco.mjtCatBit.mjCAT_ALL, mujoco.MjrRect(0, 0, side, side)
        mujoco.mjv_updateScene(
            self._model, self._data, mujoco.MjvOption(), None, self._view, everything, self._scene
        )
        mujoco.mjr_render(area, self._scene, self._context)
        pixels = np.empty((side, side, 3), np.uint8)
        mujoco.mjr_readPixels(pixels, None, area, self._context)
        # OpenGL's rows run from the bottom up, so half a turn leaves only a mirroring to do.
        return (pixels[:, ::-1] if self._upside_down else pixels[::-1]).copy()

    def close(self) -> None:
        if self._open_gl is not None:
            self._open_gl.make_current()
            self._context.free()
            self._open_gl.free()
            self._open_gl = None

    def _start(self) -> None:
        looks = self._model.vis
        looks.quality.offsamples = looks.quality.shadowsize = 0
        try:
            self._open_gl = _backend().GLContext(looks.global_.offwidth, looks.global_.offheight)
            self._open_gl.make_current()
            self._context = mujoco.MjrContext(self._model, mujoco.mjtFontScale.mjFONTSCALE_50)
        except Exception as error:
            self._open_gl = None
            raise InputError(
                f"MuJoCo cannot draw here ({error}). Install OSMesa (Debian's libosmesa6), or on "
                "a GPU set MUJOCO_GL=egl."
            ) from error
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._scene = mujoco.MjvScene(self._model, maxgeom=1000)
        for effect in mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION:
            self._scene.flags[effect] = False


def _backend() -> ModuleType:
    """MuJoCo's own choice, except where that would be a window on a machine with no screen."""
    if sys.platform != "linux" or os.environ.keys() & {"MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"}:
        return mujoco
    if not ctypes.util.find_library("OSMesa"):
        raise ImportError("there is no screen and no OSMesa")
    osmesa.import_triton_first()
    return importlib.import_module("mujoco.osmesa")
