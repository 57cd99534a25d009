"""Requests to stop, from a person or a scheduler."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from multiprocessing import util
from types import FrameType

# Windows has no SIGUSR1, with which SLURM warns of a time limit.
_STOPS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)
]


@contextlib.contextmanager
def handling_stops(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Send every stop signal to `handler` inside the block. Only the main thread can."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in _STOPS if on_main_thread}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


class StopsLeftToParent:
    """Called in a worker, makes it sit out stop signals until its parent is itself exiting.

    Schedulers signal the whole process group, and the parent needs its workers to finish the step.
    """

    def __init__(self) -> None:
        self._exiting = multiprocessing.RawValue("b")
        # This runs before multiprocessing ends its workers with SIGTERM, and waits for them.
        util.Finalize(self, setattr, (self._exiting, "value", 1), exitpriority=10)

    def __call__(self, *_: object) -> None:
        for number in _STOPS:
            signal.signal(number, lambda *_: os._exit(0) if self._exiting.value else None)


class StopRequest:
    """A handler that only takes note, so that the step can finish. A second Ctrl-C cannot wait."""

    def __init__(self) -> None:
        self.made = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.made and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.made = True
