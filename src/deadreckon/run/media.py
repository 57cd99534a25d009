"""Values for `run.log` that become files under media/ instead of columns."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deadreckon import files, viz
from deadreckon.errors import InputError
from deadreckon.runtime.nested import to_numpy


@dataclass(frozen=True)
class Image:
    """A picture [height, width] or [height, width, channels]: uint8, or floats from 0 to 1."""

    pixels: ArrayLike


@dataclass(frozen=True)
class Video:
    """One clip [time, height, width, channels]. `dr.viz.video_grid` makes one out of many."""

    frames: ArrayLike
    fps: float = 30


class Histogram:
    """The distribution of an array's finite values."""

    def __init__(self, values: ArrayLike, bins: int = 64) -> None:
        flat = np.asarray(to_numpy(values), dtype=np.float64).ravel()
        self.values = flat[np.isfinite(flat)]
        self.non_finite = flat.size - self.values.size
        self.counts, self.edges = np.histogram(self.values, bins, _span(self.values, bins))


def _span(values: np.ndarray, bins: int) -> tuple[float, float] | None:
    """A wider range than the values' own, if floats are too coarse to cut that into `bins`."""
    if not values.size or not isinstance(bins, int):
        return None
    low, high = values.min(), values.max()
    least = 4 * bins * np.spacing(max(-low, high))
    return None if high - low >= least else (low - max(least, 0.5), high + max(least, 0.5))


def is_media(value: object) -> bool:
    figures = sys.modules.get("matplotlib.figure")  # Nobody has a figure before importing this.
    return isinstance(value, Image | Video | Histogram) or (
        figures is not None and isinstance(value, figures.Figure)
    )


def write_media(folder: Path, stem: str, media: Any) -> Path:
    """Write `media` to a file in `folder`, with the suffix of its kind."""
    suffix = {Video: ".mp4", Histogram: ".json"}.get(type(media), ".png")
    path = folder / f"{stem}{suffix}"
    if isinstance(media, Video):
        viz.write_video(path, media.frames, fps=media.fps)
    elif isinstance(media, Image):
        viz.write_image(path, media.pixels)
    elif isinstance(media, Histogram):
        bins = {"edges": media.edges.tolist(), "counts": media.counts.tolist()}
        files.write_json(path, {**bins, "non_finite": media.non_finite})
    elif is_media(media):
        with files.replacing(path) as scratch:
            media.savefig(scratch, format="png", dpi=150)
    else:
        raise InputError(f"{stem!r} is not an Image, Video, Histogram or matplotlib figure.")
    return path
