"""Frames of video files and pictures, upright, as uint8 [H, W, 3]."""

import contextlib
import math
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from deadreckon.errors import InputError

if TYPE_CHECKING:
    from av import VideoFrame
    from PIL.Image import Image

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi"),
    *(".mpg", ".mpeg", ".mts", ".ts", ".wmv", ".flv", ".ogv"),
)

_ROUNDING = 1e-3  # Seconds. Containers round their timestamps, the coarsest to milliseconds.


class _Shown(NamedTuple):
    frame: "VideoFrame"
    start: float  # In seconds.
    end: float
    aspect: float  # A pixel's width over its height.

    def picture(self) -> np.ndarray:
        """As a player shows it: with square pixels, and turned as a phone's metadata says."""
        frame = self.frame
        pixels = frame.to_ndarray(width=round(frame.width * self.aspect), format="rgb24")
        return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


def duration(file: Path) -> float:
    """In seconds, from the packets, because a header may lack it or outlive a cut-off file."""
    with _reading(file):
        starts, end = _timeline(file)
    return end - starts[0]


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
    with _reading(file), contextlib.closing(_decoded(file)) as frames:
        if (shown := next(frames, None)) is None:
            raise ValueError("none of its frames can be decoded")
        origin, coming = shown.start, next(frames, None)
        for time in times:
            while coming and coming.start - origin <= time + _ROUNDING:
                shown, coming = coming, next(frames, None)
            if not coming and time > shown.end - origin + 1:
                raise ValueError(f"its frames stop at {shown.end - origin:.1f} s")
            yield shown.picture()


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


def _timeline(file: Path) -> tuple[list[float], float]:
    """When each frame starts, in the order of showing, and when the last one ends."""
    from deadreckon.data.demos.video import open_video  # Its package loads torch.

    with open_video(file) as (container, stream):
        is_avi, spans = container.format.name == "avi", []
        for packet in container.demux(stream):
            stamp = packet.dts if is_avi or packet.pts is None else packet.pts
            if packet.size and stamp is not None and not packet.is_discard:
                spans.append((stamp * packet.time_base, (packet.duration or 0) * packet.time_base))
    if not spans:
        raise ValueError("it has no frames with timestamps")
    return sorted(float(start) for start, _ in spans), float(sum(max(spans)))


def _decoded(file: Path) -> Generator[_Shown, None, None]:
    from deadreckon.data.demos.video import open_video

    with open_video(file) as (container, stream):
        # AVI stores only the order of decoding, so the timestamps of its frames come shuffled.
        starts = iter(_timeline(file)[0] if container.format.name == "avi" else ())
        aspect, end = float(stream.sample_aspect_ratio or 1), 0.0
        for frame in container.decode(stream):
            start = next(starts, end if frame.pts is None else frame.time)
            end = start + float(frame.duration * (stream.time_base or 0))
            yield _Shown(frame, start, end, aspect)


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read the video {file}: {reason}.") from error
