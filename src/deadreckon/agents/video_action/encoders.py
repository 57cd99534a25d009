"""Observation encoders: from each camera's recent frames to one vector."""

from collections.abc import Mapping

import gymnasium as gym
import torch
from torch import Tensor, nn

from deadreckon.agents.video_action.config import VideoActionConfig
from deadreckon.config.imitation import VisionConfig
from deadreckon.data.demos import Field
from deadreckon.imitation.datasets import box_of
from deadreckon.imitation.vision import Cameras
from deadreckon.nn.encoders import OwnEncoder

_LARGEST_MAP = 16


class Keypoints(nn.Module):
    """Convolutions, and then where in the picture each channel fires (a spatial softmax).

    One serves every camera. Its depth follows `side`, and not the canvas, so that its weights fit
    cameras of any aspect ratio.
    """

    grid: Tensor

    def __init__(self, inputs: int, channels: int, side: int, canvas: tuple[int, int]) -> None:
        super().__init__()
        self.layers, stride = nn.Sequential(), 1
        while not self.layers or side // stride > _LARGEST_MAP:
            outputs = 2 * inputs if self.layers else channels
            convolution = nn.Conv2d(inputs, outputs, 4, 2, 1)
            self.layers.extend([convolution, nn.GroupNorm(1, outputs), nn.ReLU()])
            inputs, stride = outputs, 2 * stride
        self.layers.append(nn.Conv2d(inputs, inputs, 3, padding=1))
        self.width = 2 * inputs
        axes = (torch.linspace(-2, 2, length // stride) for length in canvas)
        self.register_buffer("grid", torch.cartesian_prod(*axes), persistent=False)

    def forward(self, pictures: Tensor) -> Tensor:
        """From pictures [B, V, H, 3, height, width], from 0 to 1, to [B, V * self.width]."""
        maps = self.layers((2 * pictures - 1).flatten(0, 1).flatten(1, 2))
        return (maps.flatten(2).softmax(-1) @ self.grid).view(len(pictures), -1)


class Backbones(nn.Module):
    """The camera encoders that the other imitation agents have."""

    def __init__(self, config: VideoActionConfig, cameras: Mapping[str, Field]) -> None:
        super().__init__()
        vision, self._names = config.vision, [*cameras]
        assert vision.backbone
        shared = VisionConfig(
            backbone=vision.backbone,
            fine_tune=vision.fine_tune,
            crop=1,  # The cameras' shapes are those after the crop.
            keypoints=vision.keypoints,
        )
        self.cameras = Cameras(shared, [field.shape for field in cameras.values()], config.history)
        self.width = self.cameras.sizes.vector

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        return self.cameras([observation[name] for name in self._names]).vector


class Own(nn.Module):
    """A user's encoder. It gets every input raw, as it does from the other imitation agents."""

    def __init__(self, config: VideoActionConfig, inputs: Mapping[str, Field]) -> None:
        super().__init__()
        assert config.encoder
        space = gym.spaces.Dict([(name, box_of(field)) for name, field in inputs.items()])
        self.own = OwnEncoder(config.encoder, space, config.history)
        self.width = self.own.width

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        raw = {k: v if v.dtype == torch.uint8 else v.float() for k, v in observation.items()}
        return self.own(raw)
