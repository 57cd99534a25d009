"""Diffusion Policy (Chi et al., 2023): a chunk is denoised, conditioned on the features."""

import math

import torch
from torch import Tensor, nn

from deadreckon import diffusion
from deadreckon.config.imitation import NOISE_LEVELS, HeadConfig
from deadreckon.imitation.heads.base import Conditioning, FeatureSizes, Head, Target, residual_mlp
from deadreckon.nn.inputs import JoinedLinear
from deadreckon.nn.unet import UNet

_FREQUENCIES = 16


class DiffusionHead(Head):
    """It predicts the velocity, which stays accurate with few DDIM steps.

    A velocity holds the noise of every number, which a narrow MLP cannot carry. For a chunk that
    large it predicts the chunk itself, whose numbers vary together.
    """

    samples = True
    waves: Tensor

    def __init__(self, config: HeadConfig, sizes: FeatureSizes, shape: tuple[int, int]) -> None:
        super().__init__(config, sizes, shape)
        width = config.width
        is_narrow = config.denoiser == "mlp" and 2 * math.prod(shape) > width
        betas = diffusion.cosine_schedule(NOISE_LEVELS)
        self.diffusion = diffusion.Diffusion(betas, "clean" if is_narrow else "velocity")
        self._draws = config.draws or (4 if sizes.frames else 1)
        levels = torch.linspace(0, 1, NOISE_LEVELS + 1)
        angles = levels.outer(torch.logspace(0, 1.5, _FREQUENCIES))
        self.register_buffer("waves", torch.cat([angles.sin(), angles.cos()], 1), persistent=False)
        self.level_in = nn.Linear(2 * _FREQUENCIES, width)
        self.features_in = JoinedLinear(sizes.vector, width)
        denoiser = UNet if config.denoiser == "unet" else _MLPDenoiser
        self.denoiser = denoiser(shape, width, config.layers)

    def forward(self, features: Conditioning, noise: Tensor | None) -> Tensor:
        denoiser = self._conditioned(self.features_in(features.vector))
        assert noise is not None
        start = self.config.temperature * noise
        return diffusion.sample(self.diffusion, denoiser, start, steps=self.config.sampling_steps)

    def loss(self, features: Conditioning, target: Target) -> dict[str, Tensor]:
        denoiser = self._conditioned(self.features_in(features.vector).repeat(self._draws, 1))
        errors = self.diffusion.loss(denoiser, target.chunk.repeat(self._draws, 1, 1))
        return {"denoising": (errors.mean(2) * target.weight.repeat(self._draws, 1)).mean()}

    def _conditioned(self, condition: Tensor) -> diffusion.process.Denoiser:
        return lambda noisy, level: self.denoiser(
            noisy, condition + self.level_in(self.waves[level])
        )


class _MLPDenoiser(nn.Module):
    def __init__(self, shape: tuple[int, int], width: int, layers: int) -> None:
        super().__init__()
        self.chunk_in = nn.Linear(math.prod(shape), width)
        self.blocks = residual_mlp(width, layers)
        self.chunk_out = nn.Linear(width, math.prod(shape))

    def forward(self, noisy: Tensor, condition: Tensor) -> Tensor:
        hidden = self.blocks(self.chunk_in(noisy.flatten(1)) + condition)
        return self.chunk_out(hidden).view_as(noisy)
