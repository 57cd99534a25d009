"""Requests to stop, from a person or a scheduler."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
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


class StopRequest:
    """A handler that only takes note, so that the step can finish. A second Ctrl-C cannot wait."""

    def __init__(self) -> None:
        self.made = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.made and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.made = True
