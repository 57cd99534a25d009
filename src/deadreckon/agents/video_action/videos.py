"""Plain video beside the demonstrations, with their cameras and their frame rate."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

from deadreckon.data.demos import Episode, Field, views
from deadreckon.data.demos.cameras import same_aspect
from deadreckon.data.demos.channels import letterboxed
from deadreckon.data.demos.gathering import without
from deadreckon.errors import InputError

_log = logging.getLogger("deadreckon")


def without_overlap(videos: Sequence[Episode], used: Sequence[Episode]) -> list[Episode]:
    """The videos that show none of the episodes in use, some of which are held out."""
    files = {column.file for episode in used for column in episode.columns.values()}
    theirs = {file.resolve() for file in files}

    def is_their_file(video: Episode) -> bool:
        (name, column), *others = video.columns.items()
        is_plain = not others and (name == "video" or column.file.name == video.name)  # If renamed.
        return is_plain and column.file.resolve() in theirs

    return [video for video in without(videos, used) if not is_their_file(video)]


def conformed(video: Episode, inputs: Mapping[str, Field], keep_aspect: bool) -> Episode:
    """With just the `inputs`. A lone camera stands for the first, whatever its name."""
    cameras = [name for name, field in inputs.items() if field.is_image]
    own, given = [name for name, field in video.fields.items() if field.is_image], {**video.columns}
    if not {*own} & {*cameras}:
        if len(own) != 1:
            raise InputError(f"{video} has the cameras {own}, and the model uses {cameras}.")
        given[cameras[0]] = given[own[0]]
    columns = {}
    for name, field in inputs.items():
        column = given.get(name)
        if column is None or not (name in cameras or column.field.shape == field.shape):
            column = views.Blank(video.source, field)  # Another robot's state is no use.
        elif name in cameras and keep_aspect and not same_aspect(column.field.shape, field.shape):
            aspect = field.shape[1] / field.shape[0]
            column = views.Mapped(column, partial(letterboxed, aspect=aspect))
        columns[name] = column
    return dataclasses.replace(video, columns=columns)


def usual_rate(episodes: Sequence[Episode]) -> float | None:
    rates = Counter(episode.fps for episode in episodes if episode.fps)
    return max(rates, key=rates.__getitem__, default=None)


def at_rate(episodes: Sequence[Episode], fps: float | None) -> list[Episode]:
    changed = [views.at_rate(episode, fps) if fps else episode for episode in episodes]
    resampled = (old for old, new in zip(episodes, changed, strict=True) if old is not new)
    for source in dict.fromkeys(old.source for old in resampled if old.has_actions):
        risk = "That suits actions that are targets, and misstates those that are displacements."
        _log.warning("Resampling %s to %g steps a second. %s", source, fps, risk)
    return changed
