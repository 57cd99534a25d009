"""What a head is given, what it does, and the residual MLP that two of them are made of."""

import abc
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from deadreckon.config.imitation import HeadConfig
from deadreckon.nn.blocks import Residual


class Conditioning(NamedTuple):
    """What a head is conditioned on."""

    vector: Tensor  # [B, F]
    cells: Tensor | None = None  # [B, N, C]: the cameras' feature maps, for a head that attends.
    frames: Sequence[Tensor] = ()  # Each camera's newest, as uint8 [B, height, width, 3].


class FeatureSizes(NamedTuple):
    vector: Mapping[str, int]  # The width of each of its parts, by name.
    cells: Sequence[int] = ()  # N and C, if there are any.
    frames: Mapping[str, Sequence[int]] = {}  # Each camera's height and width.


class Target(NamedTuple):
    """What a head learns from."""

    chunk: Tensor  # [B, T, A]
    weight: Tensor  # [B, T]: of each step's loss. It is 0 where no action is known.
    future: Sequence[Tensor] = ()  # Each camera's frame after the chunk.
    has_future: Tensor | None = None  # [B, cameras]: whether that was recorded.


class Head(nn.Module, abc.ABC):
    """`shape` is that of one chunk, (T, A)."""

    samples = False
    """Whether `forward` needs noise."""
    attends = False
    """Whether it reads the cameras' cells."""
    predicts_frames = False
    is_categorical = False
    """Whether it takes plain one-hot vectors, and gives logits."""

    def __init__(self, config: HeadConfig, sizes: FeatureSizes, shape: tuple[int, int]) -> None:
        super().__init__()
        self.config, self.sizes, self.shape = config, sizes, shape
        self.noise_shape: tuple[int, ...] = shape

    @abc.abstractmethod
    def forward(self, features: Conditioning, noise: Tensor | None) -> Tensor:
        """A chunk for each observation. `noise` is standard normal, [B, *noise_shape]."""

    @abc.abstractmethod
    def loss(self, features: Conditioning, target: Target) -> dict[str, Tensor]:
        """The terms of the batch's loss, which training adds up."""


def residual_mlp(width: int, blocks: int) -> nn.Sequential:
    def block() -> Residual:
        inner = nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)
        return Residual(nn.LayerNorm(width), *inner)

    return nn.Sequential(*(block() for _ in range(blocks)), nn.LayerNorm(width))
