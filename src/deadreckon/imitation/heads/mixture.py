"""Behaviour cloning by maximum likelihood, as in robomimic (Mandlekar et al., 2021)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from deadreckon.config.imitation import HeadConfig
from deadreckon.imitation.heads.base import Conditioning, FeatureSizes, Head, Target, residual_mlp
from deadreckon.nn.inputs import JoinedLinear


class MixtureHead(Head):
    """Diagonal Gaussians. Each covers a whole chunk, which so keeps to one way of doing a thing."""

    def __init__(self, config: HeadConfig, sizes: FeatureSizes, shape: tuple[int, int]) -> None:
        super().__init__(config, sizes, shape)
        is_step, size, width = config.kind == "step", math.prod(shape), config.width
        self._floor = config.least_deviation or (0.5 if is_step else 0.1)
        self.samples, self.noise_shape = config.sample, (size + 1,)  # The last picks the Gaussian.
        self.trunk, inputs = nn.Sequential(), sizes.vector
        if not is_step:
            self.trunk.extend([JoinedLinear(inputs, width), residual_mlp(width, config.layers)])
            inputs = {"trunk": width}
        self.layer = JoinedLinear(inputs, config.modes * (1 + 2 * size))

    def forward(self, features: Conditioning, noise: Tensor | None) -> Tensor:
        """Without noise, the mean of the heaviest Gaussian."""
        logits, chunks, deviations = self._gaussians(features)
        mode = logits.argmax(1)
        if noise is not None:
            uniform = (1 + torch.erf(noise[:, -1:] / math.sqrt(2))) / 2
            mode = (logits.softmax(1).cumsum(1)[:, :-1] < uniform).sum(1)
            chunks = chunks + deviations * noise[:, None, :-1].unflatten(2, self.shape)
        return chunks.gather(1, mode.view(-1, 1, 1, 1).expand(-1, 1, *self.shape))[:, 0]

    def loss(self, features: Conditioning, target: Target) -> dict[str, Tensor]:
        logits, means, deviations = self._gaussians(features)
        errors = (target.chunk[:, None] - means) / deviations
        surprise = (errors.square() + math.log(2 * math.pi)) / 2 + deviations.log()
        log_densities = -(surprise.sum(3) * target.weight[:, None]).sum(2)
        numbers = 1 if self.config.kind == "step" else math.prod(self.shape)
        return {"nll": -(logits.log_softmax(1) + log_densities).logsumexp(1).mean() / numbers}

    def _gaussians(self, features: Conditioning) -> tuple[Tensor, Tensor, Tensor]:
        """Logits [B, modes], and means and deviations [B, modes, T, A]."""
        output = self.layer(self.trunk(features.vector)).float()
        modes = output.unflatten(1, (self.config.modes, -1))
        means, raw = modes[..., 1:].unflatten(2, (2, *self.shape)).unbind(2)
        return modes[..., 0], means, functional.softplus(raw) + self._floor


class CategoricalHead(Head):
    """The logits of one discrete action."""

    is_categorical = True

    def __init__(self, config: HeadConfig, sizes: FeatureSizes, shape: tuple[int, int]) -> None:
        super().__init__(config, sizes, shape)
        self.layer = JoinedLinear(sizes.vector, shape[1])

    def forward(self, features: Conditioning, noise: Tensor | None) -> Tensor:
        return self.layer(features.vector)[:, None]

    def loss(self, features: Conditioning, target: Target) -> dict[str, Tensor]:
        log_probs = (self(features, None).log_softmax(2) * target.chunk).sum(2)
        return {"nll": -(log_probs * target.weight).mean()}
