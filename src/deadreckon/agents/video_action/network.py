"""The denoiser: a transformer over actions and patches of a future frame.

B is the batch, V the cameras, H the history and T the chunk. A picture is [3, side, side].
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from deadreckon.agents.video_action.config import HEAD_WIDTH, LEVELS, VideoActionConfig

_LARGEST_MAP = 16


class Context(NamedTuple):
    """The present, encoded once for all the steps of a sample."""

    summary: Tensor  # [B, width]
    newest: Tensor  # [B, V, ...]: the pictures.
    patches: Tensor  # [B, V * patches, width]: those as tokens.


class Network(nn.Module):
    BOUND_TO_DATA = "sight", "state", "language", "cameras", "action_in", "action_out"
    """The parts whose shapes follow the number of cameras and the widths of the other inputs."""

    def __init__(
        self, config: VideoActionConfig, cameras: int, state: int, language: int, action: int
    ) -> None:
        super().__init__()
        shape, history, chunk = config.model.shape, config.history, config.chunk
        width, self._patch, self._across = shape.width, shape.patch, shape.image_size // shape.patch
        self.keypoints = Keypoints(3 * history, shape.channels, shape.image_size)
        self.sight = nn.Linear(cameras * self.keypoints.width, width)
        self.state = nn.Linear(history * state + 1, width)
        self.language = nn.Linear(language, width, bias=False)
        self.summarise = _mlp(width, 4 * width, width)
        self.levels = _mlp(4, width, width)

        pixels = 3 * shape.patch**2
        self.present_in, self.frame_in = nn.Linear(pixels, width), nn.Linear(pixels, width)
        self.action_in = nn.Linear(action, width)
        self.cameras = nn.Parameter(torch.zeros(cameras, 1, width))
        self.places = nn.Parameter(torch.randn(self._across**2, width) * 0.5)
        self.times = nn.Parameter(torch.randn(chunk, width) * 0.5)
        self.blocks = nn.ModuleList(Block(width) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(width)
        self.frame_out = _zero_linear(width, pixels * 4 // 3)  # RGB and alpha.
        self.action_out = _zero_linear(width, action)

    def observe(self, frames: Tensor, state: Tensor, instruction: Tensor) -> Context:
        """From pictures [B, V, H, ...] from 0 to 1, state [B, ...] and instructions [B, ...]."""
        newest, frames = frames[:, :, -1], 2 * frames - 1
        points = self.keypoints(frames.flatten(0, 1).flatten(1, 2)).view(len(frames), -1)
        summary = self.sight(points) + self.state(state) + self.language(instruction)
        patches = self.present_in(self._patches(frames[:, :, -1])) + self.places + self.cameras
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
        tokens = torch.cat([actions + self.times, frame + context.patches], dim=1)
        tokens = tokens + condition[:, None]
        for block in self.blocks:
            tokens = block(tokens, condition)
        actions, frame = self.norm(tokens).split([actions.shape[1], frame.shape[1]], dim=1)
        # Alpha blending over the newest frame, so that keeping a pixel needs no colour predicted.
        colour, alpha = self._pictures(self.frame_out(frame)).split([3, 1], dim=2)
        change = (alpha - 2).sigmoid() * (0.5 + colour - context.newest)
        return {"actions": self.action_out(actions), "frame": change}

    def _patches(self, pictures: Tensor) -> Tensor:
        """[B, V, ...] as [B, V, patches, pixels]."""
        return functional.pixel_unshuffle(pictures, self._patch).flatten(-2).transpose(-1, -2)

    def _pictures(self, patches: Tensor) -> Tensor:
        grid = patches.unflatten(1, (-1, self._across, self._across)).movedim(-1, 2)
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


class Keypoints(nn.Module):
    """Convolutions, and then where in the picture each channel fires (a spatial softmax).

    A controller needs positions, and a few hundred demonstrations cannot teach a dense layer to
    extract them.
    """

    grid: Tensor

    def __init__(self, inputs: int, channels: int, side: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        while not self.layers or side > _LARGEST_MAP:
            outputs = 2 * inputs if self.layers else channels
            convolution = nn.Conv2d(inputs, outputs, 4, 2, 1)
            self.layers.extend([convolution, nn.GroupNorm(1, outputs), nn.ReLU()])
            inputs, side = outputs, side // 2
        self.layers.append(nn.Conv2d(inputs, inputs, 3, padding=1))
        self.width = 2 * inputs
        axis = torch.linspace(-2, 2, side)
        self.register_buffer("grid", torch.cartesian_prod(axis, axis), persistent=False)

    def forward(self, pictures: Tensor) -> Tensor:
        return (self.layers(pictures).flatten(2).softmax(-1) @ self.grid).flatten(1)


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
