"""Networks from uint8 pictures [N, C, H, W] to feature maps."""

import inspect
import math
from typing import Self

import torch
from torch import Tensor, nn

from deadreckon.nn.film import modulated
from deadreckon.nn.vision import VisionEncoder

_GROUP = 16  # Channels in a group of GroupNorm.
_LARGEST_MAP = 16
_MOST_SPECIAL_TOKENS = 16  # Class and register tokens, which come before the patches.


class ResNet(nn.Module):
    """A stem and residual blocks, with GroupNorm: BatchNorm's statistics do not suit an EMA.

    Args:
        blocks: The channels and the stride of each.
        condition: The width of a vector that scales and shifts each block's output (FiLM), or 0.
    """

    def __init__(
        self, stem: nn.Module, channels: int, blocks: list[tuple[int, int]], condition: int
    ) -> None:
        super().__init__()
        self.stem, self.blocks = stem, nn.ModuleList()
        for outputs, stride in blocks:
            self.blocks.append(_Block(channels, outputs, stride, condition))
            channels = outputs

    def forward(self, pictures: Tensor, condition: Tensor | None = None) -> Tensor:
        maps = self.stem(_centred(pictures))
        for block in self.blocks:
            maps = block(maps, condition)
        return maps


def resnet18(inputs: int, condition: int = 0, stages: int = 4) -> ResNet:
    """He et al. (2016), without its classifier. LIBERO's policies keep two `stages`."""
    stem = nn.Sequential(*_convolution(inputs, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    blocks = [(64 << n, stride) for n in range(stages) for stride in (2 if n else 1, 1)]
    return ResNet(stem, 64, blocks, condition)


def small_resnet(inputs: int, side: int, condition: int = 0) -> ResNet:
    """A twentieth of ResNet-18's work. It halves a picture until the map is fit for keypoints."""
    stem = nn.Sequential(nn.Conv2d(inputs, 32, 6, 4, 1), nn.GroupNorm(2, 32), nn.ReLU())
    halvings = max(0, math.ceil(math.log2(side / 4 / _LARGEST_MAP)))
    return ResNet(stem, 32, [(64, 2)] * halvings or [(64, 1)], condition)


class PretrainedBackbone(nn.Module):
    """A Hugging Face model. A transformer's patch tokens are laid out as a map.

    It stays in evaluation mode, so that small batches do not disturb its BatchNorm statistics.
    A `condition` of that width scales and shifts the map (FiLM), also if the model is frozen.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, fine_tune: bool, condition: int = 0) -> None:
        super().__init__()
        encoder = VisionEncoder(name)
        self.model = encoder.backbone.requires_grad_(fine_tune)
        for key, values in zip(("mean", "deviation"), encoder.pixel_statistics, strict=True):
            self.register_buffer(key, torch.tensor(values).view(-1, 1, 1))
        any_size = "interpolate_pos_encoding"
        takes = any_size in inspect.signature(self.model.forward).parameters
        self._options = {any_size: True} if takes else {}
        self.film = nn.Linear(condition, 2 * encoder.width) if condition else None

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, pictures: Tensor, condition: Tensor | None = None) -> Tensor:
        maps = self._maps(pictures)
        return maps if self.film is None else modulated(maps, self.film(condition))

    def _maps(self, pictures: Tensor) -> Tensor:
        pixels = (pictures / 255 - self.mean) / self.deviation
        states = self.model(pixel_values=pixels, **self._options)["last_hidden_state"]
        if states.ndim == 4:
            return states
        rows, columns = self._grid(states.shape[1], *pictures.shape[2:])
        return states[:, -rows * columns :].transpose(1, 2).unflatten(2, (rows, columns))

    def _grid(self, tokens: int, height: int, width: int) -> tuple[int, int]:
        """Plain transformers drop a partial patch. Hierarchical ones pad it, and merge patches."""
        patch = getattr(self.model.config, "patch_size", 16)
        grids = [(height // patch, width // patch)]
        grids += [(-(-height // (patch << n)), -(-width // (patch << n))) for n in range(4)]
        fitting = (grid for grid in grids if 0 <= tokens - math.prod(grid) <= _MOST_SPECIAL_TOKENS)
        return next(fitting, (1, tokens))


class SpatialSoftmax(nn.Module):
    """From a map [N, C, H, W] to where each of some keypoints lies in it, [N, 2 * keypoints].

    A controller needs positions, and a few hundred demonstrations cannot teach a dense layer to
    extract them (Levine et al., 2016).
    """

    grid: Tensor

    def __init__(self, shape: torch.Size, keypoints: int) -> None:
        super().__init__()
        channels, *sides = shape
        self.heat = nn.Conv2d(channels, keypoints, 1)
        axes = (torch.linspace(-1, 1, side) for side in sides)
        self.register_buffer("grid", torch.cartesian_prod(*axes), persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        return (self.heat(maps).flatten(2).softmax(-1) @ self.grid).flatten(1)


class SharedKeypoints(nn.Module):
    """Convolutions, and then where in the picture each channel fires, for any number of cameras.

    Its depth follows the longer `side`, so that its weights fit cameras of any aspect ratio.
    """

    def __init__(self, inputs: int, channels: int, side: int) -> None:
        super().__init__()
        self.layers, stride = nn.Sequential(), 1
        while not self.layers or side // stride > _LARGEST_MAP:
            outputs = 2 * inputs if self.layers else channels
            convolution = nn.Conv2d(inputs, outputs, 4, 2, 1)
            self.layers.extend([convolution, nn.GroupNorm(1, outputs), nn.ReLU()])
            inputs, stride = outputs, 2 * stride
        self.layers.append(nn.Conv2d(inputs, inputs, 3, padding=1))
        self.width = 2 * inputs

    def forward(self, pictures: Tensor) -> Tensor:
        """From [B, cameras, frames, height, width, 3] to [B, cameras * self.width]."""
        maps = self.layers(_centred(as_channels(pictures.flatten(0, 1))))
        axes = (torch.linspace(-2, 2, side, device=maps.device) for side in maps.shape[2:])
        grid = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=2).flatten(0, 1)
        return (maps.flatten(2).softmax(-1) @ grid).view(pictures.shape[0], -1)


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, condition: int) -> None:
        super().__init__()
        first, second = _convolution(inputs, outputs, 3, stride), _convolution(outputs, outputs, 3)
        self.residual = nn.Sequential(*first, nn.ReLU(), *second)
        changes = stride > 1 or inputs != outputs
        self.shortcut = nn.Sequential(*_convolution(inputs, outputs, 1, stride) if changes else ())
        self.film = nn.Linear(condition, 2 * outputs) if condition else None

    def forward(self, maps: Tensor, condition: Tensor | None) -> Tensor:
        maps = (self.shortcut(maps) + self.residual(maps)).relu()
        return maps if self.film is None else modulated(maps, self.film(condition))


def as_channels(frames: Tensor) -> Tensor:
    """[N, frames, H, W, 3] as [N, C, H, W]. In memory channels stay last, which is fastest."""
    return torch.cat(frames.unbind(1), dim=3).movedim(3, 1)


def _centred(pictures: Tensor) -> Tensor:
    return pictures.float().mul_(2 / 255).sub_(1)


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [convolution, nn.GroupNorm(outputs // _GROUP, outputs)]
