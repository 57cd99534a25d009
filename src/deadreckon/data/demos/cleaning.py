"""What recordings hold besides the demonstration: sentinel readings, padding and pauses."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from deadreckon.data.demos import views
from deadreckon.data.demos.channels import channels_last
from deadreckon.data.demos.episodes import Episode
from deadreckon.data.demos.joints import GRIPPER

_SAMPLE = 100_000  # Steps that thresholds are taken from.
_RARE = 0.02  # The largest share of readings that may be sentinels.
_HUGE, _LEAST_IN_ACTIONS = 1e4, 256
LONGEST_GLITCH, _SHORTEST_PAUSE = 5, 4  # Steps.
_LAG = 10  # Steps that a gripper may take to follow its command.
_BLOCK, _VISIBLE = 8, 24  # A block of so many pixels a side has changed, at so many levels of 255.
_log = logging.getLogger("deadreckon")


def without_padding(episodes: Sequence[Episode], state: Sequence[str]) -> list[Episode]:
    """Without the rows of zeros that fill an episode up to a fixed length.

    A robot that comes to rest at 0 gets there gradually, whereas padding begins with a jump. Where
    the actions are targets for the state, that may be held in place of zeros.
    """
    kept = []
    for episode in episodes:
        actions, values = _joined(episode, ["action"]), _joined(episode, ["action", *state])
        length = np.flatnonzero(actions.any(1)).max(initial=-1) + 1
        last, held = values[length - 1], values[length:, actions.shape[1] :]
        gaps = abs(last[: actions.shape[1], None] - last[actions.shape[1] :]).min(1)
        are_targets = gaps.sum() < abs(actions[length - 1]).sum() / 10
        if not (are_targets and (held == held[:1]).all()):
            length = np.flatnonzero(values.any(1)).max(initial=-1) + 1
        moves = abs(np.diff(values[:length], axis=0)).max(0, initial=0)
        is_short = 2 < length < len(episode)
        jumps = is_short and (abs(values[length - 1] - values[length]) > 2 * moves).any()
        kept.append(views.at_steps(episode, np.arange(length)) if jumps else episode)
    _report(episodes, kept, "are zeros past the end of their episodes")
    return kept


def without_sentinels(episodes: Sequence[Episode], field: str) -> list[Episode]:
    """A reading that stands for none, such as 65535, gives way to those before and after it.

    It is brief and rare, lies far from every other value, and is huge or always the same. A brief
    command may be meant, so in the actions it must also dwarf every other number.
    """
    sample = _sample(episodes, [field])
    usual = np.concatenate(sample)
    is_top = (abs(usual) > _HUGE) & (abs(usual) == abs(usual).max(0))
    usual = np.where(is_top & (is_top.mean(0) < 0.5), np.median(usual, axis=0), usual)
    low, high = np.quantile(usual, [_RARE, 1 - _RARE], axis=0)
    span, far = high - low, {}
    gap = np.where(span > 0, 2 * span, _HUGE)
    if field == "action":
        gap = gap.clip(max(_LEAST_IN_ACTIONS, 3 * abs(np.r_[low, high]).max()))
    elif (moves := abs(np.concatenate([np.diff(each, axis=0) for each in sample]))).size:
        step = np.quantile(moves, 0.75, axis=0)  # What moves smoothly cannot leap even this far.
        gap = np.where(step > 0, np.minimum(gap, np.maximum(10 * step, span / 4)), gap)
    between, odd = np.zeros(len(span), bool), [set[float]() for _ in span]
    for number, episode in enumerate(episodes):
        values = _joined(episode, [field])
        outside = np.maximum(low - values, values - high)
        is_far = outside > gap
        between |= ((outside > gap / 2) & ~is_far).any(0)
        if is_far.any():
            far[number] = is_far, values
            for column in np.flatnonzero(is_far.any(0)):
                odd[column].update(values[is_far[:, column], column])
    repeats = ~between & [len(each) <= 2 for each in odd]
    mended, count = [*episodes], 0
    for number, (is_far, values) in far.items():
        is_huge = abs(values) > np.maximum(_HUGE, 10 * np.maximum(abs(low), abs(high)))
        is_sentinel, before = is_far & (repeats | is_huge), count
        for column in np.flatnonzero(is_sentinel.any(0) & ~is_sentinel.all(0)):
            good = np.flatnonzero(~is_sentinel[:, column])
            for start, stop in _runs(is_sentinel[:, column]):
                if _is_glitch(values[:, column], start, stop) or is_huge[start:stop, column].all():
                    steps, count = np.arange(start, stop), count + stop - start
                    values[steps, column] = np.interp(steps, good, values[good, column])
        if count > before:
            old = episodes[number].columns[field]
            stored = values.reshape(-1, *old.field.shape).astype(old.field.dtype)
            new = views.InMemory(old.file, stored)
            mended[number] = views.with_columns(episodes[number], {field: new})
    if count:
        _log.warning("%d readings of %r are sentinels, and are interpolated.", count, field)
    return mended


def _is_glitch(values: np.ndarray, start: int, stop: int) -> bool:
    """Brief, and not the fast start or end of a motion, whose next step is nearly as large."""
    if stop - start > LONGEST_GLITCH:
        return False
    if start and stop < len(values):
        return True
    moves = np.diff(values[stop - 1 :] if not start else values[start::-1])[:2]
    return len(moves) < 2 or not moves[0] * moves[1] > moves[0] ** 2 / 2


def without_pauses(
    episodes: Sequence[Episode], state: Sequence[str], cameras: Sequence[str]
) -> list[Episode]:
    """Without the steps in which the operator waits, and then goes on though nothing has changed.

    A policy that copies those waits for ever. A wait at the end is kept, and so is one that ends
    with a change in the state or the cameras, or that follows a switch such as a gripper's.
    """
    fields = ["action", *state]
    sample = [values for values in _sample(episodes, fields) if len(values) > 2]
    if not sample:
        return [*episodes]
    moves, jitter = (abs(np.concatenate([np.diff(v, n, axis=0) for v in sample])) for n in (1, 2))
    tolerance = np.maximum(np.quantile(moves, 0.9, axis=0) / 2, 3 * np.median(jitter, axis=0))
    is_action = np.arange(len(tolerance)) < np.prod(episodes[0].columns["action"].field.shape)
    if not (np.ptp(np.concatenate(sample), axis=0) > 5 * tolerance)[is_action].any():
        return [*episodes]  # The actions are too erratic to tell.
    kept = []
    for episode in episodes:
        keep = np.ones(len(episode), bool)
        is_switch = is_action & (tolerance == 0)
        for number, name in enumerate(episode.names.get("action", ())):
            is_switch[number] |= bool(GRIPPER.search(name))
        for start, stop in _pauses(_joined(episode, fields), tolerance, is_action, is_switch):
            told = episode.instructions[start] != episode.instructions[stop]
            keep[start:stop] = told or any(_changes(episode, n, start, stop) for n in cameras)
        kept.append(episode if keep.all() else views.at_steps(episode, np.flatnonzero(keep)))
    _report(episodes, kept, "are pauses")
    return kept


def ends_at_rest(episode: Episode) -> bool:
    """Whether its actions had slowed to under half of their usual pace, and were not cut off."""
    if len(episode) <= _SHORTEST_PAUSE:
        return False
    moves = abs(np.diff(_joined(episode, ["action"]), axis=0))
    usual = np.median(moves, axis=0)  # It is 0 for a switch, such as a gripper's.
    return bool(usual.any() and (moves[-2:, usual > 0] / usual[usual > 0]).mean() < 0.5)


def _pauses(
    values: np.ndarray, tolerance: np.ndarray, is_action: np.ndarray, is_switch: np.ndarray
) -> Iterator[tuple[int, int]]:
    moves = abs(np.diff(values, axis=0))
    for start, last in _runs(np.asarray((moves <= tolerance).all(1))):
        after_switch = (moves[max(0, start - _LAG) : start] > tolerance)[:, is_switch].any()
        while last - start + 1 >= _SHORTEST_PAUSE:
            away = abs(values[start : last + 2] - values[start])
            length = int((away > tolerance).any(1).argmax())
            if not length:  # It lasts to the episode's end.
                break
            before, after = np.array_split(values[start : start + length], 2)
            if length >= _SHORTEST_PAUSE and not after_switch:
                is_still = (abs(after.mean(0) - before.mean(0)) <= tolerance / 3).all()
                acts = (away[length] > tolerance)[is_action].any()
                if is_still and acts and (away[length] <= 2 * tolerance)[~is_action].all():
                    yield start, start + length
            start += length


def _changes(episode: Episode, camera: str, *steps: int) -> bool:
    before, after = frames = channels_last(episode.read(camera, [*steps])).astype(np.float32)
    white = 255 if episode.columns[camera].field.dtype == "uint8" else frames.max()
    starts = [np.arange(0, side - 1, _BLOCK) for side in before.shape[:2]]
    sums = np.add.reduceat(np.add.reduceat(abs(after - before), starts[0]), starts[1], axis=1)
    return bool(sums.max() > _BLOCK**2 * _VISIBLE * white / 255)


def _joined(episode: Episode, fields: Sequence[str]) -> np.ndarray:
    """[steps, numbers]"""
    return np.hstack([episode.read(name).reshape(len(episode), -1) for name in fields], dtype=float)


def _sample(episodes: Sequence[Episode], fields: Sequence[str]) -> list[np.ndarray]:
    stride = 1 + sum(map(len, episodes)) // _SAMPLE
    return [_joined(episode, fields) for episode in episodes[::stride]]


def _runs(flags: np.ndarray) -> list[list[int]]:
    """The start and the stop of each run of true flags."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()


def _report(before: Sequence[Episode], after: Sequence[Episode], why: str) -> None:
    total, kept = (sum(map(len, episodes)) for episodes in (before, after))
    if kept < total:
        _log.warning("Leaving out %d of %d steps, which %s.", total - kept, total, why)
