"""The data as earlier releases knew it. Their weights fit no other reading of it."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from deadreckon.config.training import TrainConfig
from deadreckon.data.demos import Episode, Field, Normaliser
from deadreckon.data.demos.cameras import Camera
from deadreckon.data.demos.episodes import Column
from deadreckon.data.demos.video import Frames
from deadreckon.data.demos.views import Joined
from deadreckon.run.config import config_hash


class _SharedFloorNormaliser(Normaliser):
    """No number's scale is below a hundredth of the widest, however much it moves."""

    _jitter = math.inf


def reads_as_stored(config: TrainConfig) -> bool:
    """Whether labels are inputs too, and episodes are read as `as_known` says."""
    return "data as stored" in config.kept


def as_known(config: TrainConfig, episodes: Iterable[Episode]) -> list[Episode]:
    return [*map(_as_known, episodes)] if reads_as_stored(config) else [*episodes]


def normaliser_for(config: TrainConfig) -> type[Normaliser]:
    return _SharedFloorNormaliser if reads_as_stored(config) else Normaliser


def _as_known(episode: Episode) -> Episode:
    """With cameras as they are stored, depth as RGB, one instruction, and no splits."""
    kept = {name: each for name, each in episode.columns.items() if not isinstance(each, Joined)}
    columns = {name: _as_stored(column) for name, column in kept.items()}
    return Episode(
        episode.source, episode.name, episode.length, columns, episode.instruction, episode.fps
    )


def digest(parts: Iterable[Iterable[Episode]]) -> str:
    """All that releases up to 0.2 kept of their data, by which their runs still know it."""

    def outline(episode: Episode) -> list[object]:
        actions = episode.read("action") if "action" in episode.columns else 0
        total = np.abs(actions).sum(dtype=float)
        return [episode.name, len(episode), episode.instruction, f"{total:.4g}"]

    return config_hash({"parts": [[*map(outline, part)] for part in parts]})


def _as_stored(column: Column) -> Column:
    if isinstance(column, Frames):
        return dataclasses.replace(column, field=Field((*column.field.shape[:2], 3), "uint8"))
    return column.stored if isinstance(column, Camera) else column
