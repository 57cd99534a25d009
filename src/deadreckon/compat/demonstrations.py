"""The data as earlier releases knew it. Their weights fit no other reading of it."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from deadreckon.compat import imitation
from deadreckon.config.training import TrainConfig
from deadreckon.data.demos import Episode, Field, Normaliser, Windows
from deadreckon.data.demos.cameras import CameraColumn
from deadreckon.data.demos.episodes import Column
from deadreckon.data.demos.video import Frames
from deadreckon.data.demos.views import Concatenated
from deadreckon.run.config import config_hash
from deadreckon.types import Record


class _SharedFloorNormaliser(Normaliser):
    """No number's scale is below a hundredth of the widest, however much it moves."""

    _jitter = math.inf


def reads_as_stored(config: TrainConfig) -> bool:
    """Whether labels are inputs too, and episodes are read as `as_known` says."""
    return "data as stored" in config.kept


def is_unchecked(config: TrainConfig) -> bool:
    """Whether copies may straddle the split, cameras may go unused, and padding counts."""
    return "unchecked data" in config.kept


def as_known(config: TrainConfig, episodes: Iterable[Episode]) -> list[Episode]:
    return [*map(_as_known, episodes)] if reads_as_stored(config) else [*episodes]


def normaliser_for(config: TrainConfig) -> type[Normaliser]:
    return _SharedFloorNormaliser if reads_as_stored(config) else Normaliser


def instructions(
    config: TrainConfig, episodes: Sequence[Episode], trained: list[str]
) -> tuple[list[str], list[str]]:
    """Those whose words had weights, and those that a policy was said to have been taught."""

    def distinct(some: Iterable[Episode]) -> list[str]:
        return [*dict.fromkeys((text or "").strip() for each in some for text in each.instructions)]

    if hasattr(config, "videos"):
        labelled = [episode for episode in episodes if "action" in episode.columns]
        return trained, [text for text in distinct(labelled or episodes) if text]
    return distinct(episodes) if hasattr(config, "method") else trained, distinct(episodes)


def with_square_cameras(config: Any, spec: Record, episodes: Sequence[Episode]) -> Record:
    """lifelong's kept their channels, and if one was too large, all were resized to a square."""
    if "square cameras" not in config.kept:
        return spec
    side, inputs = max(config.camera_size(2**16, 2**16)), dict(spec["inputs"])
    sizes = {(n, each.columns[n].field.shape[:2]) for each in episodes for n in spec["views"]}
    if len(sizes) > len(spec["views"]) or any(max(size) > side for _, size in sizes):
        inputs |= {name: [[side, side, inputs[name][0][2]], "uint8"] for name in spec["views"]}
    return spec | {"inputs": inputs, "views": {name: [name, None] for name in spec["views"]}}


def refit_actions(policy: Any, episodes: Sequence[Episode]) -> None:
    """video-action standardised its actions, and had one rule for those that follow the state."""
    if not (is_unchecked(policy.config) and hasattr(policy.config, "videos") and episodes):
        return
    shape = policy.action_space.shape
    actions = normaliser_for(policy.config)(shape).fit(episodes, "action")
    old = policy.state_dict() | actions.state_dict(prefix="action_normaliser.")
    old["follows_state"] = torch.zeros(shape)
    if anchor := next((name for name in policy.state if policy.inputs[name].shape == shape), None):
        offsets = {anchor: range(1), "action": range(policy.config.chunk_length)}
        windows = Windows(episodes, offsets, memory=0)
        values, valid, _, _ = windows[np.arange(0, len(windows), 1 + len(windows) // 256)]
        taken, held = (actions(torch.tensor(values[name])) for name in ("action", anchor))
        by_state, by_mean = (x[valid["action"]].square().mean(0) for x in (taken - held, taken))
        old["follows_state"] = (by_state < by_mean / 2).float()
    chunks = imitation.chunks_of(old, policy.config.chunk_length, math.prod(shape))
    policy.chunks.load_state_dict(chunks)


def as_first_steps(config: TrainConfig, scores: Any, tasks: Sequence[Any]) -> Any:
    """lifelong's error was that of a chunk's first action, in units of the actions' deviation."""
    if not is_unchecked(config):
        return scores
    episodes, scale = [episode for task in tasks for episode in task.train], np.ones(1)
    if (action := episodes[0].columns["action"].field).dtype.startswith("float"):
        scale = normaliser_for(config)(action.shape).fit(episodes, "action").scale.numpy().ravel()
    values = [float((squares[0] / scale**2).mean()) for squares in scores.squares]
    return dataclasses.replace(scores, values=values, metrics={})


def _as_known(episode: Episode) -> Episode:
    """With cameras as they are stored, depth as RGB, one instruction, and no splits."""
    kept = {
        name: each for name, each in episode.columns.items() if not isinstance(each, Concatenated)
    }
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
    return column.stored if isinstance(column, CameraColumn) else column
