"""From the recent frames of some cameras to features."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from deadreckon.config.imitation import VisionConfig
from deadreckon.data.demos import Field
from deadreckon.imitation.augmentation import cropped_side
from deadreckon.nn.backbones import PretrainedBackbone, SpatialSoftmax, resnet18, small_resnet
from deadreckon.nn.encoders import trying
from deadreckon.optim.parameters import adamw, frozen

_CELL = 32  # Pixels a side, as in the last map of a ResNet.
_FINE_TUNING = 0.01  # Of the learning rate.


class Features(NamedTuple):
    """What a head is conditioned on."""

    vector: Tensor  # [B, F]
    cells: Tensor | None = None  # [B, N, C]: the cameras' feature maps, for a head that attends.


class FeatureSizes(NamedTuple):
    vector: int
    cells: int = 0
    channels: int = 0


def shrunk(inputs: Mapping[str, Field], longest_side: int) -> dict[str, Field]:
    """The inputs with each camera in colour, and within `longest_side` at its own aspect ratio."""

    def camera(height: int, width: int, _: int) -> Field:
        scale = min(1, longest_side / max(height, width))
        return Field((max(16, round(height * scale)), max(16, round(width * scale)), 3), "uint8")

    return {name: camera(*f.shape) if f.is_image else f for name, f in inputs.items()}


class Cameras(nn.Module):
    """A backbone and a spatial softmax for each camera. All share a pretrained backbone.

    Args:
        shapes: Each camera's, before the crop.
        history: Frames of each. The small backbone takes them as channels, to run only once.
        condition: The width of a vector, such as an instruction's, for FiLM. 0 is none.
        stages: How many of resnet18's four to keep.
    """

    def __init__(
        self,
        config: VisionConfig,
        shapes: Sequence[Sequence[int]],
        history: int,
        condition: int = 0,
        stages: int = 4,
    ) -> None:
        super().__init__()
        sizes = [[cropped_side(side, config.crop) for side in shape[:2]] for shape in shapes]
        self._stack = history if config.backbone == "small" else 1
        inputs = 3 * self._stack
        self.backbones = nn.ModuleList(_backbones(config, sizes, inputs, condition, stages))
        self.keypoints = nn.ModuleList()
        blank = torch.zeros(1, condition) if condition else None
        pictures = [torch.zeros(1, history, *size, 3, dtype=torch.uint8) for size in sizes]
        with trying(self, f"The backbone {config.backbone} cannot take pictures of {sizes}"):
            for maps in self._maps(pictures, blank):
                self.keypoints.append(SpatialSoftmax(maps.shape[1:], config.keypoints))
            vector, cells = self(pictures, blank)
        self.sizes = FeatureSizes(vector.shape[1], *cells.shape[1:])

    def forward(self, pictures: Sequence[Tensor], condition: Tensor | None = None) -> Features:
        """Each camera's pictures are uint8 [B, history, height, width, 3], and already cropped."""
        points, cells, count = [], [], pictures[0].shape[0]
        found = zip(pictures, self._maps(pictures, condition), self.keypoints, strict=True)
        for frames, maps, keypoints in found:
            points.append(keypoints(maps).reshape(count, -1))
            newest = maps.unflatten(0, (count, -1))[:, -1]
            merged = max(1, round(_CELL * maps.shape[2] / frames.shape[2]))
            cells.append(functional.avg_pool2d(newest, merged, ceil_mode=True).flatten(2))
        return Features(torch.cat(points, dim=1), torch.cat(cells, dim=2).transpose(1, 2))

    def _maps(self, pictures: Sequence[Tensor], condition: Tensor | None) -> list[Tensor]:
        maps = []
        for number, frames in enumerate(pictures):
            stacks = frames.unflatten(1, (-1, self._stack))
            # Channels stay last in memory, where convolutions are fastest.
            channels = torch.cat(stacks.flatten(0, 1).unbind(1), dim=3)
            pixels = channels.movedim(3, 1).float().div_(255)
            each = (
                condition if condition is None else condition.repeat_interleave(stacks.shape[1], 0)
            )
            maps.append(self.backbones[number % len(self.backbones)](pixels, each))
        return maps


def adamw_with_backbones(model: nn.Module, lr: float, weight_decay: float) -> torch.optim.AdamW:
    """`adamw`, with a lower rate for the pretrained weights, which a full one would wipe out."""
    pretrained = [part for part in model.modules() if isinstance(part, PretrainedBackbone)]
    tuned = [each for part in pretrained for each in part.model.parameters() if each.requires_grad]
    with frozen(*tuned):
        optimizer = adamw(model, lr, weight_decay)
    if tuned:
        optimizer.add_param_group({"params": tuned, "lr": lr * _FINE_TUNING, "weight_decay": 0.0})
    return optimizer


def _backbones(
    config: VisionConfig, sizes: list[list[int]], inputs: int, condition: int, stages: int
) -> list[nn.Module]:
    if config.backbone == "small":
        return [small_resnet(inputs, max(size), condition) for size in sizes]
    if config.backbone == "resnet18":
        return [resnet18(inputs, condition, stages) for _ in sizes]
    return [PretrainedBackbone(config.backbone, config.fine_tune, condition)]
