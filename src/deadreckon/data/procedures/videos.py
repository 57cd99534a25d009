"""What every layout is read into."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deadreckon.data.procedures import footage
from deadreckon.errors import InputError

_SPARE_ROWS, _SPARE_SHARE = 5, 0.05


class Segment(NamedTuple):
    action: int  # An index into `Procedures.actions`.
    start: float  # In feature rows.
    end: float
    source: str  # Where it is written, such as "steps.csv, row 12".


@dataclass(frozen=True)
class LabelledVideo:
    name: str
    task: int  # An index into `Procedures.tasks`.
    split: str | None  # train, validation, calibration or test, if the data says.
    steps: tuple[Segment, ...]
    load: Callable[[], np.ndarray] | None  # Reads its features. None if there are none.
    file: Path | None = None  # The video itself, if its features are still to be extracted.

    def __post_init__(self) -> None:
        for _, start, end, source in self.steps:
            if not (math.isfinite(start) and math.isfinite(end) and start >= 0):
                raise InputError(f"{source}: times must be finite and not negative.")
            if end < start:
                raise InputError(f"{source}: the step ends before it starts.")

    @contextlib.contextmanager
    def naming_its_row(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.steps[0].source}: {error}") from error

    def check_length(self, seconds: float, rate: float) -> None:
        """Refuse steps beyond the end of the video file, at `rate` feature rows a second."""
        for step in self.steps:
            if footage.is_past(step.end / rate, seconds):
                raise InputError(
                    f"{step.source}: the step ends at {step.end / rate:g} s, and {self.name} is "
                    f"{seconds:.1f} s long. Plain numbers are seconds, and 1:30 is 90 of them."
                )

    def check_rows(self, count: int) -> None:
        """Refuse steps well beyond its `count` feature rows. An encoder may drop the last few."""
        for step in self.steps:
            if step.end > count + max(_SPARE_ROWS, _SPARE_SHARE * count):
                raise InputError(
                    f"{step.source}: the step ends at feature row {step.end:g}, and {self.name} "
                    f"has {count}. Give --rate if a unit of time is not one row, and check that no "
                    "spreadsheet has turned 1:05 into 01:05:00."
                )


@dataclass(frozen=True)
class Procedures:
    layout: str
    actions: tuple[str, ...]
    tasks: tuple[str, ...]
    videos: tuple[LabelledVideo, ...]
    home: Path | None = None  # The folder where a published data set keeps its features.
    # Whether the published protocol drops a video, given the number of its feature rows.
    overruns: Callable[[LabelledVideo, int], bool] | None = None

    def features(self) -> Iterator[np.ndarray]:
        """Each video's features in turn, checked, as float32 [rows, width]."""
        first: tuple[str, int] | None = None
        for video in self.videos:
            about = f"{video.steps[0].source}: video {video.name!r}"
            if video.load is None:
                place = f" They belong in {self.home}." if self.home else ""
                raise InputError(f"{about} has no features, nor has any other.{place}")
            try:
                rows = checked_features(video.load())
            except InputError as error:
                raise InputError(f"{about} has unusable features. {error}") from error
            if rows.ndim != 2:
                raise InputError(f"{about} has features of shape {rows.shape}, not [rows, width].")
            name, width = first = first or (video.name, rows.shape[1])
            if rows.shape[1] != width:
                raise InputError(
                    f"{about} has features of width {rows.shape[1]}, and {name!r} of width "
                    f"{width} ({self.videos[0].steps[0].source})."
                )
            yield rows


def checked_features(values: object) -> np.ndarray:
    """`values` as a float32 array, if they are finite numbers."""
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(values, dtype=np.float32)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError("They are not an array of numbers.") from error
    if array.size == 0 or not np.isfinite(array).all():
        raise InputError("They contain NaN or infinity." if array.size else "They are empty.")
    return array
