"""The random generators, other than the global ones, from which a data set may draw."""

import contextlib
import functools
import inspect
import multiprocessing
import random
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from deadreckon.errors import InexactResumeWarning
from deadreckon.runtime.seeds import AnyGenerator, derive_seed, generator_state, preserve_rng

_MOST_ITEMS = 100  # A container with more holds data, unless it holds data sets.
_DEPTH = 12
_LEAVES = str | bytes | int | float | np.ndarray | torch.Tensor | type | random.SystemRandom


class DataGenerators:
    """Those that a data set holds, and those that are parts of its run.

    Loading seeds them and then puts them back, so that no batch depends on an earlier one.
    """

    def __init__(self) -> None:
        self.parts: Sequence[AnyGenerator] = ()
        self._all: list[AnyGenerator] = []
        self._unheld = False

    def find(self, data: object, but: Sequence[object] = ()) -> None:
        own = list(_held_by(data, set(map(id, but)), _DEPTH))
        others = [part for part in self.parts if not any(part is each for each in own)]
        self._all, self._unheld = own + others, bool(others)

    def seed(self, *keys: int | str) -> None:
        for number, stream in enumerate(self._all):
            derived = derive_seed(*keys, number)
            if isinstance(stream, torch.Generator):
                stream.manual_seed(derived)
            elif isinstance(stream, np.random.Generator):
                stream.bit_generator.state = type(stream.bit_generator)(derived).state
            else:
                stream.seed(derived % 2**32)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo what the block does to them, and to the global streams of the CPU."""
        states = [(put, get()) for get, put in map(generator_state, self._all)]
        try:
            with preserve_rng(accelerators=False):
                yield
        finally:
            for put, state in states:
                put(state)

    def warn_unless_forked(self, context: multiprocessing.context.BaseContext | None) -> None:
        """A worker that is not forked makes its own copy of a generator in a global variable."""
        if self._unheld and (context or multiprocessing).get_start_method() != "fork":
            why = "workers that are not forked cannot seed a generator that the data set lacks"
            warnings.warn(InexactResumeWarning(why), stacklevel=3)


def _held_by(owner: object, seen: set[int], depth: int) -> Iterator[AnyGenerator]:
    """Those among its attributes, their attributes, and what its functions close over."""
    if isinstance(owner, _LEAVES) or inspect.ismodule(owner) or id(owner) in seen or not depth:
        return
    seen.add(id(owner))
    if isinstance(owner, AnyGenerator):
        yield owner
        return
    inner = list(getattr(owner, "__dict__", {}).values())
    if isinstance(owner, dict | list | tuple):
        items = owner.values() if isinstance(owner, dict) else owner
        if len(items) <= _MOST_ITEMS or isinstance(next(iter(items)), torch.utils.data.Dataset):
            inner += items
    elif isinstance(owner, functools.partial):
        inner += [owner.func, *owner.args, *owner.keywords.values()]
    elif inspect.ismethod(owner):
        inner.append(owner.__self__)
    elif inspect.isfunction(owner):
        for cell in owner.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                inner.append(cell.cell_contents)
    for each in inner:
        yield from _held_by(each, seen, depth - 1)
