"""Pictures of a robosuite scene that look like robomimic's.

robosuite's own renderer is not used: it does not fall back on OSMesa, and where a process has
several scenes it draws them all with the newest one's OpenGL context.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import PIL.Image

from deadreckon.envs.robosuite_world import World
from deadreckon.errors import InputError, unknown

_LARGEST = 2048
_SAMPLES = 2  # For each pixel, along each side. robomimic's frames are antialiased.
_COLLISION_GROUP, _HIDDEN_GROUP = 0, 3


class RobosuiteCameras:
    """Each of `uses` maps cameras' names to the [height, width] that will be asked of them."""

    def __init__(self, world: World, *uses: Mapping[str, Sequence[int]]) -> None:
        from deadreckon.envs.mujoco_camera import (
            MujocoCamera,
        )  # Here, since it imports MuJoCo.

        self._model = model = world.sim.model._model
        model.geom_group[model.geom_group == _COLLISION_GROUP] = _HIDDEN_GROUP
        self._cameras, longest = {}, 1
        for name, size in (item for use in uses for item in use.items()):
            if name not in world.sim.model.camera_names:
                raise unknown("camera", name, world.sim.model.camera_names)
            if np.shape(size) != (2,) or not all(n in range(1, _LARGEST + 1) for n in size):
                raise InputError(
                    f"The camera {name!r} needs a [height, width] of 1 to {_LARGEST}, not {size}."
                )
            self._cameras[name] = MujocoCamera(model, world.sim.data._data, name)
            longest = max(longest, *size)
        model.vis.global_.offwidth = model.vis.global_.offheight = _SAMPLES * longest

    def picture(self, name: str, size: Sequence[int]) -> np.ndarray:
        """Upright uint8 [height, width, 3]: the middle of a square with a wide enough view."""
        (height, width), side = size, max(size)
        lens = self._model.cam(name).fovy
        usual = lens.item()
        lens[0] = 2 * np.degrees(np.arctan(np.tan(np.radians(usual) / 2) * side / height))
        try:
            square = PIL.Image.fromarray(self._cameras[name].picture(_SAMPLES * side))
        finally:
            lens[0] = usual
        left, top = _SAMPLES * (side - width) // 2, _SAMPLES * (side - height) // 2
        middle = left, top, left + _SAMPLES * width, top + _SAMPLES * height
        return np.array(square.reduce(_SAMPLES, middle))

    def close(self) -> None:
        for camera in self._cameras.values():
            camera.close()
