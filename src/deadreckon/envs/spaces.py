"""The Gymnasium spaces that are made of arrays: their JSON form, and their values as arrays."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from deadreckon.errors import InputError
from deadreckon.run.config import plain_value

_ARRAYS = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
_LARGEST = 100_000_000


def describe(space: spaces.Space) -> dict[str, Any]:
    """A space as JSON, or an error if its values are not arrays."""
    match space:
        case spaces.Box():
            low, high = (
                b.flat[0] if (b == b.flat[0]).all() else b for b in (space.low, space.high)
            )
            fields = {"low": low, "high": high, "shape": space.shape, "dtype": space.dtype.name}
        case spaces.Discrete():
            fields = {"n": space.n, "start": space.start}
        case spaces.MultiDiscrete():
            fields = {"nvec": space.nvec, "start": space.start}
        case spaces.MultiBinary():
            fields = {"n": space.n}
        case spaces.Dict():
            return {"kind": "Dict", "spaces": {key: describe(item) for key, item in space.items()}}
        case spaces.Tuple():
            return {"kind": "Tuple", "spaces": [describe(item) for item in space]}
        case _:
            raise InputError(
                f"The space {space} is not supported. Wrap the environment so that it uses Box, "
                "Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
            )
    kind = next(kind.__name__ for kind in _ARRAYS.__args__ if isinstance(space, kind))
    return {"kind": kind, **plain_value(fields)}


def rebuild(description: Mapping[str, Any]) -> spaces.Space:
    """The inverse of `describe`."""
    match description:
        case {"kind": "Box", "low": low, "high": high, "shape": shape, "dtype": dtype}:
            _check_size(math.prod(map(int, shape)))
            low, high = (np.broadcast_to(np.array(b, dtype), shape).copy() for b in (low, high))
            return spaces.Box(low, high, dtype=dtype)
        case {"kind": "Discrete", "n": n, "start": start}:
            _check_size(n)
            return spaces.Discrete(n, start=start)
        case {"kind": "MultiDiscrete", "nvec": nvec, "start": start}:
            _check_size(np.sum(nvec, dtype=float))
            return spaces.MultiDiscrete(nvec, start=start)
        case {"kind": "MultiBinary", "n": n}:
            _check_size(np.prod(n, dtype=float))
            return spaces.MultiBinary(n)
        case {"kind": "Dict", "spaces": inner}:
            return spaces.Dict([(key, rebuild(item)) for key, item in inner.items()])
        case {"kind": "Tuple", "spaces": inner}:
            return spaces.Tuple([rebuild(item) for item in inner])
    raise InputError(f"This does not describe a space: {description}.")


def _check_size(numbers: float) -> None:
    if numbers > _LARGEST:
        raise InputError(f"A space may have {_LARGEST:,} numbers, and one has {numbers:,.0f}.")


def as_arrays(space: spaces.Space, value: Any, name: str = "observation") -> Any:
    """A copy of `value`, as finite arrays of the space's shapes and types."""
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or not space.keys() <= value.keys():
            raise InputError(f"The {name} must be a dict with the keys {list(space.keys())}.")
        return {key: as_arrays(item, value[key], f"{name} {key!r}") for key, item in space.items()}
    if isinstance(space, spaces.Tuple):
        if not hasattr(value, "__len__") or len(value) != len(space):
            raise InputError(f"The {name} must be a tuple of {len(space)} items.")
        return tuple(as_arrays(item, part, name) for item, part in zip(space, value, strict=True))
    try:
        array = np.asarray(value).astype(space.dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"The {name} is not an array of numbers: {error}.") from error
    if array.shape != space.shape:
        raise InputError(f"The {name} has shape {array.shape}, and its space says {space.shape}.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(f"The {name} is not finite.")
    if isinstance(space, spaces.Discrete) and not space.start <= array < space.start + space.n:
        raise InputError(f"The {name} is {array}, which is outside {space}.")
    return array
