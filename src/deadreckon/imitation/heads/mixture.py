"""Behaviour cloning with a Gaussian mixture, as in robomimic (Mandlekar et al., 2021)."""

import math

from torch import Tensor, nn

from deadreckon.config.imitation import HeadConfig
from deadreckon.imitation.heads.base import Head, ResidualMLP
from deadreckon.imitation.vision import Features, FeatureSizes
from deadreckon.nn.heads import MixtureHead

_SMALLEST_DEVIATION = 0.1


class ChunkMixtureHead(Head):
    """Each Gaussian covers a whole chunk, so that a chunk keeps to one way of doing a thing."""

    def __init__(self, config: HeadConfig, sizes: FeatureSizes, shape: tuple[int, int]) -> None:
        super().__init__(config, sizes, shape)
        width = config.width
        self.trunk = nn.Sequential(
            nn.Linear(sizes.vector, width), ResidualMLP(width, config.layers)
        )
        self.mixture = MixtureHead(width, math.prod(shape), config.modes, _SMALLEST_DEVIATION)

    def forward(self, features: Features, noise: Tensor | None) -> Tensor:
        return self.mixture(self.trunk(features.vector)).unflatten(1, self.shape)

    def loss(self, features: Features, chunk: Tensor) -> dict[str, Tensor]:
        log_prob = self.mixture.log_prob(self.trunk(features.vector), chunk.flatten(1))
        return {"nll": -log_prob / math.prod(self.shape)}
