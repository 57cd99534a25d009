"""Stand-ins for a NumPy generator: one that draws on a device, and one with a stream per row."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

_TINY = torch.finfo(torch.float32).tiny


class TensorGenerator:
    """Some of the draws of a NumPy Generator, as tensors from torch's stream for `device`.

    A CUDA graph makes new ones in each replay.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def gumbel(self, *, size: Sequence[int]) -> Tensor:
        return -self._empty(size).exponential_().clamp(min=_TINY).log()

    def standard_gamma(self, shape: float, size: Sequence[int]) -> Tensor:
        """Never 0, so that any of them can be normalised to a draw from a Dirichlet."""
        return torch._standard_gamma(self._empty(size).fill_(shape)).clamp(min=_TINY)

    def standard_normal(self, size: Sequence[int], dtype: object = None) -> Tensor:
        return self._empty(size).normal_()

    def integers(self, high: int, *, size: Sequence[int]) -> Tensor:
        return torch.randint(high, tuple(size), device=self._device)

    def _empty(self, size: Sequence[int]) -> Tensor:
        return torch.empty(tuple(size), dtype=torch.float32, device=self._device)


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Inside the block, torch's stream for `device` starts from `seed`. After it, it goes on."""
    cuda = device.type == "cuda"
    stream = torch.cuda.default_generators[device.index] if cuda else torch.default_generator
    before = stream.get_state()
    stream.manual_seed(seed)
    try:
        yield
    finally:
        stream.set_state(before)


class Streams:
    """A NumPy generator for each row of a batch, with the methods of one.

    A draw whose `size` begins with the rows takes each row's part from that row's generator. What
    an episode draws then does not depend on which others are played beside it.
    """

    def __init__(self, generators: Sequence[np.random.Generator]) -> None:
        self._generators = generators

    def __getattr__(self, method: str) -> Callable[..., np.ndarray]:
        first = getattr(vars(self).get("_generators", [None])[0], method)

        def draw(*arguments: Any, **keywords: Any) -> np.ndarray:
            if method in ("random", "standard_normal") and arguments:  # Their size comes first.
                keywords |= dict(zip(("size", "dtype"), arguments, strict=False))
                arguments = ()
            count, *shape = np.ravel(keywords.get("size", 0)).tolist()
            if count != len(self._generators):
                return first(*arguments, **keywords)
            keywords["size"] = shape
            return np.stack([getattr(g, method)(*arguments, **keywords) for g in self._generators])

        return draw


Rng: TypeAlias = np.random.Generator
"""Where a policy's random numbers come from. `Streams` may stand in for it."""


def per_row(generators: Sequence[np.random.Generator]) -> Rng:
    return cast(Rng, Streams(generators))


def of_rows(rng: Rng, rows: Sequence[int] | np.ndarray) -> Rng:
    """The generator for some rows of a batch."""
    return per_row([rng._generators[row] for row in rows]) if isinstance(rng, Streams) else rng
