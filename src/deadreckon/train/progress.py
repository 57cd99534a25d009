"""Progress for whoever is watching: a bar on a terminal, plain lines in a pipe."""

import datetime
import sys
import time
from typing import Self

from rich import progress as bars
from rich.markup import escape

from deadreckon.runtime import ranks

_LINE_SECONDS = 10


class ProgressBar:
    def __init__(self, title: str, start: int, total: int) -> None:
        self.score: float | None = None
        self._title, self._start, self._total = title, start, total
        self._began = self._shown = time.monotonic()
        self._shown_score: float | None = None
        self._first = True
        self._bar: bars.Progress | None = None

    def __enter__(self) -> Self:
        if ranks.is_main():
            verb = f"Resuming {self._title} at step {self._start:,} of" if self._start else None
            print(f"{verb or f'Training {self._title} for'} {self._total:,} steps.", flush=True)
            if sys.stdout.isatty():
                columns = bars.BarColumn(), bars.TextColumn("{task.description}")
                self._bar = bars.Progress(*columns, refresh_per_second=4)
                self._task = self._bar.add_task("", total=self._total, completed=self._start)
                self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()

    def reach(self, step: int) -> None:
        now = time.monotonic()
        if self._first and step < self._total:
            # The first step may have compiled the search, which says nothing about the rest.
            self._first, self._start, self._began, self._shown = False, step, now, now
            return
        news = step >= self._total or self.score != self._shown_score
        if not (news or now - self._shown > (0.2 if self._bar else _LINE_SECONDS)):
            return
        self._shown, self._shown_score = now, self.score
        speed = (step - self._start) / max(now - self._began, 1e-9)
        left = datetime.timedelta(seconds=round(max(self._total - step, 0) / speed))
        score = "" if self.score is None else f"  score {self.score:.4g}"
        line = f"step {step:,}/{self._total:,}{score}  {speed:,.0f} steps/s  {left} left"
        if self._bar:
            self._bar.update(self._task, completed=step, description=escape(line))
        elif ranks.is_main():
            print(line, flush=True)
