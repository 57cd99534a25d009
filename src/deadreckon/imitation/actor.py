"""A saved imitation policy, which takes images in any usual form and checks its inputs' range."""

from collections.abc import Mapping

import gymnasium as gym
import numpy as np

from deadreckon.arrays import host
from deadreckon.data.demos.cameras import height_axis, picture_shape
from deadreckon.envs import spaces
from deadreckon.envs.step import TimeStep
from deadreckon.imitation import live
from deadreckon.imitation.datasets import matched
from deadreckon.imitation.policy import ImitationPolicy
from deadreckon.policy.loaded import LoadedPolicy
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested


class ImitationActor(LoadedPolicy):
    def __init__(self, saved: SavedPolicy, seed: int = 0) -> None:
        self._policy: ImitationPolicy = saved.module
        super().__init__(saved, seed)

    def _inputs(self, observation: Nested) -> tuple[Nested, int, bool]:
        given = _with_bytes(self.observation_space, observation, "observation")
        inputs, count, is_batch = super()._inputs(given)
        for row in range(count):
            self._check_range(nested.to_numpy(nested.take(inputs, row)))
        return inputs, count, is_batch

    def _act(self, timestep: TimeStep) -> tuple[Nested, Nested]:
        for text in timestep.instruction or ():
            self._policy.instructions.check(text)
        return super()._act(timestep)

    def _arrays(self, observation: Nested) -> Nested:
        """One observation, checked as `act` checks it."""
        given = _with_bytes(self.observation_space, observation, "observation")
        arrays = spaces.as_arrays(self.observation_space, given)
        self._check_range(arrays)
        return arrays

    def _check_range(self, observation: Nested) -> None:
        self._policy.ranges.check(matched(observation, self._policy.inputs))


def _with_bytes(space: gym.Space, value: Nested, name: str) -> Nested:
    """`value` with its images in the space's form. A plain cast would make 0 to 1 all black."""
    if isinstance(space, gym.spaces.Dict) and isinstance(value, Mapping):
        known = space.spaces
        return {k: _with_bytes(known[k], v, k) if k in known else v for k, v in value.items()}
    if isinstance(space, gym.spaces.Tuple) and isinstance(value, tuple | list):
        inner = (_with_bytes(item, part, name) for item, part in zip(space, value, strict=False))
        return tuple(inner) if len(value) == len(space) else value
    if not (isinstance(space, gym.spaces.Box) and space.dtype == np.uint8):
        return value
    shape = picture_shape(space.shape)
    if shape is None or space.high.flat[0] != 255:
        return value
    try:
        if spaces.batch_size(space, value) not in (None, 1):
            return np.stack([_with_bytes(space, each, name) for each in value])
        array = host(value).squeeze()
    except (TypeError, ValueError):
        return value  # The check against the space says what is wrong with it.
    if array.dtype.kind not in "fiu" or picture_shape(array.shape) != shape:
        return value
    picture = live.pictures(array[None], name)[0]
    return np.moveaxis(picture, -1, 0) if height_axis(space.shape) else picture
