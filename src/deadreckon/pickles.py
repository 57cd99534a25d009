"""Pickled NumPy arrays, read without running any code in the file.

A pickle never gets hold of a NumPy function here. It fills in inert stand-ins, from whose bytes
the arrays are made afterwards. Allowing NumPy's own classes would not do: `ndarray` can be told
to take a file's bytes for pointers to objects.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from deadreckon.errors import InputError

_VALUES = 2_000_000  # In a pickle, where an array of numbers counts as one.


def load(file: IO[bytes]) -> object:
    """Arrays, numbers and text, in any dicts and lists. Anything else is an `InputError`."""
    return _built(_Unpickler(file, encoding="latin1").load(), iter(range(_VALUES)))


class _Dtype:
    def __init__(self, code: str, *flags: bool) -> None:
        self.code, self.byte_order = code, "="

    def __setstate__(self, state: tuple[int, str]) -> None:
        self.byte_order = state[1]


class _Array:
    def __init__(self, *placeholders: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.shape, self.dtype, self.fortran, self.content = state[-4:]

    def build(self, budget: Iterator[int]) -> object:
        if self.dtype.code.startswith("O"):
            items = [_built(item, budget) for item in self.content]
            return items if self.shape else items[0]  # np.save wraps a dict in a 0-d array.
        content = self.content.encode("latin1") if isinstance(self.content, str) else self.content
        flat = np.frombuffer(content, np.dtype(self.dtype.code).newbyteorder(self.dtype.byte_order))
        return flat.reshape(self.shape, order="F" if self.fortran else "C")[()]


def _from_buffer(
    content: bytes, dtype: _Dtype, shape: tuple[int, ...] = (), order: str = "C"
) -> _Array:
    array = _Array()
    array.__setstate__((shape, dtype, order == "F", content))
    return array


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        match module.partition(".")[0], name:
            case "numpy", "ndarray" | "_reconstruct":
                return _Array
            case "numpy", "dtype":
                return _Dtype
            case "numpy", "scalar":
                return lambda dtype, content: _from_buffer(content, dtype)
            case "numpy", "_frombuffer":
                return lambda *parts: _from_buffer(*parts)
            case "collections", "OrderedDict":
                return OrderedDict
            case "_codecs", "encode":  # How protocol 2 spells bytes.
                return lambda text, encoding: text
        raise InputError(f"loading it would run code ({module}.{name}). Save plain arrays instead.")


def _built(value: object, budget: Iterator[int]) -> object:
    if next(budget, None) is None:  # A few bytes can refer to one list in lists without end.
        raise InputError(f"it unfolds to more than {_VALUES:,} values. Save plain arrays instead.")
    if isinstance(value, dict):
        return {_built(key, budget): _built(item, budget) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_built(item, budget) for item in value)
    return value.build(budget) if isinstance(value, _Array) else value
