"""From logged values to rows: averaged over a window, then written in batches."""

import contextlib
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deadreckon import files
from deadreckon.errors import InputError
from deadreckon.run.journal import Journal, Row, read_metrics, read_rows, to_line
from deadreckon.run.media import is_media, write_media
from deadreckon.run.table import Table
from deadreckon.run.trackers import Trackers
from deadreckon.types import StateDict, Values

_FLUSH_SECONDS = 1.0
_FLUSH_ROWS = 2048
_CUT = "metrics.cut.jsonl"

Window = dict[str, tuple[Any, int]]  # For each name, the sum of its values and their count.


class Metrics:
    """The writer of a run's metrics.jsonl, metrics.csv, timing.jsonl and media/."""

    def __init__(self, folder: Path, trackers: Trackers) -> None:
        self._folder, self._trackers = folder, trackers
        self._journal = Journal(folder / "metrics.jsonl")
        self._timing = Journal(folder / "timing.jsonl")
        self.table = Table(folder)
        self._window: Window = {}
        self._step = 0  # Of the window's newest value.
        self._ended: list[tuple[int, Window]] = []
        self._flushed = self._origin = time.monotonic()
        self._inherited = self._journal.size  # Bytes from earlier launches that may come again.
        self._inherited_rows: dict[int, Row] | None = None

    @property
    def seconds(self) -> float:
        """Time spent on the steps that count, over all launches."""
        return time.monotonic() - self._origin

    def add(self, values: Values, step: int, prefix: str = "") -> None:
        """Add values to the open row."""
        window, self._step = self._window, step
        for key, value in values.items():
            name = f"{prefix}{key}"
            if type(value) is not float:
                if isinstance(value, Mapping):
                    self.add(value, step, f"{name}/")
                    continue
                if is_media(value):
                    self._add_media(name, value, step)
                    continue
                if value is None:
                    continue
                value = _scalar(name, value)
            total, count = window.get(name, ("", 0))
            fresh = isinstance(total, str) or isinstance(value, str)
            window[name] = (value, 1) if fresh else (total + value, count + 1)

    def put(self, values: Values, step: int, may_replace: bool) -> None:
        """Set values in the row of `step`, with no averaging."""
        if step != self._step:
            self.end_row()
        earlier, self._window = self._window, {}
        try:
            self.add(values, step)
            if not may_replace and (again := earlier.keys() & self._window.keys()):
                raise InputError(
                    f"{min(again)!r} is logged twice at step {step}. Outside steps(), say where "
                    "each value belongs: run.log(..., step=number)."
                )
            earlier |= self._window
        finally:
            self._window = earlier

    def end_row(self, step: int | None = None) -> None:
        if self._window:
            self._ended.append((self._step if step is None else step, self._window))
            self._window = {}
        if len(self._ended) >= _FLUSH_ROWS or time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Write the rows that have ended. Only here does logging wait for a GPU."""
        rows = [{"step": step, **_means(window)} for step, window in self._ended]
        if self._inherited:
            rows = [row for row in rows if not self._was_logged(row)]
        self._journal.append(rows)
        self._ended = []
        if rows:
            self._timing.append([{"step": rows[-1]["step"], "seconds": round(self.seconds, 3)}])
            self.table.extend(rows)
            self._trackers.write(rows)
        self._flushed = time.monotonic()  # Last, or a slow flush would make the next one due.

    def mark(self) -> StateDict:
        """Put every ended row on the disk, and return what `rewind` needs to come back here."""
        self.flush()
        self._journal.sync()
        return {
            "journal": self._journal.size,
            "timing": self._timing.size,
            "seconds": self.seconds,
            "step": self._step,
            "window": {name: (_item(total), n) for name, (total, n) in self._window.items()},
        }

    def rewind(self, mark: StateDict | None, step: int) -> bool:
        """Go back to a mark, or to the start. Returns whether the journal reached that far."""
        if mark:
            self._window, self._step, self._ended = dict(mark["window"]), mark["step"], []
            self._origin = time.monotonic() - mark["seconds"]
        if mark or self._inherited:
            self._set_aside(*((mark["journal"], step) if mark else (0, math.inf)))
            self._journal.cut(mark["journal"] if mark else 0)
            self._timing.cut(mark["timing"] if mark else 0)
            self.table.invalidate()
        self._inherited = 0
        self._trackers.open(step)
        return not mark or self._journal.size == mark["journal"]

    def close(self, failed: bool) -> None:
        try:
            self.end_row()
            self.flush()
            self.table.refresh()
        finally:
            self._journal.close()
            self._timing.close()
            self._trackers.close(failed)

    def _set_aside(self, start: int, step: float) -> None:
        """Keep the rows past byte `start` that training on from `step` will not bring back."""
        rows = [row for row in read_rows(self._journal.path, start) if row["step"] <= step]
        if rows:
            with contextlib.closing(Journal(self._folder / _CUT)) as kept:
                kept.append(rows)

    def _add_media(self, name: str, media: object, step: int) -> None:
        path = write_media(self._folder / "media", f"{files.safe_name(name)}-{step}", media)
        self._trackers.write_media(step, name, media, path)

    def _was_logged(self, row: Row) -> bool:
        """Whether an earlier launch left these very values, in a run that nothing rewinds."""
        if self._inherited_rows is None:
            self._inherited_rows = {old["step"]: old for old in read_metrics(self._folder)}
        old = self._inherited_rows.pop(row["step"], {})
        return to_line({name: old.get(name) for name in row}) == to_line(row)


def _scalar(name: str, value: object) -> float | str | torch.Tensor:
    """A Python number or text. A tensor on a GPU stays there, cut from its graph."""
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_cpu:
        wide = torch.float32 if value.is_mps else torch.float64
        dtype = wide if value.is_floating_point() else torch.int64
        return value.detach().reshape(()).to(dtype, copy=True)
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        if np.prod(value.shape) != 1:
            raise InputError(
                f"Cannot log {name!r}, which has shape {tuple(value.shape)}. Log its mean, or "
                "wrap it in dr.Histogram, dr.Image or dr.Video."
            )
        value = value.item()
    if isinstance(value, int | float | str):
        return value
    raise InputError(
        f"Cannot log {name!r}, of type {type(value).__qualname__}. Log a number, text, a "
        "matplotlib figure, or a dr.Histogram, dr.Image or dr.Video."
    )


def _item(value: Any) -> Any:
    return value if type(value) is float or not torch.is_tensor(value) else value.item()


def _means(window: Window) -> Row:
    return {
        name: _item(total) if count == 1 else _item(total) / count
        for name, (total, count) in window.items()
    }
