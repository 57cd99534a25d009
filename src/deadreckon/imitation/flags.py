"""The settings `select` and `weight`: fields of the data that say how much each step counts."""

import math
from collections.abc import Sequence

import numpy as np

from deadreckon.config.imitation import ImitationConfig
from deadreckon.data.demos import Episode
from deadreckon.data.demos.episodes import fields_of
from deadreckon.errors import InputError, unknown


def flag_names(config: ImitationConfig) -> list[str]:
    return [*config.select, *(_weighting(text)[0] for text in config.weight)]


def selected(config: ImitationConfig, episode: Episode) -> np.ndarray:
    """For each step. An episode that lacks a field is selected whole."""
    marks = (_flags(episode, name) for name in config.select if _has(episode, name))
    return np.all([np.ones(len(episode), bool), *marks], axis=0)


def step_weights(config: ImitationConfig, episodes: Sequence[Episode]) -> np.ndarray | None:
    """How often to draw each step of all `episodes`. None if neither setting is given."""
    if not (names := flag_names(config)):
        return None
    fields = fields_of(episodes)
    for name in names:
        if not any(_has(episode, name) for episode in episodes):
            raise unknown("field", name, fields)
    weights = [selected(config, episode).astype(float) for episode in episodes]
    for name, weight in map(_weighting, config.weight):
        for episode, own in zip(episodes, weights, strict=True):
            if _has(episode, name):
                own[_flags(episode, name)] *= weight
    if not any(own.any() for own in weights):
        raise InputError(f"No training step is left by the flags {names}.")
    return np.concatenate(weights)


def _has(episode: Episode, name: str) -> bool:
    return name in episode.columns or name in episode.ending


def _flags(episode: Episode, name: str) -> np.ndarray:
    """Success counts for the whole episode."""
    if name not in episode.columns:
        return np.full(len(episode), episode.ending[name])
    if math.prod(shape := episode.fields[name].shape) != 1:
        raise InputError(f"{name!r} has the shape {list(shape)}, and is no flag.")
    flags = episode.read(name).ravel() > 0
    return flags | (flags.any() and "success" in name.lower())


def _weighting(text: str) -> tuple[str, float]:
    name, _, number = text.partition("=")
    try:
        if 0 <= (weight := float(number)) < math.inf:
            return name, weight
    except ValueError:
        pass
    raise InputError(f"weight takes FIELD=NUMBER, such as intervention=5, not {text!r}.")
