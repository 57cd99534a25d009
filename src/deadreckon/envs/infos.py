"""The infos of a batch, read by name or by row, in each of the layouts that simulators use."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from deadreckon.arrays import host
from deadreckon.envs.faults import at_fault
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested


class InfoColumn(NamedTuple):
    """What the infos hold under one name."""

    values: Nested  # [N, ...]. Those of the rows that lack it mean nothing.
    present: np.ndarray  # [N]


class Infos(Sequence[dict]):
    """A list with a dict for each row, or one dict of batches.

    In the latter, "_NAME" may have a flag for each row that has NAME, as in Gymnasium.
    """

    def __init__(self, given: Mapping | Sequence[Mapping], count: int) -> None:
        if not isinstance(given, Mapping | Sequence):
            raise at_fault(f"Its info is {given!r:.80}, and must be a dict.")
        # A list of another length is a log of the simulator's own, and is about no row.
        self._given = given if isinstance(given, Mapping) or len(given) == count else {}
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: Any) -> Any:
        if not isinstance(self._given, Mapping):
            return self._given[row]
        return _row(self._given, range(self._count)[row], self._count)

    def column(self, name: str) -> InfoColumn | None:
        """None if no row has `name`, which may lead into nested dicts by dots."""
        given = self._given
        if not isinstance(given, Mapping):
            return _stacked([_find(info, name)[0] for info in given])
        values, flags = _find(given, name)
        if values is None:
            return None
        present = np.ones(self._count, bool) if flags is None else host(flags).astype(bool)
        if isinstance(values, list) or getattr(values, "dtype", None) == np.dtype(object):
            rows = zip(values, present, strict=False)
            return _stacked([value if has else None for value, has in rows])
        return InfoColumn(values, present)

    def before_reset(self, ended: np.ndarray) -> "Infos":
        """The step's own infos, from a simulator that has already reset the `ended` rows."""
        given = self._given
        if not isinstance(given, Mapping):
            return Infos([info.get("final_info") or info for info in given], self._count)
        if (final := given.get("final_info")) is None:
            return self
        return _Merged(
            self, Infos(final if isinstance(final, Mapping) else [*final], len(self)), ended
        )


class _Merged(Infos):
    """`ended` rows come from `final`, and the others from `rest`."""

    def __init__(self, rest: Infos, final: Infos, ended: np.ndarray) -> None:
        self._rest, self._final, self._ended, self._count = rest, final, ended, len(rest)

    def __getitem__(self, row: Any) -> Any:
        return (self._final if self._ended[row] else self._rest)[row]

    def column(self, name: str) -> InfoColumn | None:
        rest, final = self._rest.column(name), self._final.column(name)
        if rest is None or final is None:
            only, rows = (final, self._ended) if rest is None else (rest, ~self._ended)
            return only and InfoColumn(only.values, only.present & rows)
        both = (nested.apply(self._for_each_row, column) for column in (final, rest))
        return InfoColumn(*nested.where(self._ended, *both))

    def _for_each_row(self, values: object) -> np.ndarray:
        array = host(values)
        return array if array.ndim else np.full(len(self), array)


def _find(info: Mapping | None, name: str) -> tuple[Nested, Nested]:
    """An entry and its flags."""
    if not isinstance(info, Mapping):
        return None, None
    if name in info or "." not in name:
        return info.get(name), info.get(f"_{name}")
    group, _, rest = name.partition(".")
    return _find(info.get(group), rest)


def _stacked(values: list[Nested]) -> InfoColumn | None:
    present = np.array([value is not None for value in values])
    if not present.any():
        return None
    rows = [values[present.argmax()] if value is None else value for value in values]
    return InfoColumn(nested.stack([np.array(r) if _is_numbers(r) else r for r in rows]), present)


def _is_numbers(value: object) -> bool:
    return isinstance(value, list | tuple) and all(map(np.isscalar, value))


def _row(info: Mapping, row: int, count: int) -> dict:
    def of_row(values: Nested) -> Nested:
        if isinstance(values, Mapping):
            return _row(values, row, count)
        return values[row] if tuple(getattr(values, "shape", ()))[:1] == (count,) else values

    return {
        name: of_row(values)
        for name, values in info.items()
        if not str(name).startswith("_") and (f"_{name}" not in info or info[f"_{name}"][row])
    }
