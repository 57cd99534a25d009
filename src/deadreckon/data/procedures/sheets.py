"""Delimited text as people and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from deadreckon import files
from deadreckon.errors import InputError

TIME_FORMS = "Write a time as 62.5, 1:02.5 or 00:01:02.5."

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # Rows. What comes before it is a title.


class Sheet:
    """The rows under the first line that names every `required` column, in any case or order."""

    def __init__(self, path: Path, required: Sequence[str], optional: Sequence[str]) -> None:
        self._path, self._text = path, files.read_text(path)
        self._delimiter, header_at, header = self._find_header(required)
        self.columns = [name for name in (*required, *optional) if name in header]
        self.rows: list[tuple[str, dict[str, str]]] = []
        """Where each row is, and its cells by column."""
        if twice := [name for name in self.columns if header.count(name) > 1]:
            raise InputError(f"{path}, row {header_at}: two columns are named {twice[0]!r}.")
        for number, cells in self._parse(self._delimiter):
            if number <= header_at or not any(cells) or _names(cells) == header:
                continue
            where = f"{path}, row {number}"
            if any(cells[len(header) :]):
                raise InputError(
                    f"{where} has {len(cells)} cells, and the header {len(header)}. Put quotes "
                    f"around a cell that contains {self._delimiter!r}, such as a decimal comma."
                )
            given = dict(zip(header, cells, strict=False))
            row = {name: given.get(name, "") for name in self.columns}
            if empty := [name for name, cell in row.items() if name in required and not cell]:
                raise InputError(f"{where}: the {empty[0]} is empty.")
            self.rows.append((where, row))
        if not self.rows:
            raise InputError(f"{path} has a header and no rows.")

    def times(self, *columns: str) -> list[list[float]]:
        """These columns of each row, which hold numbers or clock times.

        The decimal mark of the numbers is worked out once, from all of them.
        """
        cells = [(where, name, row[name]) for where, row in self.rows for name in columns]
        point, comma = ([_number(cell, mark) for *_, cell in cells] for mark in ".,")
        for (where, name, cell), *readings in zip(cells, point, comma, strict=True):
            if readings == [None, None]:
                raise InputError(f"{where}: the {name} is {cell!r}. {TIME_FORMS}")
        fitting = [values for values in (point, comma) if None not in values]
        if not fitting:
            (here, _, one), (there, _, other) = (cells[v.index(None)] for v in (point, comma))
            raise InputError(
                f"{here} has {one!r}, and {there} has {other!r}. Use one decimal mark."
            )
        for (where, name, cell), *readings in zip(cells, *fitting, strict=True):
            # Semicolons are the sign of a locale in which a point may group thousands.
            if readings[0] != readings[-1] and ("," in cell or self._delimiter == ";"):
                raise InputError(
                    f"{where}: the {name} {cell!r} could mean {readings[0]:g} or {readings[1]:g}. "
                    "Write it without a thousands separator, or with four decimals."
                )
        flat = [value or 0.0 for value in fitting[0]]
        return [flat[i : i + len(columns)] for i in range(0, len(flat), len(columns))]

    def _find_header(self, required: Collection[str]) -> tuple[str, int, list[str]]:
        candidates = [
            (delimiter, number, _names(cells))
            for delimiter in _DELIMITERS
            for number, cells in self._parse(delimiter, _HEADER_WITHIN)
        ]
        nothing: tuple[str, int, list[str]] = (",", 0, [])
        best = max([nothing, *candidates], key=lambda found: len({*required} & {*found[2]}))
        if missing := [name for name in required if name not in best[2]]:
            raise InputError(
                f"{self._path} has no column named {missing[0]!r}. Its header needs: "
                f"{', '.join(required)}."
            )
        return best

    def _parse(self, delimiter: str, lines: int | None = None) -> Iterator[tuple[int, list[str]]]:
        text = "\n".join(self._text.split("\n")[:lines])
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            for number, cells in enumerate(reader, 1):
                yield number, [re.sub("[\0\ufeff]", "", cell).strip() for cell in cells]
        except csv.Error as error:
            raise InputError(f"{self._path}, row {reader.line_num}: {error}.") from error


def clock_seconds(text: str) -> float | None:
    """The seconds in M:SS or H:MM:SS, with any decimals, if `text` is such a time."""
    if not (found := re.fullmatch(r"(\d+)(?::([0-5]?\d))?:([0-5]?\d(?:[.,]\d+)?)", text)):
        return None
    parts = [float(part.replace(",", ".")) for part in found.groups() if part]
    return sum(part * 60**power for power, part in enumerate(reversed(parts)))


def _names(cells: list[str]) -> list[str]:
    return [cell.casefold().strip("#*: ") for cell in cells]


def _number(cell: str, decimal: str) -> float | None:
    """The number in `cell`, if it is one where `decimal` is the decimal mark."""
    if ":" in cell:
        return clock_seconds(cell)
    group = "[,'’\\s]" if decimal == "." else "[.'’\\s]"  # noqa: RUF001
    whole = rf"(?:\d*|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)"
    if not re.fullmatch(rf"[+-]?(?=[.,]?\d){whole}(?:[{decimal}]\d*)?(?:[eE][+-]?\d+)?", cell):
        return None
    return float(re.sub(group, "", cell).replace(",", "."))
