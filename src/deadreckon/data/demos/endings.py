"""How episodes ended, where the data set says so only by its steps, or not at all."""

import logging
from collections.abc import Sequence

import numpy as np

from deadreckon.data.demos.episodes import Episode

_FIELDS = {
    "success": ("success", "is_success", "is_episode_successful"),
    "terminated": ("terminated", "is_terminal", "terminal", "terminals"),
    "truncated": ("truncated", "timeouts"),
}
_log = logging.getLogger("deadreckon")


def flags(episode: Episode, kind: str) -> np.ndarray | None:
    """For each step: "success", "terminated" or "truncated". None if the episode does not say."""
    for name in filter(episode.columns.__contains__, _FIELDS[kind]):
        return episode.read(name).reshape(len(episode), -1).min(1) > 0
    if (flag := getattr(episode, kind)) is None:
        return None
    return (np.arange(len(episode)) == len(episode) - 1) & flag


def terminations(episodes: Sequence[Episode]) -> list[bool]:
    """Whether each ended for good. If that is not said, only the longest met a time limit."""
    longest, found, guessed = max(map(len, episodes)), [], []
    for episode in episodes:
        if (terminated := flags(episode, "terminated")) is not None:
            found.append(bool(terminated[-1]))
        elif (truncated := flags(episode, "truncated")) is not None:
            found.append(not truncated[-1])
        else:
            found.append(len(episode) < longest)
            guessed.append(found[-1])
    if guessed:
        _log.warning(
            "%d episodes do not say how they ended. The %d that are shorter than the longest, of "
            "%d steps, count as terminated, and the others as cut off by a time limit.",
            *(len(guessed), sum(guessed), longest),
        )
    return found
