"""Arrays inside dicts, lists, tuples and dataclasses, treated as one value."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import DTypeLike

from deadreckon.arrays import host
from deadreckon.errors import InputError

__all__ = ["apply", "concatenate", "leaves", "stack", "take", "to_device", "to_numpy"]

T = TypeVar("T")

Array: TypeAlias = np.ndarray | torch.Tensor
_ARRAYS = np.ndarray, torch.Tensor
Nested: TypeAlias = Any
"""An array or tensor, or dicts, tuples and dataclasses of them. A space or a model decides the
structure at run time, so a type checker cannot follow it."""


def apply(function: Callable[..., object], tree: Nested, *others: Nested) -> Nested:
    """Call `function` on each leaf of `tree`, with the matching leaf of each of `others`.

    The result has the structure of `tree`. None stays None.
    """
    if isinstance(tree, _ARRAYS):
        return function(tree, *others)
    if tree is None:
        return None
    if not others and type(tree) is tuple:
        return tuple([apply(function, item) for item in tree])
    fields = _fields(tree)
    if fields is None:
        return function(tree, *others)
    matching = [_fields(other) or {} for other in others]
    for other in matching:
        if other.keys() != fields.keys():
            raise InputError(f"The fields differ: {list(fields)} against {list(other)}.")
    done = {
        key: apply(function, value, *(other[key] for other in matching))
        for key, value in fields.items()
    }
    return _rebuild(tree, done)


def leaves(tree: Nested) -> list[Any]:
    """Every leaf, in the order in which `apply` visits them."""
    found: list[object] = []
    apply(found.append, tree)
    return found


def take(tree: T, index: object) -> T:
    """Index every leaf along its first axis."""
    return tree[index] if type(tree) is np.ndarray else apply(lambda leaf: leaf[index], tree)  # type: ignore


def to_device(tree: Nested, device: torch.device | str) -> Nested:
    """Every numeric array as a tensor on `device`. Other leaves, such as text, pass through."""

    place = torch.device(device)

    def move(leaf: object) -> object:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            flags = leaf.flags
            leaf = torch.from_numpy(leaf if flags.c_contiguous and flags.writeable else leaf.copy())
        if not isinstance(leaf, torch.Tensor) or leaf.device == place:
            return leaf
        if leaf.dtype == torch.float64 and place.type == "mps":
            leaf = leaf.float()  # MPS has no float64.
        return leaf.to(place)

    return apply(move, tree)


def to_numpy(tree: Nested) -> Nested:
    """Every array as a NumPy copy, never a view of live weights. bfloat16 becomes float32."""
    return apply(_numpy_copy, tree)


def _numpy_copy(leaf: object) -> object:
    return host(leaf).copy() if isinstance(leaf, _ARRAYS) else leaf


def where(rows: Array, chosen: Nested, otherwise: Nested) -> Nested:
    """`chosen` where `rows` is set, and else `otherwise`. Their first axes are those of `rows`."""

    def choose(a: Any, b: Any) -> Array:
        if isinstance(b, np.ndarray):
            result = b.copy()
            result[rows] = a[rows]
            return result
        mask = torch.as_tensor(rows, device=b.device)
        return torch.where(mask.view(*mask.shape, *[1] * (b.ndim - mask.ndim)), a, b)

    return apply(choose, chosen, otherwise)


def as_rows(tree: Nested) -> Nested:
    """Tensors with their first two axes as one."""
    return apply(lambda leaf: leaf.flatten(0, 1), tree)


def like(structure: Nested, items: Iterable[object]) -> Nested:
    """The inverse of `leaves`: `items` in the places of the leaves of `structure`."""
    remaining = iter(items)
    return apply(lambda _: next(remaining), structure)


def as_type(array: Any, dtype: DTypeLike | None, copy: bool = False) -> Any:
    """An array or a tensor with the elements that NumPy calls `dtype`."""
    if isinstance(array, torch.Tensor):
        return array.to(_torch_type(np.dtype(dtype), array.is_mps), copy=copy)
    return array.astype(dtype, copy=copy)


@functools.cache
def _torch_type(dtype: np.dtype, narrow: bool) -> torch.dtype:
    is_lacking = narrow and dtype == np.float64  # MPS has no float64.
    return torch.float32 if is_lacking else torch.from_numpy(np.zeros(0, dtype)).dtype


def concatenate(trees: Sequence[T]) -> T:
    """Join batches field by field, along the first axis."""
    return _join(trees, torch.cat, np.concatenate)


def stack(trees: Sequence[T]) -> T:
    """Join single items field by field, along a new first axis."""
    return _join(trees, torch.stack, np.array)


def _join(trees: Sequence[T], tensors: Callable[..., Array], arrays: Callable[..., Array]) -> T:
    if not trees:
        raise InputError("There is nothing to join: the sequence is empty.")
    return apply(
        lambda *parts: (tensors if isinstance(parts[0], torch.Tensor) else arrays)(parts), *trees
    )


def _fields(tree: object) -> Mapping | None:
    if isinstance(tree, Mapping):
        return tree
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def _rebuild(like: Nested, fields: dict) -> Nested:
    if isinstance(like, Mapping):
        return fields
    if isinstance(like, list | tuple):
        return getattr(like, "_make", type(like))(fields.values())
    # A copy, because the constructor may validate, convert or not take every field.
    rebuilt = copy.copy(like)
    for name, value in fields.items():
        object.__setattr__(rebuilt, name, value)
    return rebuilt
