"""Cutting videos into planning problems, as the procedure-planning literature does."""

import math
import warnings
from dataclasses import dataclass

import numpy as np

from deadreckon.data.procedures.videos import Procedures, Step, Video

ROWS = 3
"""Feature rows in an observation."""


@dataclass(frozen=True)
class PlanWindows:
    start: np.ndarray  # [N, ROWS, width]: the features as the first step begins.
    goal: np.ndarray  # [N, ROWS, width]: and as the last one ends.
    plan: np.ndarray  # [N, T] actions, both ends included.
    task: np.ndarray  # [N]
    video: np.ndarray  # [N] indices into `Procedures.videos`.

    def __len__(self) -> int:
        return len(self.plan)


def plans_of(video: Video, horizon: int) -> list[list[int]]:
    """Every run of `horizon` consecutive actions. It needs no features."""
    return [[step.action for step in span] for span in _spans(video, horizon)]


def windows_of(data: Procedures, horizon: int) -> PlanWindows:
    """The windows of all videos. Only one video's features are in memory at a time."""
    starts, goals, labels, late = [], [], [], []
    for index, (video, rows) in enumerate(zip(data.videos, data.features(), strict=True)):
        spans, last = _spans(video, horizon), len(rows) - 1
        first_rows = [min(math.floor(span[0].start), last + 1 - ROWS) for span in spans]
        final_rows = [min(max(math.ceil(span[-1].end), ROWS - 1), last) for span in spans]
        offsets = np.arange(ROWS)  # A video of fewer rows than this repeats its first.
        starts.append(rows[np.add.outer(first_rows, offsets).clip(0)])
        goals.append(rows[np.subtract.outer(final_rows, offsets[::-1]).clip(0)])
        labels += [(video.task, index, *plan) for plan in plans_of(video, horizon)]
        late += [step.source for step in video.steps if step.start > len(rows)]
    if late:
        warnings.warn(
            f"{len(late)} steps start after their video's features end, first at {late[0]}. They "
            "get its last rows. If times are not in feature rows, give the rate.",
            stacklevel=2,
        )
    table = np.array(labels, dtype=np.int64)
    return PlanWindows(np.concatenate(starts), np.concatenate(goals), table[:, 2:], *table[:, :2].T)


def _spans(video: Video, horizon: int) -> list[tuple[Step, ...]]:
    """A video with too few steps is padded on the left with its first."""
    steps = video.steps[:1] * (horizon - len(video.steps)) + video.steps
    return [steps[i : i + horizon] for i in range(len(steps) - horizon + 1)]
