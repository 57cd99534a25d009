"""Random draws that are made on a device, where a CUDA graph makes new ones in each replay."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_TINY = torch.finfo(torch.float32).tiny


class TensorGenerator:
    """Some of the draws of a NumPy Generator, as tensors from torch's stream for `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def gumbel(self, *, size: Sequence[int]) -> Tensor:
        return -self._empty(size).exponential_().clamp(min=_TINY).log()

    def gamma(self, shape: float, size: Sequence[int]) -> Tensor:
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
