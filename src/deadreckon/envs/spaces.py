"""The Gymnasium spaces that are made of arrays: their JSON form, and their values as arrays."""

import contextlib
import itertools
import math
import re
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from deadreckon.arrays import host
from deadreckon.errors import InputError
from deadreckon.run.config import plain_value
from deadreckon.runtime.nested import Nested, as_type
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


def describe(space: spaces.Space, types: bool = True) -> Record:
    """A space as JSON, or an error if its values are not arrays.

    Without `types` it omits a MultiDiscrete's type of integer, on which no result depends.
    """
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
            fields |= {"dtype": space.dtype.name} if types and space.dtype != np.int64 else {}
        case spaces.MultiBinary():
            fields = {"n": space.n}
        case spaces.Dict():
            inner = {_text(key): describe(item, types) for key, item in space.items()}
            numbers = [_text(key) for key in space if isinstance(key, int | np.integer)]
            return {"kind": "Dict", "spaces": inner} | ({"numbers": numbers} if numbers else {})
        case spaces.Tuple():
            return {"kind": "Tuple", "spaces": [describe(item, types) for item in space]}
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
            return spaces.MultiDiscrete(nvec, description.get("dtype", np.int64), start=start)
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


def simple_spaces(space: spaces.Space) -> list[tuple[tuple, spaces.Space]]:
    """Each space inside `space` that holds no others, after the keys that lead to it."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [((), space)]
    inner = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return [((key, *path), leaf) for key, item in inner for path, leaf in simple_spaces(item)]


def spaces_of(spec: Spec) -> tuple[spaces.Space, spaces.Space]:
    """The observation and action spaces in a policy's `spec`."""
    return rebuild(spec["observation_space"]), rebuild(spec["action_space"])


def actor_space(space: spaces.Space, spec: Spec) -> spaces.Space:
    """All of the observations, unless `spec` says that a critic alone may see some groups."""
    if "privileged" not in spec or not isinstance(space, spaces.Dict):
        return space
    return spaces.Dict([(k, v) for k, v in space.items() if k in ("policy", "action_mask")])


def batch_size(space: spaces.Space, value: Nested) -> int | None:
    """B, if `value` has one more axis in front than the space's values."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        with contextlib.suppress(LookupError, TypeError):  # `as_arrays` says what is wrong.
            sizes = {batch_size(space[key], value[key]) for key in keys}  # type: ignore[index]
            return sizes.pop() if len(sizes) == 1 else None
        return None
    if isinstance(space, Words):
        return len(value) if isinstance(value, tuple | list) else None
    try:
        shape = value.shape if hasattr(value, "shape") else np.shape(value)
    except ValueError:
        return None
    return shape[0] if shape and shape[0] and shape[1:] == space.shape else None


def converter(space: spaces.Space) -> Callable[[Nested], Nested]:
    """`as_arrays` for one space, and faster in the usual cases, as it runs at every step."""
    shape, dtype = space.shape, space.dtype
    if isinstance(space, spaces.Discrete):
        values = range(space.start, space.start + space.n)

        def number(value: Nested) -> Nested:
            is_plain = type(value) in (int, np.int64) and int(value) in values
            return np.array(value, dtype) if is_plain else as_arrays(space, value)

        return number
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return _by_part(space)
    if not isinstance(space, spaces.Box | spaces.MultiBinary):
        return lambda value: as_arrays(space, value)
    whole, short = np.dtype(dtype).kind != "f", len(space.shape) == 1 and space.shape[0] <= 32

    def array(value: Nested) -> Nested:
        fits = type(value) is np.ndarray and value.shape == shape and value.dtype == dtype
        if fits and (
            whole or (math.isfinite(sum(value.tolist())) if short else np.isfinite(value).all())
        ):
            return value.copy()
        return as_arrays(space, value)

    return array


def _by_part(space: spaces.Dict | spaces.Tuple) -> Callable[[Nested], Nested]:
    kind: Any = dict if isinstance(space, spaces.Dict) else tuple
    inner = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    parts = {key: converter(item) for key, item in inner}

    def convert(value: Nested) -> Nested:
        try:
            if type(value) is kind and len(value) == len(parts):
                found = {key: part(value[key]) for key, part in parts.items()}
                return found if kind is dict else tuple(found.values())
        except (KeyError, InputError):
            pass
        return as_arrays(space, value)  # It names the part that is wrong.

    return convert


def as_arrays(space: spaces.Space, value: Nested, name: str = "observation") -> Nested:
    """A copy of `value`, as finite arrays of the space's shapes and types."""
    return as_batch(space, value, None, None, name)


def as_batch(
    space: spaces.Space,
    value: Nested,
    count: int | None,
    device: torch.device | None,
    name: str = "observation",
    rows: np.ndarray | None = None,
) -> Nested:
    """`as_arrays` for `count` values on a first axis, as tensors if there is a `device`.

    Only the values of `rows` are checked, if those are given.
    """
    if isinstance(space, spaces.Dict):
        given = {_text(key): value[key] for key in value.keys()} if hasattr(value, "keys") else {}  # noqa: SIM118
        if not given.keys() >= set(map(_text, space)):
            raise InputError(f"The {name} must be a dict with the keys {list(space.keys())}.")
        return {
            key: as_batch(item, given[_text(key)], count, device, f"{name} {key!r}", rows)
            for key, item in space.items()
        }
    if isinstance(space, spaces.Tuple):
        if not hasattr(value, "__len__") or len(value) != len(space):
            raise InputError(f"The {name} must be a tuple of {len(space)} items.")
        parts = zip(space, value, strict=True)
        return tuple(as_batch(item, part, count, device, name, rows) for item, part in parts)
    if isinstance(space, Words) and isinstance(value, str | tuple | list | np.ndarray):
        if isinstance(value, str):
            return space.encode(value)
        if count and isinstance(value[0], str):
            value = np.stack([*map(space.encode, value)])
    if device is not None and isinstance(value, torch.Tensor) and value.device != device:
        raise InputError(f"The {name} is on {value.device}, and began on {device}.")
    try:
        raw = host(value) if device is None else torch.as_tensor(value, device=device).detach()
        with np.errstate(invalid="ignore", over="ignore"):  # Such values are reported below.
            array = as_type(raw, space.dtype, copy=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"The {name} is not an array of numbers: {error}.") from error
    shape = (*([] if count is None else [count]), *(space.shape or ()))
    if tuple(array.shape) != shape:
        # Axes of length 1 may come or go, as with a plain number for a Box of one.
        if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
            says = f"its space says {shape}" if count is None else f"{count} rows make {shape}"
            raise InputError(f"The {name} has shape {tuple(array.shape)}, and {says}.")
        array, raw = array.reshape(shape), raw.reshape(shape)

    def refuse(wrong: Nested, how: str) -> None:
        if count is None and wrong.any():
            raise InputError(f"The {name} {how.format(raw)}.")
        if count is not None and wrong.any():
            found = host(wrong).reshape(count, -1).any(1) & (True if rows is None else rows)
            if found.any():
                row = found.argmax()
                raise InputError(f"The {name} in row {row} {how.format(host(raw[row]))}.")

    if np.dtype(space.dtype).kind == "f":
        refuse(~(np if device is None else torch).isfinite(array), "is not finite")
    elif raw.dtype != array.dtype and np.dtype(space.dtype).kind != "b":
        advice = "Declare a space of the type that it has"
        refuse(
            array != raw, f"has values that its space's type, {space.dtype}, cannot hold. {advice}"
        )
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        size = space.n if isinstance(space, spaces.Discrete) else space.nvec
        values = host(array) - space.start
        refuse((values < 0) | (values >= size), f"is {{}}, which is outside {space}")
    return array
