"""Small pieces that the agents' networks are put together from."""

import itertools
from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)


class Residual(nn.Sequential):
    """Its layers' output plus their input, and with `relu` a ReLU after that."""

    def __init__(self, *layers: nn.Module, relu: bool = False) -> None:
        super().__init__(*layers)
        self._relu = relu

    def forward(self, input: Tensor) -> Tensor:
        total = super().forward(input).add_(input)
        return total.relu_() if self._relu else total


def mlp(widths: Sequence[int]) -> nn.Sequential:
    """Linear layers, with a LayerNorm and a ReLU after each but the last."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers.extend([nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()])
    return nn.Sequential(*layers[:-2])


def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    """A 3x3 convolution that keeps the size of a map, or divides it by `stride`."""
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)


def zeroed(module: M) -> M:
    """A head that starts at zero is uniform, and a residual block is the identity."""
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module
