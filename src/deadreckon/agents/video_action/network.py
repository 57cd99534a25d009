"""The denoiser: a transformer over actions and patches of a future frame.

B is the batch, V the cameras, H the history and T the chunk. An image is what is diffused of one
frame: its pixels [3, height, width] from 0 to 1, or a VAE's latents [channels, height, width].
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from deadreckon.agents.video_action.config import HEAD_WIDTH, LEVELS, VideoActionConfig
from deadreckon.agents.video_action.encoders import Backbones, Keypoints, Own
from deadreckon.data.demos import Field


class Sizes(NamedTuple):
    """What a network's shapes follow, besides its config."""

    inputs: Mapping[str, Field]  # With the cameras cropped.
    cameras: Sequence[str]
    canvas: tuple[int, int]  # In pixels.
    state: int
    language: int
    action: int
    channels: int = 3  # Of an image.
    stride: int = 1  # Pixels to a side of one place in an image.


class Context(NamedTuple):
    """The present, encoded once for all the steps of a sample."""

    summary: Tensor  # [B, width]
    newest: Tensor  # [B, V, ...]: the images.
    patches: Tensor  # [B, V * patches, width]: those as tokens.


class Network(nn.Module):
    BOUND_TO_DATA = "sight", "state", "language", "cameras", "action_in", "action_out"
    """The parts whose shapes follow the number of cameras and the widths of the other inputs."""

    def __init__(self, config: VideoActionConfig, sizes: Sizes) -> None:
        super().__init__()
        shape, history, chunk = config.model.shape, config.history, config.chunk
        inputs, cameras, canvas, state, language, action, channels, stride = sizes
        width, self._across = shape.width, shape.image_size // shape.patch
        self._patch, self._grid = shape.patch // stride, [side // shape.patch for side in canvas]
        self.keypoints: Keypoints | None = None
        self.encoder: Own | Backbones | None = None
        if config.encoder:
            self.encoder = Own(config, inputs)
        elif config.vision.backbone:
            self.encoder = Backbones(config, {name: inputs[name] for name in cameras})
        if self.encoder:
            self.sight = nn.Linear(self.encoder.width, width)
        else:
            self.keypoints = Keypoints(3 * history, shape.channels, shape.image_size, canvas)
            self.sight = nn.Linear(len(cameras) * self.keypoints.width, width)
        self.state = nn.Linear(history * state + 1, width)
        self.language = nn.Linear(language, width, bias=False)
        self.summarise = _mlp(width, 4 * width, width)
        self.levels = _mlp(4, width, width)

        values = channels * self._patch**2
        self.present_in, self.frame_in = nn.Linear(values, width), nn.Linear(values, width)
        self.action_in = nn.Linear(action, width)
        self.cameras = nn.Parameter(torch.zeros(len(cameras), 1, width))
        # For a square, of which a canvas uses a part. So the weights fit any aspect ratio.
        self.places = nn.Parameter(torch.randn(self._across**2, width) * 0.5)
        self.times = nn.Parameter(torch.randn(chunk, width) * 0.5)
        self.blocks = nn.ModuleList(Block(width) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(width)
        self.frame_out = _zero_linear(width, values + self._patch**2)  # With an alpha channel.
        self.action_out = _zero_linear(width, action)
        count = config.model.registers
        self.register_tokens = nn.Parameter(torch.randn(count, width) * 0.5) if count else None

    def observe(self, seen: Tensor, newest: Tensor, state: Tensor, instruction: Tensor) -> Context:
        """From the encoder's features, the newest images [B, V, ...], state and instructions."""
        summary = self.sight(seen) + self.state(state) + self.language(instruction)
        rows, columns = self._grid
        places = self.places.unflatten(0, (self._across, -1))[:rows, :columns].flatten(0, 1)
        patches = self.present_in(self._patches(2 * newest - 1)) + places + self.cameras
        return Context(summary, newest, patches.flatten(1, 2))

    def forward(
        self, context: Context, noisy: Mapping[str, Tensor], level: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The clean "actions" [B, T, A] and "frame" [B, V, ...], from noisy ones at levels [B]."""
        angles = torch.stack([level["actions"], level["frame"]], dim=1) * (torch.pi / 2 / LEVELS)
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
            parts.append(self.register_tokens.expand(len(actions), -1, -1))
        tokens = torch.cat(parts, dim=1) + condition[:, None]
        for block in self.blocks:
            tokens = block(tokens, condition)
        actions, frame, *_ = self.norm(tokens).split([part.shape[1] for part in parts], dim=1)
        # Alpha blending over the newest frame, so that keeping a pixel needs no colour predicted.
        images = self._images(self.frame_out(frame))
        colour, alpha = images.split([images.shape[2] - 1, 1], dim=2)
        change = (alpha - 2).sigmoid() * (0.5 + colour - context.newest)
        return {"actions": self.action_out(actions), "frame": change}

    def _patches(self, images: Tensor) -> Tensor:
        """[B, V, ...] as [B, V, patches, values]."""
        return functional.pixel_unshuffle(images, self._patch).flatten(-2).transpose(-1, -2)

    def _images(self, patches: Tensor) -> Tensor:
        grid = patches.unflatten(1, (-1, *self._grid)).movedim(-1, 2)
        return functional.pixel_shuffle(grid, self._patch)


class Block(nn.Module):
    """Attention and an MLP, each scaled, shifted and gated by a condition [B, width] (adaLN)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.steer = nn.Sequential(nn.SiLU(), _zero_linear(width, 6 * width))
        self.attend, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = _mlp(width, 3 * width, width)

    def forward(self, tokens: Tensor, condition: Tensor) -> Tensor:
        modulation = self.steer(condition)[:, None].chunk(6, dim=-1)
        for layer, first in (self._attention, 0), (self.mlp, 3):
            scale, shift, gate = modulation[first : first + 3]
            normal = functional.layer_norm(tokens, tokens.shape[-1:])
            tokens = tokens.addcmul(layer(shift.addcmul(normal, 1 + scale)), 1 + gate)
        return tokens

    def _attention(self, tokens: Tensor) -> Tensor:
        heads = self.attend(tokens).unflatten(-1, (3, -1, HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value)
        return self.mix(attended.transpose(1, 2).flatten(2))


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
