"""Seeding, and the global random streams of Python, NumPy and torch."""

import contextlib
import copy
import hashlib
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from deadreckon.errors import InputError
from deadreckon.runtime import determinism, ranks
from deadreckon.types import StateDict

AnyGenerator = random.Random | np.random.Generator | np.random.RandomState | torch.Generator


def derive_seed(*keys: int | str) -> int:
    """A 64-bit seed that depends on every key, and is the same in every process."""
    text = repr([key if isinstance(key, str) else operator.index(key) for key in keys])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def generator(*keys: int | str) -> np.random.Generator:
    """An independent stream for one purpose, such as `generator(seed, "replay", rank)`."""
    return np.random.default_rng(derive_seed(*keys))


def seed_all(seed: int, *, per_rank: bool = False, deterministic: bool = False) -> None:
    """Seed Python, NumPy and torch on every device.

    Call it before building a model, so that all ranks start from equal weights, and again after
    with `per_rank`, so that their dropout and noise differ. `deterministic` switches torch to
    kernels that repeat exactly, which a GPU needs for an exact resume.
    """
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
        raise InputError(f"A seed is a whole number from 0 to 2**64 - 1, not {seed!r}.")
    seed = derive_seed(seed, "rank", ranks.rank()) if per_rank and ranks.rank() else int(seed)
    torch.manual_seed(seed)
    seed_host(seed)
    if deterministic:
        determinism.choose_kernels(strict=True)


def seed_host(seed: int) -> None:
    """Seed the three CPU streams, cheaply enough to do it for every item of a data set."""
    random.seed(seed)
    high, low = divmod(seed, 2**32)  # NumPy and torch each read 32 bits.
    np.random.seed(low ^ high)
    torch.default_generator.manual_seed((low + high) % 2**32)


def generator_state(stream: AnyGenerator) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """The functions that get and set a generator's state."""
    if isinstance(stream, np.random.Generator):
        bits = stream.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    if isinstance(stream, random.Random):
        return stream.getstate, stream.setstate
    return stream.get_state, stream.set_state


@runtime_checkable
class DrawsData(Protocol):
    """A part that seeds the generators from which its data set may draw."""

    def also_seed(self, generators: Sequence[AnyGenerator]) -> None: ...


class GlobalStreams:
    """The global generators as one part of a checkpoint."""

    def __init__(self, accelerators: bool = True) -> None:
        self._accelerators = accelerators

    def state_dict(self) -> StateDict:
        state: StateDict = {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "torch": torch.get_rng_state(),
        }
        if self._accelerators and torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state_all()
        if self._accelerators and torch.backends.mps.is_available():
            state["mps"] = torch.mps.get_rng_state()
        return state

    def load_state_dict(self, state: StateDict) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.init()  # Otherwise the seed, which torch applies lazily, would come last.
            saved = state["cuda"][: torch.cuda.device_count()]
            # Setting a state, even the same one, makes cuDNN draw a new seed for its dropout.
            if not all(map(torch.equal, saved, torch.cuda.get_rng_state_all())):
                torch.cuda.set_rng_state_all(saved)
        if "mps" in state and torch.backends.mps.is_available():
            torch.mps.set_rng_state(state["mps"])


@contextlib.contextmanager
def preserve_rng(*, accelerators: bool = True) -> Iterator[None]:
    """Undo whatever the block draws from the global streams, so that training cannot tell.

    A forked worker must leave out the `accelerators`, which it may not touch.
    """
    before = GlobalStreams(accelerators).state_dict()
    # Until CUDA is first used, its seed waits here.
    waiting = copy.copy(torch.cuda._lazy_seed_tracker) if accelerators else None
    try:
        yield
    finally:
        GlobalStreams().load_state_dict(before)
        if waiting and "cuda" not in before:
            vars(torch.cuda._lazy_seed_tracker).update(vars(waiting))
            for seed, _ in filter(None, waiting.get_calls() if torch.cuda.is_initialized() else ()):
                seed()
