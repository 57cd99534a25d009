"""Requests to stop, from a person or a scheduler."""

import contextlib
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing import util
from types import FrameType

from deadreckon.errors import RESUMABLE

PATIENCE_SECONDS = 5.0

# Windows has no SIGUSR1, with which SLURM warns of a time limit.
_STOPS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)
]
_log = logging.getLogger("deadreckon")


@contextlib.contextmanager
def handling_stops(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Send every stop signal to `handler` inside the block. Only the main thread can."""
    before = {number: signal.signal(number, handler) for number in _STOPS if _on_main_thread()}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


def die_with_parent() -> None:
    """Called in a worker, ends it when its parent has gone, even if it is stuck."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class StopsLeftToParent:
    """Called in a worker, makes it sit out stop signals until its parent is itself exiting.

    Schedulers signal the whole process group, and the parent needs its workers to finish the step.
    It then calls `also`, a loader's own `worker_init_fn`.
    """

    def __init__(self, also: Callable[[int], None] | None = None) -> None:
        self._also, self._exiting = also, multiprocessing.RawValue("b")
        # This runs before multiprocessing ends its workers with SIGTERM, and waits for them.
        util.Finalize(self, setattr, (self._exiting, "value", 1), exitpriority=10)

    def __call__(self, worker: int) -> None:
        for number in _STOPS:
            signal.signal(number, lambda *_: os._exit(0) if self._exiting.value else None)
        die_with_parent()
        if self._also:
            self._also(worker)


class StopRequest:
    """A handler that only takes note, so that the step can finish. A second Ctrl-C cannot wait."""

    def __init__(self) -> None:
        self.made = self.insisted = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.made and number == signal.SIGINT:
            self.insisted = True
            raise KeyboardInterrupt
        self.made = True


class Watchdog:
    """Says so when a stop signal has to wait, and ends the process if it then comes again.

    Python runs a handler only between the main thread's instructions, so never during a collective
    that a hung rank holds up. The wakeup descriptor is written at once, and a thread reads it.
    """

    _active: "Watchdog | None" = None

    def __init__(self, waiting_for: Callable[[], str]) -> None:
        self._waiting_for = waiting_for

    def __enter__(self) -> None:
        if _on_main_thread() and Watchdog._active is None:  # One serves loops that overlap.
            self._ours, self._theirs = socket.socketpair()
            self._theirs.setblocking(False)
            self._before = signal.set_wakeup_fd(self._theirs.fileno(), warn_on_full_buffer=False)
            self._thread = threading.Thread(target=self._watch, name="stop signals", daemon=True)
            self._thread.start()
            Watchdog._active = self

    def __exit__(self, *exception: object) -> None:
        if Watchdog._active is self:
            signal.set_wakeup_fd(self._before)
            Watchdog._active = None
            with self._ours, self._theirs:
                self._theirs.send(b"\0")
                self._thread.join()

    def _watch(self) -> None:
        first, warned = None, False
        while True:
            try:
                [number] = self._ours.recv(1)
            except TimeoutError:
                self._warn(signal.Signals(first or 0).name)
                self._ours.settimeout(None)
                warned = True
                continue
            if number == 0:
                return
            if self._before != -1:  # An event loop's, as in a notebook.
                with contextlib.suppress(OSError):
                    os.write(self._before, bytes([number]))
            if warned and number == first != signal.SIGINT:  # That raises, and spares a notebook.
                _log.warning("Stopped without saving. The last checkpoint is kept.")
                os._exit(RESUMABLE)
            # A handler of the script's own may have other plans.
            if first is None and isinstance(signal.getsignal(number), StopRequest):
                first = number
                self._ours.settimeout(PATIENCE_SECONDS)

    def _warn(self, name: str) -> None:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        _log.warning(
            "%s came %g seconds ago, and the run is still waiting for %s. Send it again to stop "
            "without saving. The main thread is here:\n%s",
            *(name, PATIENCE_SECONDS, self._waiting_for()),
            "".join(traceback.format_stack(frame, 20)).rstrip(),
        )

    @classmethod
    def _forget(cls) -> None:
        """A forked worker's signals are its own."""
        if cls._active:
            cls._active = None
            signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Watchdog._forget)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
