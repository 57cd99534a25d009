"""Unified World Models (Zhu et al., 2025): a transformer denoises a chunk and the frames after it.

Each of the two has its own noise level, so either can be given, hidden or sampled. An image is what
is diffused of a frame: its pixels [3, height, width] from 0 to 1, or a VAE's latents. The cameras
share a canvas of whole patches. A future image is diffused as its change from the newest one.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from deadreckon import diffusion
from deadreckon.config.imitation import ATTENTION_WIDTH, NOISE_LEVELS, HeadConfig
from deadreckon.errors import InputError
from deadreckon.imitation.heads.base import Conditioning, FeatureSizes, Head, Target
from deadreckon.nn.blocks import zeroed
from deadreckon.nn.dit import AdaLNBlock, silu_mlp
from deadreckon.nn.inputs import JoinedLinear
from deadreckon.nn.vae import Vae

Modality = Literal["actions", "frame"]

SUMMARY = "(summary)"
"""The name of features that already have the transformer's width."""

# The shares of examples in which a modality is clean, and in which it is pure noise. Sampling
# always holds one modality at either of those levels.
_GIVEN, _HIDDEN = 0.2, 0.35


class _Context(NamedTuple):
    """The present, encoded once for all the steps of a sample."""

    summary: Tensor  # [B, width]
    newest: Tensor  # [B, cameras, ...]: the images.
    patches: Tensor  # [B, cameras * patches, width]: those as tokens.


class VideoHead(Head):
    samples = predicts_frames = True
    vae: Vae | None

    def __init__(
        self,
        config: HeadConfig,
        sizes: FeatureSizes,
        shape: tuple[int, int],
        registers: int = 0,
        vae: Vae | None = None,
    ) -> None:
        super().__init__(config, sizes, shape)
        channels, stride = (vae.channels, vae.stride) if vae else (3, 1)
        if not sizes.frames:
            raise InputError("The video head needs a camera, and none is among the inputs.")
        if config.patch % stride:
            raise InputError(f"The patch must be a multiple of {stride}, the VAE's stride.")
        vars(self)["vae"] = vae  # It is no child, as checkpoints do not hold it.
        self.motion = 1.0
        """The frames' mean squared change: the loss of predicting none."""
        self.diffusion = diffusion.Diffusion(diffusion.cosine_schedule(NOISE_LEVELS))
        sides = (max(each) for each in zip(*sizes.frames.values(), strict=True))
        self._grid = [-(-side // config.patch) for side in sides]
        self._patch = config.patch // stride
        width, values = config.width, channels * self._patch**2

        self.cameras = nn.Parameter(torch.zeros(len(sizes.frames), 1, width))
        # For a square, of which a canvas uses a part. So the weights fit any aspect ratio.
        self.places = nn.Parameter(torch.randn(max(self._grid) ** 2, width) * 0.5)
        self.times = nn.Parameter(torch.randn(shape[0], width) * 0.5)
        self.register_tokens = (
            nn.Parameter(torch.randn(registers, width) * 0.5) if registers else None
        )
        is_summary = SUMMARY in sizes.vector
        self.features_in = nn.Identity() if is_summary else JoinedLinear(sizes.vector, width)
        self.summarise, self.levels = silu_mlp(width, 4 * width, width), silu_mlp(4, width, width)
        self.present_in, self.frame_in = nn.Linear(values, width), nn.Linear(values, width)
        self.action_in = nn.Linear(shape[1], width)
        self.blocks = nn.ModuleList(
            AdaLNBlock(width, ATTENTION_WIDTH) for _ in range(config.layers)
        )
        self.norm = nn.LayerNorm(width)
        self.frame_out = zeroed(nn.Linear(width, values + self._patch**2))  # With an alpha channel.
        self.action_out = zeroed(nn.Linear(width, shape[1]))

    def forward(self, features: Conditioning, noise: Tensor | None) -> Tensor:
        assert noise is not None
        return self.sample("actions", features, self.config.temperature * noise)

    def loss(self, features: Conditioning, target: Target) -> dict[str, Tensor]:
        """The squared error in denoising each modality, where it was recorded."""
        context = self._context(features)
        clean = {"actions": target.chunk, "frame": self.images(target.future) - context.newest}
        assert target.has_future is not None
        known = {"actions": target.weight, "frame": target.has_future}
        level = {name: _levels(weights) for name, weights in known.items()}
        denoised = self._denoise(context, self.diffusion.corrupt(clean, level).noisy, level)
        errors = {
            k: ((denoised[k] - clean[k]).square().flatten(2).mean(2) * known[k]).mean()
            for k in clean
        }
        return errors | {"frame": errors["frame"] * self.config.frame_weight / self.motion}

    def sample(
        self, wanted: Modality, features: Conditioning, noise: Tensor, given: Tensor | None = None
    ) -> Tensor:
        """A chunk or images. The other of the two is `given`, or else hidden."""
        context, other = self._context(features), "frame" if wanted == "actions" else "actions"
        start: dict[str, Tensor] = {wanted: noise}
        if other == "frame":
            start[other] = 0 * context.newest if given is None else given - context.newest
        else:
            start[other] = noise.new_zeros(len(noise), *self.shape) if given is None else given
        found = diffusion.sample(
            self.diffusion,
            lambda noisy, level: self._denoise(context, noisy, level),
            start,
            steps=self.config.sampling_steps,
            held={other: NOISE_LEVELS if given is None else 0},
        )[wanted]
        return found if wanted == "actions" else context.newest + found

    def images(self, frames: Sequence[Tensor]) -> Tensor:
        """[B, cameras, ...], from each camera's cropped frames [B, height, width, 3]."""
        pictures = self.on_canvas(frames).movedim(4, 2) / 255
        return self.vae.encode(pictures) if self.vae else pictures

    def frames(self, images: Tensor) -> Tensor:
        """Canvases of uint8 [B, cameras, height, width, 3]."""
        pictures = self.vae.decode(images) if self.vae else images
        return (pictures.clamp(0, 1).movedim(-3, -1) * 255).round().byte()

    def on_canvas(self, frames: Sequence[Tensor]) -> Tensor:
        """Each camera's [B, ..., h, w, 3], padded with black, as [B, cameras, ..., H, W, 3]."""
        height, width = (count * self.config.patch for count in self._grid)
        spare = [(0, 0, 0, width - each.shape[-2], 0, height - each.shape[-3]) for each in frames]
        return torch.stack([*map(functional.pad, frames, spare)], dim=1)

    def _context(self, features: Conditioning) -> _Context:
        (rows, columns), newest = self._grid, self.images(features.frames)
        places = self.places.unflatten(0, (max(self._grid), -1))[:rows, :columns].flatten(0, 1)
        patches = self.present_in(self._patches(2 * newest - 1)) + places + self.cameras
        return _Context(self.features_in(features.vector), newest, patches.flatten(1, 2))

    def _denoise(
        self, context: _Context, noisy: Mapping[str, Tensor], level: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The clean "actions" and "frame", from noisy ones at levels [B]."""
        angles = torch.stack([level["actions"], level["frame"]], 1) * (torch.pi / 2 / NOISE_LEVELS)
        # At the top level there is only noise, and a model that sees it would learn to echo it.
        of_actions, of_frame = angles.cos()[..., None, None].unbind(1)
        actions = self.action_in(noisy["actions"]) * of_actions
        # The pooled actions join the adaLN condition, since every patch depends on them.
        present = context.summary + actions.mean(1)
        levels = self.levels(torch.cat([angles.cos(), angles.sin()], dim=1))
        condition = present + self.summarise(present) + levels
        frame = self.frame_in(self._patches(noisy["frame"])).flatten(1, 2) * of_frame
        parts = [actions + self.times, frame + context.patches]
        if self.register_tokens is not None:
            parts.append(self.register_tokens.expand(actions.shape[0], -1, -1))
        tokens = torch.cat(parts, dim=1) + condition[:, None]
        for block in self.blocks:
            tokens = block(tokens, condition)
        actions, frame, *_ = self.norm(tokens).split([part.shape[1] for part in parts], dim=1)
        # Alpha blending over the newest frame, so that keeping a pixel needs no colour predicted.
        grid = self.frame_out(frame).unflatten(1, (-1, *self._grid)).movedim(4, 2)
        images = functional.pixel_shuffle(grid.flatten(0, 1), self._patch)
        images = images.unflatten(0, grid.shape[:2])
        colour, alpha = images.split([images.shape[2] - 1, 1], dim=2)
        change = (alpha - 2).sigmoid() * (0.5 + colour - context.newest)
        return {"actions": self.action_out(actions), "frame": change}

    def _patches(self, images: Tensor) -> Tensor:
        """[B, cameras, ...] as [B, cameras, patches, values]."""
        patches = functional.pixel_unshuffle(images.flatten(0, 1), self._patch)
        return patches.flatten(2).transpose(1, 2).unflatten(0, images.shape[:2])


def _levels(known: Tensor) -> Tensor:
    """A noise level for each example. What was not recorded is hidden."""
    share = (torch.rand(len(known), device=known.device) - _GIVEN) / (1 - _GIVEN - _HIDDEN)
    drawn = (share * NOISE_LEVELS).ceil().clamp(0, NOISE_LEVELS).long()
    return drawn.where(known.any(1), NOISE_LEVELS)
