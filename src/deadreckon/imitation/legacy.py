"""The data as runs with `legacy_data` know it. Their weights fit no other reading of it."""

import dataclasses
import math

from deadreckon.data.demos import Episode, Field, Normaliser
from deadreckon.data.demos.cameras import Camera
from deadreckon.data.demos.episodes import Column
from deadreckon.data.demos.video import Frames
from deadreckon.data.demos.views import Joined


class SharedFloorNormaliser(Normaliser):
    """No number's scale is below a hundredth of the widest, however much it moves."""

    _jitter = math.inf


def as_known(episode: Episode) -> Episode:
    """With cameras as they are stored, depth as RGB, one instruction, and no splits."""
    kept = {name: each for name, each in episode.columns.items() if not isinstance(each, Joined)}
    columns = {name: _as_stored(column) for name, column in kept.items()}
    return Episode(
        episode.source, episode.name, episode.length, columns, episode.instruction, episode.fps
    )


def _as_stored(column: Column) -> Column:
    if isinstance(column, Frames):
        return dataclasses.replace(column, field=Field((*column.field.shape[:2], 3), "uint8"))
    return column.stored if isinstance(column, Camera) else column
