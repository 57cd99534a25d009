"""A policy's inputs, found in a live observation under any of the names that its data had."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from deadreckon.arrays import host
from deadreckon.data.demos import Field
from deadreckon.data.demos.cameras import picture_shape, same_aspect
from deadreckon.data.demos.lerobot import short_name
from deadreckon.data.demos.renaming import parse_renames
from deadreckon.envs import libero_observations
from deadreckon.envs.experts import named_fields
from deadreckon.errors import InputError
from deadreckon.imitation import live
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested


class Keys:
    """An input may come under its own name, LeRobot's or LIBERO's, an older one, or by joint.

    Args:
        names: For some inputs, the name of each number.
        renames: Those that were applied to the data.
        as_live: Turns a camera's upright frames the way up that the policy expects.
        any_aspect: Whether a camera may have another aspect ratio than in the data.
    """

    def __init__(
        self,
        inputs: Mapping[str, Field],
        names: Mapping[str, Sequence[str]],
        renames: Sequence[str],
        as_live: Callable[[str, np.ndarray], np.ndarray] = lambda camera, frames: frames,
        any_aspect: bool = False,
    ) -> None:
        self._inputs, self._names, self._renames = inputs, names, parse_renames(renames)
        self._as_live, self._any_aspect = as_live, any_aspect

    def batch_of(self, observation: Nested) -> tuple[dict[str, np.ndarray], bool]:
        """Checked copies [B, ...] of the inputs, and whether `observation` was a batch."""
        if isinstance(observation, list) and any(isinstance(o, Mapping) for o in observation):
            each = [self.batch_of(one)[0] for one in observation]
            for name in self._inputs:
                check_one_size(name, *(one[name].shape[1:] for one in each))
            return nested.concatenate(each), True
        given: dict[str, Nested] = named_fields(observation)
        if len(self._inputs) == 1 and not isinstance(observation, Mapping):
            given = dict.fromkeys(self._inputs, observation)
        given = {short_name(key): value for key, value in given.items()} | given
        has_all = given.keys() >= self._inputs.keys()
        upright = {} if has_all else libero_observations.as_recorded(given)
        found, counts = {}, {}  # A count is None for a field that is no batch.
        for name, field in self._inputs.items():
            values = self._find(name, upright | given)
            values, is_batch = _batch(name, values, field, self._any_aspect)
            sources = {name, *(parts[0].field for new, parts in self._renames if new == name)}
            is_upright = field.is_image and sources & upright.keys() and not sources & given.keys()
            found[name] = self._as_live(name, values) if is_upright else values
            counts[name] = len(values) if is_batch else None
        if len({*counts.values()}) > 1:
            raise InputError(f"The observation's fields differ in their batch sizes: {counts}.")
        return found, None not in counts.values()

    def _find(self, name: str, given: Mapping[str, Nested]) -> np.ndarray:
        joints = self._names.get(name, [])
        try:
            if name in given:
                return host(given[name])
            for new, parts in self._renames:
                if new == name and all(part.field in given for part in parts):
                    pieces = [part.of(host(given[part.field])) for part in parts]
                    return pieces[0] if len(pieces) == 1 else _joined(pieces, self._inputs[name])
            if joints and all(joint in given for joint in joints):
                return np.stack([host(given[joint]) for joint in joints], axis=-1)
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(f"The observation's {name!r} is not an array: {error}.") from error
        absent = [joint for joint in joints if joint not in given]
        hint = f", or its joint {absent[0]!r}" if 0 < len(absent) < len(joints) else ""
        raise InputError(f"The observation lacks {name!r}{hint}. It has {list(given)}.")


def matched(observation: Nested, inputs: Mapping[str, Field]) -> dict[str, np.ndarray]:
    """An environment's observation under the data's names. A lone array fits a lone input."""
    offered = named_fields(observation)
    if len(inputs) == 1 and list(offered) == ["state"]:
        return dict.fromkeys(inputs, offered["state"])
    if lacking := [name for name in inputs if name not in offered]:
        raise InputError(
            f"The demonstrations have {lacking}, and the environment's observations have only "
            f"{list(offered)}. Choose fields that both have, with --inputs, or see --rename."
        )
    return {name: offered[name] for name in inputs}


def check_one_size(camera: str, *shapes: tuple[int, ...]) -> None:
    if len(sizes := sorted({*shapes})) > 1:
        raise InputError(
            f"The pictures of {camera!r} have the shapes {sizes}. Keep to one in a batch, and "
            "call reset before you change it."
        )


def _joined(pieces: Sequence[np.ndarray], field: Field) -> np.ndarray:
    """Flat and end to end, as in the data. A piece may be a lone number, or a matrix."""
    count = sum(piece.size for piece in pieces) / field.shape[0]
    has_axis = all(piece.shape[:1] == (count,) for piece in pieces)
    is_batch = has_axis and (count > 1 or any(piece.ndim > 1 for piece in pieces))
    rows = [piece.reshape(len(piece), -1) if is_batch else piece.ravel() for piece in pieces]
    return np.concatenate(rows, axis=-1)


def _batch(
    name: str, values: np.ndarray, field: Field, any_aspect: bool
) -> tuple[np.ndarray, bool]:
    if values.dtype.kind not in "biuf":
        raise InputError(f"The observation's {name!r} is not an array of numbers.")
    if field.is_image:
        return _pictures(name, values, field, any_aspect)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise InputError(f"The observation's {name!r} is not finite.")
    is_batch = values.ndim > 0 and values.shape[1:] == field.shape
    if not (is_batch or values.squeeze().shape == np.empty(field.shape, bool).squeeze().shape):
        raise InputError(f"The observation's {name!r} has shape {values.shape}, not {field.shape}.")
    dtype = np.float64 if field.dtype == "float64" else np.float32
    return values.astype(dtype).reshape(-1, *field.shape), is_batch


def _pictures(
    name: str, values: np.ndarray, field: Field, any_aspect: bool
) -> tuple[np.ndarray, bool]:
    """A camera may have another resolution than in the data, but not another shape."""
    is_batch = picture_shape(values.shape) is None
    frames = values if is_batch else values[None]
    shape, (height, width, _) = picture_shape(frames.shape[1:]), field.shape
    if shape is None or not (any_aspect or same_aspect(shape, field.shape)):
        raise InputError(
            f"The observation's {name!r} has shape {values.shape}, and the demonstrations' "
            f"pictures are {height} high and {width} wide."
        )
    return live.pictures(frames, name).copy(), is_batch
