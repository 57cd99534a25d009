"""Arrays inside dicts, lists, tuples and dataclasses, treated as one value."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from deadreckon.arrays import host
from deadreckon.errors import InputError

__all__ = ["apply", "concatenate", "leaves", "stack", "take", "to_device", "to_numpy"]

T = TypeVar("T")

Array: TypeAlias = np.ndarray | torch.Tensor
Nested: TypeAlias = Any
"""An array or tensor, or dicts, tuples and dataclasses of them. A space or a model decides the
structure at run time, so a type checker cannot follow it."""


def apply(function: Callable[..., object], tree: Nested, *others: Nested) -> Nested:
    """Call `function` on each leaf of `tree`, with the matching leaf of each of `others`.

    The result has the structure of `tree`. None stays None.
    """
    if isinstance(tree, Array):
        return function(tree, *others)
    if tree is None:
        return None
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

    def move(leaf: object) -> object:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            leaf = torch.from_numpy(np.require(leaf, requirements=["C", "W"]))
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.dtype == torch.float64 and torch.device(device).type == "mps":
            leaf = leaf.float()  # MPS has no float64.
        return leaf.to(device)

    return apply(move, tree)


def to_numpy(tree: Nested) -> Nested:
    """Every array as a NumPy copy, never a view of live weights. bfloat16 becomes float32."""

    def convert(leaf: object) -> object:
        return host(leaf).copy() if isinstance(leaf, torch.Tensor | np.ndarray) else leaf

    return apply(convert, tree)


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
