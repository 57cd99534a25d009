"""Growing a tree with a model written in Python. Everything is checked before a kernel sees it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from deadreckon.arrays import host
from deadreckon.errors import InputError
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Array, Nested
from deadreckon.search import tree as kernels
from deadreckon.search.base import Root, StepFunction
from deadreckon.search.tree import Tree


class NotFiniteError(InputError, FloatingPointError):
    """The model returned NaN or infinity. During training, that means that it has diverged."""


def checked(
    name: str, value: ArrayLike, shape: tuple[int, ...], dtype: type = np.float32
) -> np.ndarray:
    """`value` in the one layout that the kernels are compiled for."""
    array = host(value)
    if array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}, and must have shape {shape}.")
    fits = array.dtype == dtype and array.flags.carray
    return array if fits else np.array(array, dtype, order="C")


def raise_for(status: int, where: str) -> None:
    if status == kernels.NOT_FINITE:
        raise NotFiniteError(f"The model's output for {where} is not finite.")
    if status == kernels.NO_LEGAL_ACTION:
        raise InputError(f"There is no legal action in {where}, though its discount is not 0.")
    if status == kernels.OUT_OF_RANGE:
        raise InputError(f"solve needs returns from -1 to 1, and {where} has a larger one.")


@torch.no_grad()
def simulate(
    tree: Tree,
    root: Root,
    step: StepFunction,
    states: "Store",
    simulations: int,
    advance: Callable[..., int],
) -> None:
    """Run every simulation, each with one call of `step` for the whole batch."""
    batch, size, width = tree.edges.shape
    sampled = None if root.actions is None else Store("actions", root.actions, size, batch)
    like = next(filter(torch.is_tensor, [*states.leaves, root.prior_logits]), None)
    scratch, numbers = np.empty(width, np.float32), np.zeros((4, batch), np.float32)
    all_legal = np.ones((batch, width), bool)
    # A row for each simulation, as `step` may keep its actions.
    chosen = [*np.empty((simulations, 2, batch), np.int64), np.empty((0, 0), np.int64)]
    advance(tree, 0, numbers, np.empty_like(all_legal, "f4"), all_legal, scratch, chosen[0])
    for new in range(1, simulations + 1):
        parents: np.ndarray = chosen[new - 1][0]
        action: Array = chosen[new - 1][1]
        if sampled:
            action = sampled.take(parents)[np.arange(batch), action]
        elif like is not None:
            action = torch.from_numpy(action).to(like.device)
        result = step(states.take(parents), action)

        states.put(new, result.state)
        if sampled:
            sampled.put(new, result.actions)
        chance = False if result.chance is None else result.chance
        fields = result.reward, result.discount, result.value, chance
        for row, (name, field) in enumerate(zip(_NUMBERS, fields, strict=True)):
            if type(field) not in (float, bool) and (field := host(field)).ndim:
                field = checked(name, field, (batch,))
            numbers[row] = field
        logits = checked("Step.prior_logits", result.prior_logits, (batch, width))
        legal = all_legal
        if result.legal is not None:
            legal = checked("Step.legal", result.legal, (batch, width), bool)
        status = advance(tree, new, numbers, logits, legal, scratch, chosen[new])
        raise_for(status, "a state below the root")


_NUMBERS = "Step.reward", "Step.discount", "Step.value", "Step.chance"


class Store:
    """One batch for each node, as arrays [N * B, ...] that stay on the model's device."""

    def __init__(self, name: str, first: Nested, size: int, batch: int) -> None:
        self._name, self._batch, self._objects = name, batch, isinstance(first, list)
        first = self._arrays(first)
        self.leaves = nested.leaves(first)
        if any(getattr(leaf, "shape", ())[:1] != (batch,) for leaf in self.leaves):
            raise InputError(
                f"Root.{name} must be arrays with a first axis of {batch}, one row for each root, "
                f"or a list of {batch} objects."
            )

        def allocate(leaf: Array) -> Array:
            shape = (size * batch, *leaf.shape[1:])
            if isinstance(leaf, torch.Tensor):
                return leaf.new_empty(shape)
            return np.empty(shape, leaf.dtype)

        self._rows = nested.apply(allocate, first)
        self.put(0, first)

    def put(self, node: int, batch: Nested) -> None:
        def write(rows: Array, leaf: Any) -> None:
            shape, wanted = getattr(leaf, "shape", None), (self._batch, *rows.shape[1:])
            if shape != wanted:
                raise InputError(
                    f"Step.{self._name} has shape {shape}, and the root's has {wanted}."
                )
            if leaf.dtype != rows.dtype and _is_float(leaf) and not _is_float(rows):
                raise InputError(
                    f"Step.{self._name} is {leaf.dtype}, and the root's is {rows.dtype}."
                )
            rows[node * self._batch : (node + 1) * self._batch] = leaf

        nested.apply(write, self._rows, self._arrays(batch))

    def take(self, rows: Array) -> Nested:
        taken = self._gather(rows)
        return taken.tolist() if self._objects else taken

    def copy_from(self, other: "Store", rows: np.ndarray, first: int) -> None:
        """Fill the nodes from `first` on with some `rows` of another store."""
        taken = nested.leaves(other._gather(rows))
        for own, leaf in zip(nested.leaves(self._rows), taken, strict=True):
            own[first * self._batch :] = leaf

    def _gather(self, rows: Array) -> Nested:
        def gather(leaf: Array) -> Array:
            if isinstance(leaf, np.ndarray):
                return leaf.take(rows, axis=0)
            return leaf.index_select(0, torch.as_tensor(rows, device=leaf.device))

        return nested.apply(gather, self._rows)

    def _arrays(self, batch: Nested) -> Nested:
        return np.fromiter(batch, object) if self._objects else batch


def _is_float(array: Array) -> bool:
    return array.dtype.kind == "f" if isinstance(array, np.ndarray) else array.is_floating_point()
