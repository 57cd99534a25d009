"""Keeping an environment's draws from the global random streams to itself.

Many environments call `np.random.rand` or `torch.rand`. Their episodes would then depend on
everything else in the process, and could not be played again. So the streams that an environment
is seen to use are seeded for each of its calls, and put back afterwards.
"""

import random
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from deadreckon.runtime.seeds import derive_seed

T = TypeVar("T")


class _Stream(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]
    draw: Callable[[], object]  # Something that shows where it stands.


_CPU = torch.default_generator
_STREAMS = {
    "python": _Stream(random.getstate, random.setstate, random.seed, random.random),
    "numpy": _Stream(np.random.get_state, np.random.set_state, np.random.seed, np.random.random),
    "torch": _Stream(
        _CPU.get_state,
        _CPU.set_state,
        _CPU.manual_seed,
        lambda: torch.rand((), dtype=torch.float64, device="cpu").item(),
    ),
    # Of every GPU. A real draw would take memory on one that the run does not use.
    "cuda": _Stream(
        lambda: torch.cuda.get_rng_state_all(),
        lambda states: torch.cuda.set_rng_state_all(states),
        lambda seed: torch.cuda.manual_seed_all(seed),
        lambda: [state.numpy().tobytes() for state in torch.cuda.get_rng_state_all()],
    ),
}


class GlobalDraws:
    """The streams that one environment uses."""

    def __init__(self) -> None:
        self.used: list[str] = []

    def isolate(self, call: Callable[[], T], keys: tuple[int, ...], watch: bool) -> T:
        """`call()`, with draws that `keys` decide.

        With `watch`, it also finds out which streams are used. That takes a tenth of a millisecond,
        so callers watch only some of their calls.
        """
        names = _STREAMS if watch else self.used
        streams = {n: _STREAMS[n] for n in names if n != "cuda" or torch.cuda.is_initialized()}
        seed = derive_seed("global", *keys) % 2**32
        before = [stream.get() for stream in streams.values()]
        try:
            for stream in streams.values():
                stream.seed(seed)
            result = call()
            if watch:
                new = (n for n, s in streams.items() if n not in self.used and _moved(s, seed))
                self.used = [*self.used, *new]
            return result
        finally:
            for stream, state in zip(streams.values(), before, strict=True):
                stream.set(state)


def _moved(stream: _Stream, seed: int) -> bool:
    following = stream.draw()
    stream.seed(seed)
    return following != stream.draw()
