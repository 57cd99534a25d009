"""Writing a run's rows to its files and trackers, in batches."""

import contextlib
import math
import time
from pathlib import Path

from deadreckon import files
from deadreckon.run.journal import Journal, Row, read_metrics, read_rows, to_line
from deadreckon.run.media import write_media
from deadreckon.run.rows import Rows
from deadreckon.run.table import Table
from deadreckon.run.trackers import Trackers
from deadreckon.types import StateDict

_FLUSH_SECONDS = 1.0
_FLUSH_ROWS = 2048
_CUT = "metrics.cut.jsonl"


class Metrics:
    """The writer of a run's metrics.jsonl, metrics.csv, timing.jsonl and media/."""

    def __init__(self, folder: Path, rows: Rows, trackers: Trackers) -> None:
        self._folder, self._rows, self._trackers = folder, rows, trackers
        rows.write_media = self._add_media
        self._journal = Journal(folder / "metrics.jsonl")
        self._timing = Journal(folder / "timing.jsonl")
        self.table = Table(folder)
        self._flushed = self._origin = time.monotonic()
        self._inherited = self._journal.size  # Bytes from earlier launches that may come again.
        self._inherited_rows: dict[int, Row] | None = None

    @property
    def seconds(self) -> float:
        """Time spent on the steps that count, over all launches."""
        return time.monotonic() - self._origin

    def end_row(self, step: int | None = None) -> None:
        self._rows.end(step)
        self.flush_if_due()

    def flush_if_due(self) -> None:
        waited = time.monotonic() - self._flushed
        if len(self._rows.ended) >= _FLUSH_ROWS or waited > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Write the rows that have ended."""
        rows = self._rows.means()
        if self._inherited:
            rows = [row for row in rows if not self._was_logged(row)]
        self._journal.append(rows)
        self._rows.ended.clear()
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
            **self._rows.state_dict(),
        }

    def rewind(self, mark: StateDict | None, step: int) -> bool:
        """Go back to a mark, or to the start. Returns whether the journal reached that far."""
        if mark:
            self._rows.load_state_dict(mark)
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
