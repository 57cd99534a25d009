"""Joints in several data sets: bringing them to one order and one unit, and unwrapping angles."""

import dataclasses
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from deadreckon.data.demos.episodes import Episode
from deadreckon.data.demos.views import Mapped, recorded, with_columns
from deadreckon.errors import InputError

A = TypeVar("A", np.ndarray, torch.Tensor)

OTHER_UNIT = 15  # How many times larger and wider a field must be, to be in another unit.
_FACTORS = 180 / math.pi, 1_000  # Degrees to a radian, and millimetres to a metre.
_PERIODS = 2 * math.pi, 360, 4_096  # The last is an encoder's ticks.
GRIPPER = re.compile("grip|finger|jaw|claw", re.IGNORECASE)  # It has units of its own.
_log = logging.getLogger("deadreckon")


class Convention(NamedTuple):
    """How a data set or a policy has a vector."""

    source: object
    names: Sequence[str]  # Empty if its numbers have none.
    ends: np.ndarray  # [2, N]: the lowest and the highest value of each.


def ends_of(episodes: Iterable[Episode], field: str) -> np.ndarray:
    """[2, ...]: the lowest and the highest value of each number."""
    blocks = (block for each in episodes if recorded(each, field) for block in each.blocks(field))
    ends = np.array([(block.min(0), block.max(0)) for block in blocks], float)
    return np.stack([ends[:, 0].min(0), ends[:, 1].max(0)])


def in_order(episodes: Sequence[Episode], field: str, names: Sequence[str] = ()) -> list[Episode]:
    """With the joints in the order of `names`, or else of the first episode that names them."""
    names = names or next((each.names[field] for each in episodes if each.names.get(field)), ())
    wanted, ordered, moved = [*map(_plain, names)], [], []
    for episode in episodes:
        stated = tuple(episode.names.get(field, ()))
        own = [*map(_plain, stated)]
        if stated != tuple(names) and sorted(own) == sorted({*wanted}):
            order = partial(np.take, indices=[*map(own.index, wanted)], axis=1)
            episode = with_columns(episode, {field: Mapped(episode.columns[field], order)})
            episode = dataclasses.replace(episode, names={**episode.names, field: tuple(names)})
            moved += [episode.source] * (own != wanted)
        elif len(own) == len(wanted) and any(
            a != b and a in wanted for a, b in zip(own, wanted, strict=True)
        ):
            raise InputError(
                f"{field!r} has the joints {[*stated]} in {episode.source}, which "
                f"cannot be brought to the order {[*names]}. If both are right, add --no-clean."
            )
        ordered.append(episode)
    for source in dict.fromkeys(moved):
        _log.warning("%s: the joints of %r are brought to the order %s.", source, field, [*names])
    return ordered


def _plain(joint: str) -> str:
    """LeRobot has called one joint main_elbow, elbow and elbow.pos."""
    return joint.lower().removeprefix("main_").removesuffix(".pos")


def in_one_unit(
    episodes: Sequence[Episode], field: str, wanted: Convention | None = None
) -> list[Episode]:
    """In the units of `wanted`, or else of the first data set. Raises if that cannot be done."""
    sources = defaultdict(list)
    for episode in episodes:
        sources[episode.source].append(episode)
    if len(sources) == 1 and not wanted:
        return [*episodes]
    factors = {}
    for source, group in sources.items():
        found = Convention(source, group[0].names.get(field, ()), ends_of(group, field))
        wanted = wanted or found
        if (factor := _factors(field, found, wanted)) is not None:
            factors[source] = partial(np.multiply, factor.astype(np.float32))
            _log.warning("%s: %r is brought to the units of %s.", source, field, wanted.source)
    return [
        with_columns(each, {field: Mapped(each.columns[field], factors[each.source])})
        if each.source in factors
        else each
        for each in episodes
    ]


def _factors(field: str, found: Convention, wanted: Convention) -> np.ndarray | None:
    """What to multiply each number by. None if the units look the same."""
    sizes, spans = (
        np.stack([measure(each.ends) for each in (found, wanted)])
        for measure in (lambda ends: abs(ends).max(0), lambda ends: ends[1] - ends[0])
    )
    if not (moving := (spans > 0).all(0)).any():
        return None
    logs = np.diff(np.log(np.maximum(sizes, 1e-30)), axis=0)[0]
    widened = np.diff(np.log(np.maximum(spans, 1e-30)), axis=0)[0]
    by_size, by_span = np.median(logs[moving]), np.median(widened[moving])
    units = np.log(_FACTORS)[:, None] * [1, -1]
    # Only some may differ, such as the places in a pose. A joint that was still also seems to.
    is_apart = (found.ends[0] > wanted.ends[1]) | (found.ends[1] < wanted.ends[0])
    fits = moving & (abs(logs - units[..., None]) < 0.7) & (abs(widened - units[..., None]) < 1.4)
    votes = (fits * (1 + 2 * is_apart)).sum(2)
    if votes.max() >= 3:
        unit = units.flat[votes.argmax()]
    elif min(abs(by_size), by_span * np.sign(by_size)) >= math.log(OTHER_UNIT):
        unit = units.flat[abs(units - by_size).argmin()]
    else:
        return None
    if found.names and tuple(found.names) == tuple(wanted.names):
        factors = np.where(abs(logs - unit) < abs(logs), math.exp(unit), 1)
        ends = np.stack([found.ends * factors, wanted.ends])
        shared, whole = ends[:, 1].min(0) - ends[:, 0].max(0), np.ptp(ends, axis=(0, 1))
        needed = np.array([0.8 if GRIPPER.search(name) else 0.1 for name in found.names])
        if (shared >= needed * whole)[moving].all():
            return factors
    ranges = (f"{e.ends.min():.4g} to {e.ends.max():.4g} in {e.source}" for e in (wanted, found))
    why = "No one change of unit fits" if found.names and wanted.names else "No names of joints say"
    raise InputError(
        f"{field!r} runs from {', and from '.join(ranges)}, as if in different units. {why} how to "
        "convert them. Convert one data set, or if both are right, add --no-clean."
    )


class Angles(NamedTuple):
    """Which numbers of a vector wrap around. Each is a list with an entry for every number."""

    period: Sequence[float]  # 0 for one that does not.
    recorded: Sequence[float]  # Where a turn begins in the data.
    start: Sequence[float]  # Where it begins for a policy: far from any value that occurs.

    def unwrapped(self, values: np.ndarray) -> np.ndarray:
        return wrapped(values, *np.array([self.start, self.period], np.float32))


def wrapped(values: A, start: A, period: A) -> A:
    """Each in the turn that begins at `start`. With a period of 0, it stays as it is."""
    return values - (values - start) // (period + (period == 0)) * period


def find_angles(episodes: Sequence[Episode], field: str) -> Angles | None:
    """An angle lies within one turn, and jumps by nearly a turn but hardly ever by half."""
    low, high = ends_of(episodes, field)
    period = sum(each * (abs((high - low) / each - 0.95) < 0.051) for each in _PERIODS)
    if not np.any(period):
        return None
    bins, turn = 36, np.where(period, period, 1)
    begins = np.where(low < -turn / 4, -turn / 2, 0)
    counts, visited = np.zeros((3, len(low))), np.zeros((bins, len(low)), bool)
    for episode in episodes:
        turns = (episode.read(field) - begins) / turn
        visited[(turns * bins).astype(int).clip(0, bins - 1), np.arange(len(low))] = True
        moves = abs(np.diff(turns, axis=0))
        counts += [part.sum(0) for part in (moves > 0.75, abs(moves - 0.5) < 0.25, moves > 0)]
    jumps, halves, moved = counts
    in_one_turn = (low >= begins - turn / 100) & (high <= begins + 1.01 * turn)
    wraps = (period > 0) & in_one_turn & (jumps > 4 * halves) & (jumps < moved)
    if not wraps.any():
        return None
    starts = begins + turn * [_middle_of_widest_gap(column) / bins for column in visited.T]
    _log.warning("In %r, the numbers %s are angles that wrap.", field, wraps.nonzero()[0].tolist())
    return Angles(*((values * wraps).tolist() for values in (period, begins, starts)))


def _middle_of_widest_gap(visited: np.ndarray) -> float:
    """In bins. 0 if the angle goes all the way round."""
    places = np.flatnonzero(visited)
    gaps = np.diff(places, append=places[-1])
    return places[gaps.argmax()] + (gaps.max() + 1) / 2 if gaps.max() > 2 else 0
