"""Cutting videos into planning problems, as the procedure-planning literature does."""

import math
import warnings
from dataclasses import dataclass

import numpy as np

from deadreckon.data.procedures.videos import LabelledVideo, Procedures, Segment
from deadreckon.errors import InputError

ROWS = 3
"""Feature rows in an observation, as published. Context adds as many on either side."""


@dataclass(frozen=True)
class PlanWindows:
    start: np.ndarray  # [N, rows, width]: the features as the first step begins.
    goal: np.ndarray  # [N, rows, width]: and as the last one ends.
    plan: np.ndarray  # [N, T] actions, both ends included.
    task: np.ndarray  # [N]
    video: np.ndarray  # [N] indices into `Procedures.videos`.

    def __len__(self) -> int:
        return len(self.plan)


def plans_of(video: LabelledVideo, horizon: int) -> list[list[int]]:
    """Every run of `horizon` consecutive actions. It needs no features."""
    return [[step.action for step in span] for span in _spans(video, horizon)]


def rows_of(start: float, end: float, count: int, context: int = 0) -> np.ndarray:
    """[2, ROWS + 2 * context]: which of a video's `count` rows show this start and this goal.

    The middle ROWS move inside the video. Beyond its ends, the first and last rows repeat.
    """
    start_row = min(math.floor(start), count - ROWS)
    goal_row = min(max(math.ceil(end) + 1, ROWS), count) - ROWS
    offsets = np.arange(-context, ROWS + context)
    return np.add.outer([start_row, goal_row], offsets).clip(0, count - 1)


def windows_of(data: Procedures, horizon: int, context: int = 0) -> PlanWindows:
    """The windows of all videos. Only one video's features are in memory at a time."""
    starts, goals, labels, dropped, unused = [], [], [], [], []
    for index, (video, rows) in enumerate(zip(data.videos, data.features(), strict=True)):
        if data.overruns and data.overruns(video, len(rows)):
            dropped.append(video.name)
            continue
        if data.layout == "steps.csv":
            video.check_rows(len(rows))
        spans = _spans(video, horizon)
        chosen = np.array([rows_of(s[0].start, s[-1].end, len(rows), context) for s in spans])
        starts.append(rows[chosen[:, 0]])
        goals.append(rows[chosen[:, 1]])
        labels += [(video.task, index, *plan) for plan in plans_of(video, horizon)]
        unused.append(0 if video.file else 1 - max(s.end for s in video.steps) / len(rows))
    if not labels:
        raise InputError(f"In every video of {data.layout}, the steps overrun the features.")
    if dropped:
        warnings.warn(
            f"Left out {len(dropped)} videos whose steps overrun their features, as PDPP does: "
            f"{', '.join(dropped[:8])}{' and more' if dropped[8:] else ''}.",
            stacklevel=2,
        )
    if min(unused) > 0.5:
        warnings.warn(
            "No step reaches the second half of its video's features. If there are several "
            "feature rows in one unit of time, give the rate.",
            stacklevel=2,
        )
    table = np.array(labels, dtype=np.int64)
    return PlanWindows(np.concatenate(starts), np.concatenate(goals), table[:, 2:], *table[:, :2].T)


def _spans(video: LabelledVideo, horizon: int) -> list[tuple[Segment, ...]]:
    """A video with too few steps is padded on the left with its first."""
    steps = video.steps[:1] * (horizon - len(video.steps)) + video.steps
    return [steps[i : i + horizon] for i in range(len(steps) - horizon + 1)]
