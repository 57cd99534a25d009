"""Which episodes train, which validate and which test."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from deadreckon import fingerprints
from deadreckon.data.demos.episodes import Episode
from deadreckon.data.demos.labels import is_label
from deadreckon.data.splitting import split
from deadreckon.errors import InputError

_VALIDATION = frozenset({"valid", "val", "validation"})
_TELLING = 16  # Distinct or changing numbers, from which on episodes do not share them by chance.
_SMALL = 1_024  # Bytes a step.


def digest(episode: Episode) -> str:
    """The same for copies of an episode, also under other names and in other formats.

    Its actions identify it, in any order of joints. If those are few or absent, its instruction and
    its small observations count too. Pictures come last, since a video's encoder changes them.
    """
    actions = episode.read("action") if episode.has_actions else np.zeros(len(episode))
    parts: list[object] = [int(episode.length), np.sort(_rows(actions)).ravel()]
    if len(np.unique(actions)) >= _TELLING:
        return fingerprints.hashed(parts)
    fields = {name: field for name, field in episode.fields.items() if name != "action"}
    seen = sorted(name for name in fields if not (is_label(name) or name in episode.extras))
    small = [name for name in seen if fields[name].bytes <= _SMALL and not fields[name].is_image]
    numbers = np.hstack([_rows(actions), *(_rows(episode.read(name)) for name in small)])
    parts += [_rows(actions).ravel(), episode.instruction or "", np.sort(numbers).ravel()]
    if np.count_nonzero(numbers[1:] != numbers[:-1]) < _TELLING:
        parts += [_rows(episode.first_middle_last(n)).ravel() for n in seen if n not in small]
    return fingerprints.hashed(parts)


def _rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).astype(np.float32)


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
    return parts


def divide(
    episodes: Sequence[Episode],
    shares: Sequence[float],
    seed: int,
    key: Callable[[Episode], str] = digest,
    seen: Collection[str] = (),
) -> list[list[Episode]]:
    """Three parts: the data's own, and by `shares` those that it does not give.

    Where it holds out only one part, as robomimic does, that is halved into validation and test.
    Episodes with the same `key` stay together, and those with a key in `seen` are for training.
    If too few others are left, nothing is held out.
    """
    train, validation, test = by_own_splits(episodes)
    trained = {*seen, *map(key, train)}
    train += [each for each in validation + test if key(each) in trained]
    test = [each for each in test if key(each) not in trained]
    taken = trained | {*map(key, test)}
    validation = [each for each in validation if key(each) not in taken]
    if validation and test:
        return [train, validation, test]
    held_out = validation + test
    if len(keys := [*dict.fromkeys(map(key, held_out))]) > 1:
        halves = {*keys[1::2]}, {*keys[::2]}
        return [train, *([each for each in held_out if key(each) in half] for half in halves)]
    fractions = [1 - shares[1], shares[1]] if held_out else shares
    if len(episodes) < len(shares):
        raise InputError(
            f"{episodes[0].source} has {len(episodes)} usable episodes, and three are needed: to "
            "train on, to validate and to test. --no-holdout trains on all of them."
        )
    keys = [each for each in dict.fromkeys(map(key, train)) if each not in seen]
    if len(keys) < len(fractions):
        return [train, [], held_out]
    held = [{keys[n] for n in part} for part in split(len(keys), fractions, seed=seed)[1:]]
    parts = [[each for each in train if key(each) in part] for part in held]
    left = [each for each in train if not any(key(each) in part for part in held)]
    return [left, *parts, held_out] if held_out else [left, *parts]
