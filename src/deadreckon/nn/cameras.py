"""From the recent frames of some cameras to features."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from deadreckon.nn.backbones import (
    PretrainedBackbone,
    SpatialSoftmax,
    as_channels,
    resnet18,
    small_resnet,
)
from deadreckon.nn.encoders import trying
from deadreckon.nn.inputs import PerInput

if TYPE_CHECKING:
    from deadreckon.config.imitation import VisionConfig

_CELL = 32  # Pixels a side, as in the last map of a ResNet.


class CameraEncoder(nn.Module):
    """A backbone and a spatial softmax for each camera. All share a pretrained backbone.

    Args:
        shapes: Each camera's height and width, after the crop.
        history: Frames of each. The small backbone takes them as channels, to run only once.
        condition: The width of a vector, such as an instruction's, for FiLM. 0 is none.
    """

    def __init__(
        self,
        config: "VisionConfig",
        shapes: Mapping[str, Sequence[int]],
        history: int,
        condition: int = 0,
    ) -> None:
        super().__init__()
        sizes = [[*shape] for shape in shapes.values()]
        self._stack = history if config.backbone == "small" else 1
        inputs = 3 * self._stack
        self.names, backbones = [*shapes], _backbones(config, sizes, inputs, condition)
        is_shared = isinstance(backbones[0], PretrainedBackbone)
        self.backbones = PerInput(["(all)"] if is_shared else self.names, backbones)
        self.keypoints = PerInput(self.names)
        blank = torch.zeros(1, condition) if condition else None
        pictures = {
            name: torch.zeros(1, history, *size, 3, dtype=torch.uint8)
            for name, size in zip(self.names, sizes, strict=True)
        }
        with trying(self, f"The backbone {config.backbone} cannot take pictures of {sizes}"):
            for maps in self._maps(pictures, blank):
                self.keypoints.append(SpatialSoftmax(maps.shape[1:], config.keypoints))
            points, cells = self(pictures, blank, cells=True)
        self.widths = {name: each.shape[1] for name, each in zip(self.names, points, strict=True)}
        assert cells is not None
        self.cells = tuple(cells.shape[1:])

    def forward(
        self, pictures: Mapping[str, Tensor], condition: Tensor | None = None, cells: bool = False
    ) -> tuple[list[Tensor], Tensor | None]:
        """Each camera's keypoints [B, width], from cropped uint8 [B, history, height, width, 3].

        With `cells`, also the newest frames' feature maps as tokens [B, N, C].
        """
        points, tokens = [], []
        found = zip(self.names, self._maps(pictures, condition), self.keypoints, strict=True)
        for name, maps, keypoints in found:
            count, _, height, *_ = pictures[name].shape
            points.append(keypoints(maps).reshape(count, -1))
            if cells:
                newest = maps.unflatten(0, (count, -1))[:, -1]
                merged = max(1, round(_CELL * maps.shape[2] / height))
                tokens.append(functional.avg_pool2d(newest, merged, ceil_mode=True).flatten(2))
        return points, torch.cat(tokens, dim=2).transpose(1, 2) if cells else None

    def _maps(self, pictures: Mapping[str, Tensor], condition: Tensor | None) -> list[Tensor]:
        maps = []
        for number, name in enumerate(self.names):
            stacks = pictures[name].unflatten(1, (-1, self._stack))
            pixels = as_channels(stacks.flatten(0, 1))
            each = (
                condition if condition is None else condition.repeat_interleave(stacks.shape[1], 0)
            )
            maps.append(self.backbones[number % len(self.backbones)](pixels, each))
        return maps


def _backbones(
    config: "VisionConfig", sizes: list[list[int]], inputs: int, condition: int
) -> list[nn.Module]:
    if config.backbone == "small":
        return [small_resnet(inputs, max(size), condition) for size in sizes]
    if config.backbone == "resnet18":
        return [resnet18(inputs, condition, config.stages) for _ in sizes]
    assert config.backbone
    return [PretrainedBackbone(config.backbone, config.fine_tune, condition)]
