"""The Gymnasium spaces that are made of arrays: their JSON form, and their values as arrays."""

import itertools
import math
import re
import warnings
import zlib
from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

from deadreckon.arrays import host
from deadreckon.errors import InputError
from deadreckon.run.config import plain_value
from deadreckon.runtime.nested import Nested
from deadreckon.types import Record, Spec

_ARRAYS = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
_LARGEST = 100_000_000


class Words(spaces.Box):
    """Text as a hashed bag of words: a flag for each word, and for each pair of neighbours."""

    def __init__(self) -> None:
        super().__init__(-1, 1, (256,), np.int8)  # With these bounds, absent words stay 0.

    def encode(self, text: str) -> np.ndarray:
        words, flags = re.findall(r"\w+", text.lower()), np.zeros(self.shape, np.int8)
        for term in [*words, *map(" ".join, itertools.pairwise(words))]:
            flags[zlib.crc32(term.encode()) % len(flags)] = 1
        return flags


def as_array_space(space: spaces.Space, inside: bool = False) -> spaces.Space:
    """`space` with `Words` for each text in a Dict or Tuple, and keys that JSON can hold."""
    if isinstance(space, spaces.Dict):
        keys = (key if isinstance(key, str | int | np.integer) else _text(key) for key in space)
        return spaces.Dict(
            [
                (key, as_array_space(item, True))
                for key, item in zip(keys, space.values(), strict=True)
            ]
        )
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([as_array_space(item, True) for item in space])
    return Words() if inside and np.dtype(space.dtype).kind == "U" else space


def describe(space: spaces.Space) -> Record:
    """A space as JSON, or an error if its values are not arrays."""
    match space:
        case Words():
            return {"kind": "Words"}
        case spaces.Box():
            low, high = (
                b.flat[0] if len(np.unique(b)) == 1 else b for b in (space.low, space.high)
            )
            fields = {"low": low, "high": high, "shape": space.shape, "dtype": space.dtype.name}
        case spaces.Discrete():
            fields = {"n": space.n, "start": space.start}
        case spaces.MultiDiscrete():
            fields = {"nvec": space.nvec, "start": space.start}
        case spaces.MultiBinary():
            fields = {"n": space.n}
        case spaces.Dict():
            inner = {_text(key): describe(item) for key, item in space.items()}
            numbers = [_text(key) for key in space if isinstance(key, int | np.integer)]
            return {"kind": "Dict", "spaces": inner} | ({"numbers": numbers} if numbers else {})
        case spaces.Tuple():
            return {"kind": "Tuple", "spaces": [describe(item) for item in space]}
        case _:
            raise InputError(
                f"The space {space} is not supported. Wrap the environment so that it uses Box, "
                "Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
            )
    kind = next(kind.__name__ for kind in _ARRAYS.__args__ if isinstance(space, kind))
    return {"kind": kind, **plain_value(fields)}


def rebuild(description: Spec) -> spaces.Space:
    """The inverse of `describe`."""
    match description:
        case {"kind": "Words"}:
            return Words()
        case {"kind": "Box", "low": low, "high": high, "shape": shape, "dtype": dtype}:
            _check_size(math.prod(map(int, shape)))
            bounds = (np.array(bound if math.prod(shape) else 0, dtype) for bound in (low, high))
            low, high = (np.broadcast_to(bound, shape).copy() for bound in bounds)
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
            keys = (int(key) if key in description.get("numbers", ()) else key for key in inner)
            return spaces.Dict([*zip(keys, map(rebuild, inner.values()), strict=True)])  # type: ignore[list-item]
        case {"kind": "Tuple", "spaces": inner}:
            return spaces.Tuple([rebuild(item) for item in inner])
    raise InputError(f"This does not describe a space: {description}.")


def _check_size(numbers: float) -> None:
    if numbers > _LARGEST:
        raise InputError(f"A space may have {_LARGEST:,} numbers, and one has {numbers:,.0f}.")


def _text(key: object) -> str:
    """A key as JSON has it."""
    return str(int(key) if isinstance(key, int | np.integer) else getattr(key, "value", key))


def as_arrays(space: spaces.Space, value: Nested, name: str = "observation") -> Nested:
    """A copy of `value`, as finite arrays of the space's shapes and types."""
    # The usual case comes first, as this runs at every step of every environment.
    if type(value) is np.ndarray and isinstance(space, spaces.Box) and value.shape == space.shape:
        same_type = value.dtype == space.dtype
        if same_type and (
            value.dtype.kind != "f" or np.count_nonzero(np.isfinite(value)) == value.size
        ):
            return value.copy()
    if isinstance(space, spaces.Dict):
        given = {_text(key): value[key] for key in value} if isinstance(value, Mapping) else {}
        if not given.keys() >= set(map(_text, space)):
            raise InputError(f"The {name} must be a dict with the keys {list(space.keys())}.")
        return {k: as_arrays(item, given[_text(k)], f"{name} {k!r}") for k, item in space.items()}
    if isinstance(space, spaces.Tuple):
        if not hasattr(value, "__len__") or len(value) != len(space):
            raise InputError(f"The {name} must be a tuple of {len(space)} items.")
        return tuple(as_arrays(item, part, name) for item, part in zip(space, value, strict=True))
    if isinstance(value, str) and isinstance(space, Words):
        return space.encode(value)
    try:
        array = (raw := host(value)).astype(space.dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"The {name} is not an array of numbers: {error}.") from error
    if raw.dtype.kind == "f" and array.dtype.kind in "iu" and (array != raw).any():
        lost = f"The {name} has floats that its space's type, {space.dtype}, cannot hold."
        warnings.warn(f"{lost} They are truncated. Declare a space of floats.", stacklevel=1)
    if array.shape != (shape := space.shape or ()):
        # Axes of length 1 may come or go, as with a plain number for a Box of one.
        if array.squeeze().shape != tuple(length for length in shape if length != 1):
            raise InputError(f"The {name} has shape {array.shape}, and its space says {shape}.")
        array = array.reshape(shape)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(f"The {name} is not finite.")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        if not ((space.start <= array) & (array < space.start + count)).all():
            raise InputError(f"The {name} is {array}, which is outside {space}.")
    return array
