"""Which frame of a video belongs to each row of a table that was recorded beside it."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deadreckon.data.demos import video
from deadreckon.data.demos.episodes import Field

SHORT = "ends one frame early, so its last frame is repeated"
GAPS = "lacks frames for some rows, which show the frame before"
RETIMED = "has a frame for each row, at other times than the rows give. They are paired in order"


class FrameTimes(NamedTuple):
    """What an episode's rows say about their frames."""

    numbers: np.ndarray  # Counted from the episode's first frame, whose row may have been cut away.
    seconds: np.ndarray  # From that frame too.


class Aligner:
    """It reads only a video's header, unless the rows or the frames are unevenly spaced."""

    def __init__(self, fps: float) -> None:
        self._fps, self._half = fps, 0.5 / fps
        # Many episodes in a row share one file for each camera.
        self._even_count = functools.lru_cache(16)(video.even_count)
        self._timeline = functools.lru_cache(16)(video.timeline)

    def frames(
        self, file: Path, field: Field, rows: FrameTimes, start: float, end: float
    ) -> tuple[video.Frames, str | None]:
        """The frames of an episode that lies from `start` to `end` in `file`, and any flaw."""
        fps, half, needed = self._fps, self._half, int(rows.numbers[-1]) + 1
        count = self._even_count(file, fps)
        is_even = (np.diff(rows.numbers) == 1).all() and self._agree(rows, rows.numbers / fps)
        if count and is_even and start + needed / fps < min(end, count / fps) + half:
            return video.Frames(file, field, fps, start + rows.numbers[0] / fps), None
        stamps = self._timeline(file)
        stamps = stamps[(start - half <= stamps) & (stamps < end - half)]
        if len(stamps) == needed:
            times = stamps[rows.numbers]
            flaw = None if self._agree(rows, times - start) else RETIMED
        else:
            times, flaw = self._by_time(stamps, start + rows.seconds)
        return video.Frames(file, field, fps, times=times), flaw

    def _agree(self, rows: FrameTimes, seconds: np.ndarray) -> bool:
        return bool((abs(rows.seconds - seconds) < self._half).all())

    def _by_time(self, stamps: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, str | None]:
        """Rows that lie further past the video's end get no time, and reading them is an error."""
        if not len(stamps):
            return stamps, None
        late = wanted > stamps[-1] + self._half
        times = video.on_show(stamps, wanted, self._fps)
        if late.sum() > 1:
            return times[~late], None
        if (abs(times - wanted) > self._half)[~late].any():
            return times, GAPS
        return times, SHORT if late.any() else None
