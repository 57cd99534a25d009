"""What every head does, and the residual MLP that two of them are made of."""

import abc

from torch import Tensor, nn

from deadreckon.config.imitation import HeadConfig
from deadreckon.imitation.vision import Features, FeatureSizes


class Head(nn.Module, abc.ABC):
    """`shape` is that of one chunk, (T, A)."""

    samples = False
    """Whether `forward` needs noise."""

    def __init__(self, config: HeadConfig, sizes: FeatureSizes, shape: tuple[int, int]) -> None:
        super().__init__()
        self.config, self.shape = config, shape

    @abc.abstractmethod
    def forward(self, features: Features, noise: Tensor | None) -> Tensor:
        """A chunk for each observation. `noise` is standard normal, and shaped like the result."""

    @abc.abstractmethod
    def loss(self, features: Features, chunk: Tensor) -> dict[str, Tensor]:
        """The terms of each example's loss, [B] each, which training adds up."""


class ResidualMLP(nn.Sequential):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__(*(_Block(width) for _ in range(blocks)), nn.LayerNorm(width))


class _Block(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)
        )

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)
