"""Progress of the long passes before and after training."""

import datetime
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_FIRST, _EVERY = 3, 10  # Seconds between lines. A quick pass prints nothing.


def reporting(items: Iterable[T], total: int, doing: str) -> Iterator[T]:
    """`items`, with lines on standard error, since standard output may be reserved for JSON."""
    began = time.monotonic()
    due = began + _FIRST
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) >= due:
            left = datetime.timedelta(seconds=round((now - began) * (total - done) / done))
            print(f"{doing} {done:,}/{total:,}  {left} left", file=sys.stderr, flush=True)
            due = now + _EVERY
