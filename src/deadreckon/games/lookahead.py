"""Minimax lookahead: what the rules alone prove of positions, by trying every line of play."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from deadreckon.arrays import host
from deadreckon.games.base import CHANCE, Positions
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested

Stepper = Callable[[Nested, np.ndarray], Positions]

_DELAY = 1e-12  # A discount per move, so that quicker wins rank higher. float32 cannot show it.
_WIN = 1 - 1e-8
# Where positions recur, lines neither end nor grow. These limit their length, and their total.
_DEEPEST, _WIDTHS = 64, 5
_LINES_AT_ONCE = 1 << 19  # About 100 MB of them, for a state of a few numbers.


class _Level(NamedTuple):
    """Positions that lie equally deep, and the moves that were tried in them."""

    positions: Positions
    rows: np.ndarray
    moves: np.ndarray
    results: np.ndarray  # After each of those moves.
    followed: np.ndarray  # Which of them lead into the next level,
    onto: np.ndarray  # and to which of its rows.


def look_ahead(step: Stepper, positions: Positions, depth: int, width: int = 0) -> Positions:
    """Go `depth` moves deep, and then on from each position while it has at most `width` lines.

    A position that the lines decide gets its result, and keeps only its best moves: the quickest
    wins, or the slowest losses. Any other loses the moves that are shown to lose. With a `width`,
    lines that meet are merged, so states must be arrays of numbers.
    """
    count = len(positions.result)
    if width and count > (share := max(1, _LINES_AT_ONCE // width)):
        parts = (nested.take(positions, slice(at, at + share)) for at in range(0, count, share))
        return nested.concatenate([look_ahead(step, part, depth, width) for part in parts])
    levels = [*_levels(step, positions, depth, width)] if depth or width else []
    if not levels:
        return positions
    values = np.full(levels[-1].onto.max(initial=0) + 1, np.nan)
    for level in reversed(levels):
        values, pruned = _minimax(level, values)
    result = np.where(np.isnan(values), positions.result, values.astype(np.float32))
    return positions._replace(legal=positions.legal * ~pruned, result=result)


def _levels(step: Stepper, positions: Positions, depth: int, width: int) -> Iterator[_Level]:
    origin = np.arange(len(positions.result))  # The position that each line starts from.
    spent = np.zeros(len(origin))
    for level in range(max(depth, _DEEPEST)):
        tried = host(positions.legal) > 0
        tried[~np.isnan(positions.result) | (positions.player == CHANCE)] = False
        if width:
            spent += (lines := np.bincount(origin, tried.sum(1), len(spent)))
            if level >= depth:
                tried[((lines > width) | (spent > _WIDTHS * width))[origin]] = False
        rows, moves = np.nonzero(tried)
        if not len(rows):
            return
        after = step(nested.take(positions.state, rows), moves)
        if level + 1 == depth and not width:
            yield _Level(positions, rows, moves, host(after.result), rows[:0], rows[:0])
            return
        won = np.zeros(len(tried), bool)
        won[rows[after.result * (1 - 2 * positions.player[rows]) > _WIN]] = True
        kept = followed = np.flatnonzero(np.isnan(after.result) & ~won[rows])
        onto = np.arange(len(followed))
        if width and len(followed):
            first, onto = _distinct(origin[rows[followed]], nested.take(after.state, followed))
            kept = followed[first]
        yield _Level(positions, rows, moves, host(after.result), followed, onto)
        positions, origin = nested.take(after, kept), origin[rows[kept]]


def _distinct(*batches: Nested) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each kind, and for every row which kind it is."""
    columns = (host(leaf).reshape(len(leaf), -1) for leaf in nested.leaves(batches))
    rows = np.hstack([np.ascontiguousarray(column).view(np.uint8) for column in columns])
    keys = rows.view(f"V{rows.shape[1]}")[:, 0]
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


def _minimax(level: _Level, below: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Player 0's values [B], with NaN where they are open, and the moves not to play [B, A]."""
    outcomes, side = level.results.astype(np.float64), 1 - 2 * level.positions.player
    outcomes[level.followed] = below[level.onto]
    q = np.full(level.positions.legal.shape[::-1], -np.inf)  # [A, B] is faster to reduce.
    q[level.moves, level.rows] = outcomes * side[level.rows]
    best = np.fmax.reduce(q)
    decided = (best > _WIN) | (np.isfinite(best) & ~np.isnan(q).any(0))
    pruned = np.where(decided, q != best, np.isfinite(q) & (q < -_WIN))
    delayed = best * (1 - _DELAY * (abs(best) > _WIN))
    return np.where(decided, side * delayed, np.nan), pruned.T
