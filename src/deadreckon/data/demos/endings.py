"""How episodes ended, where the data set says so only by its steps, or not at all."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from deadreckon.data.demos.episodes import Episode, fault
from deadreckon.errors import InputError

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
    """Whether each ended for good.

    If that is not said, it did if it is shorter than the longest, or if it ends in its only payoff.
    """
    longest, found, guessed = max(map(len, episodes)), [], []
    for episode in episodes:
        if (terminated := flags(episode, "terminated")) is not None:
            found.append(bool(terminated[-1]))
        elif (truncated := flags(episode, "truncated")) is not None:
            found.append(not truncated[-1])
        else:
            found.append(len(episode) < longest or _ends_in_payoff(episode))
            guessed.append(found[-1])
    if guessed:
        _log.warning(
            "%d episodes do not say how they ended. The %d that have fewer than %d steps, or end "
            "in a success, count as terminated, and the others as cut off by a time limit.",
            *(len(guessed), sum(guessed), longest),
        )
    return found


def _ends_in_payoff(episode: Episode) -> bool:
    if (success := flags(episode, "success")) is not None:
        return bool(success[-1] and not success[:-1].any())
    reward = episode.read("reward").ravel() if "reward" in episode.columns else np.zeros(2)
    return bool((reward[:-1] == reward[0]).all() and (reward[:-1] < reward[-1]).all())


def successes(episodes: Sequence[Episode]) -> list[np.ndarray | None]:
    """`flags` of each. Where a data set marks only its successes, the others have failed."""
    found = [flags(episode, "success") for episode in episodes]
    pairs = [*zip(episodes, found, strict=True)]
    said = [(episode.source, each.any()) for episode, each in pairs if each is not None]
    one_sided = {source for source, _ in said} - {source for source, good in said if not good}
    return [
        np.zeros(len(episode), bool) if each is None and episode.source in one_sided else each
        for episode, each in pairs
    ]


def check_rewards(episodes: Sequence[Episode], is_alone: bool) -> None:
    """Raise unless they are one number a step. If the data `is_alone`, it has to pay at times."""
    for episode in episodes:
        if "reward" not in episode.columns:
            raise fault(episode.source, episode.name, "reward", "is missing")
        if math.prod(shape := episode.fields["reward"].shape) != 1:
            problem = f"has the shape {list(shape)}, and must be one number for each step"
            raise fault(episode.source, episode.name, "reward", problem)
    if not any(episode.read("reward").any() for episode in episodes):
        source = episodes[0].source
        message = f"Every reward in {source} is 0, so it shows no success to learn from."
        if is_alone:
            raise InputError(message)
        _log.warning("%s", message)
