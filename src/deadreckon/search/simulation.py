"""Growing a tree with a model written in Python. Everything is checked before a kernel sees it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from deadreckon.arrays import host
from deadreckon.errors import InputError
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Array, Nested
from deadreckon.search import solver
from deadreckon.search import tree as kernels
from deadreckon.search.base import Root, StepFunction
from deadreckon.search.tree import Tree


class NotFiniteError(InputError, FloatingPointError):
    """The model returned NaN or infinity. During training, that means that it has diverged."""


def wrong_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> InputError:
    return InputError(f"{name} has shape {tuple(found)}, and must have shape {tuple(wanted)}.")


def checked(
    name: str, value: ArrayLike, shape: tuple[int, ...], dtype: type = np.float32
) -> np.ndarray:
    """`value` in the one layout that the kernels are compiled for."""
    array = host(value)
    if array.shape != shape:
        raise wrong_shape(name, array.shape, shape)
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
    plies: np.ndarray | None,
) -> None:
    """Run every simulation, each with one call of `step` for the whole batch.

    With `plies`, the solver keeps its proofs there.
    """
    batch, size, width = tree.edges.shape
    sampled = None if root.actions is None else Store("actions", root.actions, size, batch)
    like = next(filter(torch.is_tensor, [*states.leaves, root.prior_logits]), None)
    scratch, numbers = np.empty(width, np.float32), np.zeros((4, batch), np.float32)
    reward, discount, value, chance = numbers
    all_legal, chosen = np.ones((batch, width), bool), np.empty((2, batch), np.int64)
    kernel, *first = (kernels.advance, tree) if plies is None else (solver.advance, plies, tree)
    kernel(*first, 0, numbers, np.empty_like(all_legal, "f4"), all_legal, scratch, chosen)
    # The types are the same in every call, and numba takes longer to check them than to simulate.
    advance = functools.partial(_compiled(kernel), *first)
    parents, edges, last = *chosen, chosen[:0]
    for new in range(1, simulations + 1):
        action: Array = edges.copy()  # `step` may keep it.
        if sampled:
            action = sampled.take(parents)[np.arange(batch), action]
        elif like is not None:
            action = torch.from_numpy(action).to(like.device)
        result = step(states.take(parents), action)

        states.put(new, result.state)
        if sampled:
            sampled.put(new, result.actions)
        _fill(reward, "Step.reward", result.reward)
        _fill(discount, "Step.discount", result.discount)
        _fill(value, "Step.value", result.value)
        _fill(chance, "Step.chance", 0.0 if result.chance is None else result.chance)
        logits = checked("Step.prior_logits", result.prior_logits, (batch, width))
        legal = all_legal
        if result.legal is not None:
            legal = checked("Step.legal", result.legal, (batch, width), bool)
        following = chosen if new < simulations else last
        if status := advance(new, numbers, logits, legal, scratch, following):
            raise_for(status, "a state below the root")


def _compiled(kernel: Any) -> Callable[..., int]:
    """Its machine code, if it has only ever been called with one set of types."""
    first, *others = kernel.overloads.values()
    return kernel if others else first.entry_point


def _fill(row: np.ndarray, name: str, field: Any) -> None:
    """From one number, or one for each root."""
    if type(field) is not float and (field := host(field)).shape != row.shape and field.ndim:
        raise wrong_shape(name, field.shape, row.shape)
    row[...] = field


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
        self._is_one_array = isinstance(first, np.ndarray | torch.Tensor)
        self.put(0, first)

    def put(self, node: int, batch: Nested) -> None:
        if self._is_one_array:
            self._write(node, self._rows, self._arrays(batch))
        else:
            nested.apply(functools.partial(self._write, node), self._rows, batch)

    def take(self, rows: Any) -> Nested:
        taken = self._gather(rows)
        return taken.tolist() if self._objects else taken

    def copy_from(self, other: "Store", rows: np.ndarray, first: int) -> None:
        """Fill the nodes from `first` on with some `rows` of another store."""
        taken = nested.leaves(other._gather(rows))
        for own, leaf in zip(nested.leaves(self._rows), taken, strict=True):
            own[first * self._batch :] = leaf

    def _write(self, node: int, rows: Array, leaf: Any) -> None:
        shape, wanted = getattr(leaf, "shape", None), (self._batch, *rows.shape[1:])
        if shape != wanted:
            raise InputError(f"Step.{self._name} has shape {shape}, and the root's has {wanted}.")
        if leaf.dtype != rows.dtype and _is_float(leaf) and not _is_float(rows):
            raise InputError(f"Step.{self._name} is {leaf.dtype}, and the root's is {rows.dtype}.")
        rows[node * self._batch : (node + 1) * self._batch] = leaf

    def _gather(self, rows: np.ndarray) -> Nested:
        if self._is_one_array:
            return _rows_of(rows, self._rows)
        return nested.apply(functools.partial(_rows_of, rows), self._rows)

    def _arrays(self, batch: Nested) -> Nested:
        return np.fromiter(batch, object) if self._objects else batch


def _rows_of(rows: Any, leaf: Array) -> Array:
    if isinstance(leaf, np.ndarray):
        return leaf.take(rows, 0)
    return leaf.index_select(0, torch.as_tensor(rows, device=leaf.device))


def _is_float(array: Array) -> bool:
    return array.dtype.kind == "f" if isinstance(array, np.ndarray) else array.is_floating_point()
