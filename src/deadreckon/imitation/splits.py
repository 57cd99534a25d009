"""Which episodes train, which validate and which test."""

import logging
from collections.abc import Sequence

from deadreckon.data.demos import Episode
from deadreckon.data.splitting import split
from deadreckon.errors import InputError

_VALIDATION = frozenset({"valid", "val", "validation"})
_log = logging.getLogger("deadreckon")


def by_own_splits(episodes: Sequence[Episode]) -> list[list[Episode]]:
    """The episodes that their data sets list for training, for validation and for test.

    Where a data set names no part "train", all that it does not hold out is for training.
    """
    with_train_split = {episode.source for episode in episodes if "train" in episode.splits}
    parts: list[list[Episode]] = [[], [], []]
    for episode in episodes:
        if "test" in episode.splits:
            parts[2].append(episode)
        elif _VALIDATION.intersection(episode.splits):
            parts[1].append(episode)
        elif "train" in episode.splits or episode.source not in with_train_split:
            parts[0].append(episode)
    if not parts[0]:
        raise InputError(f"The splits of {episodes[0].source} leave no episode to train on.")
    if len(parts[0]) < len(episodes):
        counts = *map(len, parts), len(episodes) - sum(map(len, parts))
        message = "The data's own splits: %d to train, %d to validate, %d to test, %d unused."
        _log.warning(message, *counts)
    return parts


def divide(episodes: Sequence[Episode], shares: Sequence[float], seed: int) -> list[list[Episode]]:
    """Three parts, none empty: the data's own, and by `shares` those that it does not give.

    Where it holds out only one part, as robomimic does, that is halved into validation and test.
    """
    train, validation, test = by_own_splits(episodes)
    held_out = validation + test
    if validation and test:
        return [train, validation, test]
    if len(held_out) > 1:
        return [train, held_out[1::2], held_out[::2]]
    fractions = [1 - shares[1], shares[1]] if held_out else shares
    if len(train) < len(fractions):
        raise InputError(
            f"The splits of {train[0].source} leave {len(train) + len(held_out)} episodes, and "
            "three are needed: to train on, to validate and to test."
        )
    parts = [[train[n] for n in part] for part in split(train, fractions, seed=seed)]
    return [*parts, held_out] if held_out else parts
