"""Writing a run's rows to its files and trackers, in batches."""

import time
from pathlib import Path

from deadreckon import files
from deadreckon.run.journal import Journal, Row, read_metrics, read_rows, to_line
from deadreckon.run.media import write_media
from deadreckon.run.rows import Rows
from deadreckon.run.table import CsvTable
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
        self.table = CsvTable(folder)
        self._flushed = self._origin = time.monotonic()
        self._earlier, self._rewound = self._journal.size, False  # Bytes from earlier launches.
        self._cut: list[Row] = []
        self._earlier_rows: dict[int, Row] | None = None

    @property
    def seconds(self) -> float:
        """Time spent on the steps that count, over all launches."""
        return time.monotonic() - self._origin

    def flush_if_due(self) -> None:
        waited = time.monotonic() - self._flushed
        if len(self._rows.ended) >= _FLUSH_ROWS or waited > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Write the rows that have ended."""
        rows = self._rows.means()
        if self._earlier and not self._rewound:
            rows = [row for row in rows if not self._was_logged(row)]
        self._journal.append(rows)
        self._rows.ended.clear()
        if rows:
            self._timing.append([{"step": rows[-1]["step"], "seconds": round(self.seconds, 3)}])
            self.table.extend(rows)
            self._trackers.write(rows)
            if self._cut:
                self._take_back(rows)
        self._flushed = time.monotonic()  # Last, or a slow flush would make the next one due.

    def mark(self) -> StateDict:
        """Put every ended row on the disk, and return what `rewind` needs to come back here."""
        self.flush()
        self._journal.sync()
        return {
            "journal": self._journal.size,
            "timing": self._timing.size,
            "seconds": self.seconds,
            "table": self.table.mark(),
            **self._rows.state_dict(),
        }

    def reaches(self, mark: StateDict) -> bool:
        return self._journal.size >= mark["journal"]

    def rewind(self, mark: StateDict | None, step: float) -> None:
        """Go back to a mark, or to the start. Training will log the steps after `step` again."""
        if mark:
            self._rows.load_state_dict(mark)
            self._origin = time.monotonic() - mark["seconds"]
        if mark or self._earlier or (self._folder / _CUT).exists():
            size = min(mark["journal"] if mark else 0, self._journal.size)
            self._journal.cut(max(size, self._earlier))  # This launch's own rows come again.
            cut = [row for row in read_rows(self._journal.path, size) if row["step"] <= step]
            self._set_aside(cut)
            self._journal.cut(size)
            self._timing.cut(mark["timing"] if mark else 0)
            self._earlier = min(self._earlier, size)
            whole = mark and size == mark["journal"] and all(row["step"] == step for row in cut)
            self.table.rewind(mark.get("table") if mark and whole else None)
        self._rewound = True
        self._trackers.open(int(step) if mark else 0)

    def close(self, failed: bool) -> None:
        try:
            self._rows.end()
            self.flush()
            self.table.refresh()
        finally:
            self._journal.close()
            self._timing.close()
            self._trackers.close(failed)

    def _set_aside(self, rows: list[Row]) -> None:
        """Keep rows that were cut from the journal, until their values are logged again."""
        path = self._folder / _CUT
        self._cut = [*(read_rows(path) if path.exists() else ()), *rows]
        self._take_back([self._rows.open_row()], changed=bool(rows))  # Closing wrote that early.

    def _take_back(self, rows: list[Row], changed: bool = False) -> None:
        steps = {row["step"] for row in self._cut}
        again = {line for row in rows if row["step"] in steps for line in _values(row).values()}
        if not (again or changed):
            return
        kept = (
            {"step": row["step"]} | {k: row[k] for k, v in _values(row).items() if v not in again}
            for row in self._cut
        )
        self._cut = [row for row in kept if len(row) > 1]
        if self._cut:
            with files.replacing(self._folder / _CUT) as scratch:
                scratch.write_text("".join(map(to_line, self._cut)))
        else:
            (self._folder / _CUT).unlink(missing_ok=True)

    def _add_media(self, name: str, media: object, step: int) -> None:
        path = write_media(self._folder / "media", f"{files.safe_name(name)}-{step}", media)
        self._trackers.write_media(step, name, media, path)

    def _was_logged(self, row: Row) -> bool:
        """Whether an earlier launch left these very values, in a run that nothing rewinds."""
        if self._earlier_rows is None:
            self._earlier_rows = {old["step"]: old for old in read_metrics(self._folder)}
        old = self._earlier_rows.pop(row["step"], {})
        return to_line({name: old.get(name) for name in row}) == to_line(row)


def _values(row: Row) -> dict[str, str]:
    """Each value with its step and name, as text, in which NaN equals itself."""
    return {name: to_line({"step": row["step"], name: row[name]}) for name in row if name != "step"}
