"""The sizes of a camera's frames: as they are read, as they are cropped, and on the canvas.

The canvas is a whole number of patches, and the same for every camera. A cropped frame lies in its
top left corner.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np
from torch import Tensor
from torch.nn import functional

from deadreckon.agents.video_action.config import VideoActionConfig
from deadreckon.data import demos
from deadreckon.data.demos.episodes import Column
from deadreckon.data.demos.views import Blank, coloured
from deadreckon.imitation.augmentation import centre_crop

Size = tuple[int, int]  # Height and width.

_NARROWEST = 4  # The most that one side may be of the other.
_STRETCH = 1.05  # A frame whose aspect ratio is off by no more than this needs no bars.


class Framing:
    def __init__(self, config: VideoActionConfig, cameras: Mapping[str, demos.Field]) -> None:
        shape, self._crop = config.model.shape, config.vision.crop
        self._keeps_aspect = config.model.keep_aspect
        self.cropped = {
            name: _scaled(field.shape if self._keeps_aspect else (1, 1), shape.image_size)
            for name, field in cameras.items()
        }
        """What the network sees of each camera."""
        self.sizes = {
            name: (round(height / self._crop), round(width / self._crop))
            for name, (height, width) in self.cropped.items()
        }
        """What each is resized to, before the crop."""
        height, width = (max(sides) for sides in zip(*self.cropped.values(), strict=True))
        self.canvas = height + -height % shape.patch, width + -width % shape.patch

    def fit(self, camera: str, frames: np.ndarray) -> np.ndarray:
        """Live frames [N, H, W, C], as training reads them."""
        frames, size = coloured(frames), self.sizes[camera]
        frames = _letterboxed(frames, self._with_bars(camera, frames.shape[1:3]))
        return frames if frames.shape[1:3] == size else demos.resize(frames, size)

    def letterboxed(self, episode: demos.Episode) -> demos.Episode:
        """With black bars on any camera whose shape is not the model's, as plain video's may be."""
        columns = dict(episode.columns)
        for name in self.sizes:
            column = columns[name]
            size = self._with_bars(name, column.field.shape[:2])
            if size != column.field.shape[:2] and not isinstance(column, Blank):
                columns[name] = _Letterboxed(column, size)
        return dataclasses.replace(episode, columns=columns)

    def centred(self, frames: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Views of the centre crop of each camera's frames [..., H, W, 3]. Other keys stay."""
        return {**frames, **{name: centre_crop(frames[name], self._crop) for name in self.sizes}}

    def on_canvas(self, frames: Tensor) -> Tensor:
        """Cropped frames [..., h, w, 3], padded with black."""
        below, beside = self.canvas[0] - frames.shape[-3], self.canvas[1] - frames.shape[-2]
        return functional.pad(frames, (0, 0, 0, beside, 0, below)) if below or beside else frames

    def pasted(self, canvases: Tensor, under: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Whole frames from canvases [B, V, H, W, 3]. Outside the crop they show `under`."""
        whole = {name: under[name].clone() for name in self.sizes}
        for number, crop in enumerate(self.centred(whole).values()):
            crop.copy_(canvases[:, number, : crop.shape[1], : crop.shape[2]])
        return whole

    def _with_bars(self, camera: str, size: tuple[int, ...]) -> Size:
        (height, width), (tall, wide) = size, self.sizes[camera]
        wider = width * tall / (height * wide)
        if not self._keeps_aspect or 1 / _STRETCH <= wider <= _STRETCH:
            return height, width
        return (round(height * wider), width) if wider > 1 else (height, round(width / wider))


def _scaled(shape: tuple[int, ...], longest: int) -> Size:
    scale = longest / max(shape[:2])
    height, width = (max(longest // _NARROWEST, round(side * scale)) for side in shape[:2])
    return height, width


def _letterboxed(frames: np.ndarray, size: Size) -> np.ndarray:
    if frames.shape[1:3] == size:
        return frames
    spare = (new - old for new, old in zip(size, frames.shape[1:3], strict=True))
    return np.pad(frames, [(0, 0), *((n // 2, n - n // 2) for n in spare), (0, 0)])


class _Letterboxed:
    def __init__(self, inner: Column, size: Size) -> None:
        self.file, self._inner, self._size = inner.file, inner, size
        self.field = demos.Field((*size, inner.field.shape[2]), "uint8")

    def read(self, steps: np.ndarray) -> np.ndarray:
        return _letterboxed(self._inner.read(steps), self._size)
