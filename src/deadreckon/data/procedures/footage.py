"""Frames of video files and pictures, upright, as uint8 [H, W, 3]."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from deadreckon.data.decoding import Converter, Decoder, open_video
from deadreckon.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi"),
    *(".mpg", ".mpeg", ".mts", ".ts", ".wmv", ".flv", ".ogv"),
)

_ROUNDING = 1e-3  # Seconds. Containers round their timestamps, the coarsest to milliseconds.


def duration(file: Path) -> float:
    """In seconds."""
    with _decoding(file) as (decoder, _):
        return decoder.duration()


def is_past(seconds: float, length: float) -> bool:
    """Whether a time lies beyond a video's `length`, which people round up to a whole second."""
    return seconds > math.ceil(length - _ROUNDING) + _ROUNDING


def row_count(length: float, rate: float) -> int:
    """Feature rows in a video of `length` seconds. Row k shows the time k / `rate`."""
    return math.floor((length + _ROUNDING) * rate) + 1


def frames_at(file: Path, times: Iterable[float]) -> Iterator[np.ndarray]:
    """The frame on show at each of these ascending times, in seconds from the first frame.

    It decodes from the beginning, since a seek lands on the wrong frame in some codecs.
    """
    with _decoding(file) as (decoder, aspect):
        shown, frames, convert = decoder.first(), iter(decoder), Converter()
        origin, coming = decoder.time(shown), next(frames, None)
        for time in times:
            while coming and decoder.time(coming) - origin <= time + _ROUNDING:
                shown, coming = coming, next(frames, None)
            if not coming and time > (end := decoder.end(shown) - origin) + 1:
                raise ValueError(f"its frames stop at {end:.1f} s")
            yield np.ascontiguousarray(convert(shown, convert.size(shown, aspect)))


def read_picture(source: "Path | Image") -> np.ndarray:
    from PIL import Image, ImageOps

    try:
        with Image.open(source) if isinstance(source, Path) else source.copy() as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # Pillow would clip 16-bit grey, not scale it.
                upright = Image.fromarray((np.array(upright) >> 8).astype(np.uint8))
            return np.array(upright.convert("RGB"))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or "it is damaged, or not a picture"
        raise InputError(f"Cannot read {source}: {reason}.") from error


@contextlib.contextmanager
def _decoding(file: Path) -> Iterator[tuple[Decoder, float]]:
    """Also gives a pixel's width over its height."""
    try:
        with open_video(file) as (container, stream):
            yield Decoder(container, stream, skips=False), float(stream.sample_aspect_ratio or 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read the video {file}: {reason}.") from error
