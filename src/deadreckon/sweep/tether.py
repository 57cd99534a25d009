"""`python -m deadreckon.sweep.tether FOLDER WORDS...` is `deadreckon WORDS...`, tied to a sweep.

Standard input is a pipe from the sweep. It closes however the sweep ends, even by SIGKILL, and
then the run saves and stops instead of living on as an orphan.
"""

import json
import os
import runpy
import signal
import sys
import threading
from pathlib import Path

import filelock

FLAGS = "DEADRECKON_SWEEP_FLAGS"
"""The variable with further words, as JSON, which other users must not see in a process list."""


def turn(folder: Path) -> filelock.BaseFileLock:
    """Held while a sweep's process works in `folder`, so that the next can wait for it."""
    return filelock.FileLock(folder / ".sweep.lock")


def _stop_with_the_sweep() -> None:
    while os.read(0, 1):
        pass
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    if sys.platform != "win32":
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # A scheduler's word to submitit, not to us.
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    sys.argv += json.loads(os.environ.pop(FLAGS, "[]"))
    with turn(Path(sys.argv.pop(1))):
        runpy.run_module("deadreckon", run_name="__main__", alter_sys=True)
