"""A start and a goal as people have them, turned into feature rows."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL.Image import Image

from deadreckon.agents.procedure.extraction import encode
from deadreckon.data.procedures import arrays, footage
from deadreckon.data.procedures.sheets import TIME_FORMS, clock_seconds
from deadreckon.data.procedures.videos import checked_features
from deadreckon.data.procedures.windows import ROWS, rows_of
from deadreckon.errors import InputError
from deadreckon.files import PathLike
from deadreckon.nn.vision import VisionEncoder
from deadreckon.runtime import nested

Observation: TypeAlias = ArrayLike | Image | PathLike
A = TypeVar("A", np.ndarray, torch.Tensor)


def resized(rows: A, count: int) -> A:
    """[..., rows, width] with `count` rows: the middle ones, or all with the outermost repeated."""
    have = rows.shape[-2]
    return rows[..., (np.arange(count) + (have - count) // 2).clip(0, have - 1).tolist(), :]


def narrowed(rows: A, count: int) -> A:
    """[..., rows, width] as a planner sees them when it is given only the middle `count`."""
    return resized(resized(rows, count), rows.shape[-2])


class ObservationReader:
    """For a planner of this `width`, `context` and `rate`. `encoder` loads its vision encoder."""

    def __init__(
        self, width: int, context: int, rate: float, encoder: Callable[[], VisionEncoder]
    ) -> None:
        self._width, self._context, self._rate, self._encoder = width, context, rate, encoder
        self.counts = sorted({1, ROWS, ROWS + 2 * context})
        """The numbers of rows that an observation may have."""

    def rows(self, which: str, given: Observation) -> np.ndarray:
        """[rows, width], from features or a picture, or from a file that holds either."""
        if isinstance(given, str | os.PathLike):
            if (path := Path(given)).suffix.lower() in footage.SUFFIXES:
                raise InputError(f"The {which} is a video. Give it as --video, with two times.")
            if path.suffix.lower() not in arrays.SUFFIXES and not _is_numpy(path):
                return self._picture(footage.read_picture(path))
            given = arrays.read_features(path)
        if isinstance(given, Image):
            return self._picture(footage.read_picture(given))
        values = nested.to_numpy(given)
        is_frame = isinstance(values, np.ndarray) and values.ndim == 3 and values.shape[2] == 3
        if is_frame and values.dtype == np.uint8:
            return self._picture(values)
        rows = np.squeeze(_checked(which, values))
        for count in self.counts:
            full = np.empty((count, self._width))
            if rows.shape in (full.squeeze().shape, (full.size,)):
                return rows.reshape(full.shape)
        raise InputError(
            f"The {which} features have shape {np.shape(values)}. This planner takes "
            f"{' or '.join(map(str, self.counts[:0:-1]))} rows of width {self._width}, or one. "
            "A picture must be uint8 [height, width, 3]."
        )

    def rows_at(self, video: ArrayLike | PathLike, start: object, goal: object) -> np.ndarray:
        """[2, rows, width] at two times, in a video file or in all its features, as in training."""
        first, last = _time("start", start), _time("goal", goal)
        if last < first:
            raise InputError(f"The goal, at {goal}, comes before the start, at {start}.")
        span = round(first * self._rate, 6), round(last * self._rate, 6)
        if isinstance(video, str | os.PathLike):
            if (path := Path(video)).suffix.lower() not in arrays.SUFFIXES:
                seconds = footage.duration(path)
                if footage.is_past(last, seconds):
                    raise InputError(f"The goal is at {goal}, and {path} is {seconds:.1f} s long.")
                chosen = rows_of(*span, footage.row_count(seconds, self._rate), self._context)
                wanted = np.unique(chosen)
                found = encode(self._encoder(), footage.frames_at(path, wanted / self._rate))
                return found[wanted.searchsorted(chosen)]
            video = arrays.read_features(path)
        rows = _checked("video's", nested.to_numpy(video))
        if rows.shape[1:] != (self._width,):
            raise InputError(f"The video's features are {rows.shape}, not (rows, {self._width}).")
        if span[1] > len(rows):
            raise InputError(f"The goal is at row {span[1]:g}, and the video has {len(rows)}.")
        return rows[rows_of(*span, len(rows), self._context)]

    def _picture(self, picture: np.ndarray) -> np.ndarray:
        return encode(self._encoder(), [picture])


def _is_numpy(path: Path) -> bool:
    """Features may be saved under any name."""
    try:
        with path.open("rb") as file:
            return file.read(6).startswith((np.lib.format.MAGIC_PREFIX, b"\x80"))  # Or a pickle.
    except OSError as error:
        timed = clock_seconds(str(path)) is not None or str(path).replace(".", "").isdecimal()
        advice = " A time needs --video." if timed else ""
        raise InputError(f"Cannot read {path}: {error.strerror}.{advice}") from error


def _checked(which: str, values: object) -> np.ndarray:
    try:
        return checked_features(values)
    except InputError as error:
        raise InputError(f"The {which} features are unusable. {error}") from error


def _time(which: str, given: object) -> float:
    text = str(given).strip()
    try:
        time = clock_seconds(text) if ":" in text else float(text)
    except ValueError:
        time = None
    if time is None or not 0 <= time < math.inf:
        raise InputError(f"With a video, the {which} is a time, not {text[:40]!r}. {TIME_FORMS}")
    return time
