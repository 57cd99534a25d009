"""Random crops, shifts and colour jitter. Pictures are uint8 [B, frames, height, width, 3]."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from deadreckon import imports
from deadreckon.errors import InputError
from deadreckon.nn.encoders import described

if TYPE_CHECKING:
    from deadreckon.config.imitation import AugmentConfig

_LUMA = 0.299, 0.587, 0.114


class Augmentation:
    """It draws from torch's global generator, which a run's checkpoints hold."""

    def __init__(self, config: "AugmentConfig", crop: float = 1.0) -> None:
        self._config, self._crop = config, crop
        self._hook = config.hook and imports.resolve(config.hook, "augment.hook")

    def __call__(self, pictures: Tensor) -> Tensor:
        config = self._config
        if self._crop < 1 or config.shift:
            pictures = random_crop(pictures, self._crop, config.shift)
        if config.jitter:
            pictures = colour_jitter(pictures, config.jitter)
        if not self._hook:
            return pictures
        changed = self._hook(pictures)
        if described(changed) != described(pictures):
            raise InputError(
                f"augment.hook was given {described(pictures)} and must return the like, not "
                f"{described(changed)}."
            )
        return changed


def cropped_side(side: int, share: float) -> int:
    return round(int(side) * share)


def centre_crop(pictures: Tensor, share: float) -> Tensor:
    for axis in -3, -2:
        kept = cropped_side(side := pictures.shape[axis], share)
        pictures = pictures.narrow(axis, (side - kept) // 2, kept)
    return pictures


def random_crop(pictures: Tensor, share: float, shift: int = 0) -> Tensor:
    """The crop may pass the picture's edge by `shift` pixels."""
    count, frames, height, width, channels = pictures.shape
    device = pictures.device

    def places(side: int) -> Tensor:
        kept = cropped_side(side, share)
        start = torch.randint(-shift, side - kept + shift + 1, (count, 1, 1), device=device)
        return (start + torch.arange(kept, device=device)).clamp(0, side - 1)

    # Whole rows and then columns, which is several times as fast as both at once.
    tops = height * torch.arange(count * frames, device=device).view(count, frames, 1)
    rows = pictures.reshape(-1, width * channels).index_select(0, (tops + places(height)).flatten())
    rows = rows.view(count, -1, width * channels)
    columns = channels * places(width)[..., None] + torch.arange(channels, device=device)
    kept = rows.gather(2, columns.flatten(2).expand(-1, rows.shape[1], -1))
    return kept.view(count, frames, -1, *columns.shape[2:])


def colour_jitter(pictures: Tensor, most: float) -> Tensor:
    draws = torch.rand(3, len(pictures), 1, 1, 1, 1, device=pictures.device)
    brightness, contrast, saturation = 1 + most * (2 * draws - 1)
    colour = pictures * brightness
    grey = sum(weight * colour[..., n, None] for n, weight in enumerate(_LUMA))
    assert isinstance(grey, Tensor)
    mean = grey.mean((1, 2, 3), keepdim=True)
    return mean.lerp(grey.lerp(colour, saturation), contrast).round_().clamp_(0, 255).byte()
