"""One run of a sweep: whether it still has work to do, and the process that does it."""

import contextlib
import dataclasses
import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Literal

from deadreckon import files
from deadreckon.config.recipe import Recipe
from deadreckon.config.settings import dotted, override
from deadreckon.config.training import TrainConfig
from deadreckon.errors import RESUMABLE, InputError
from deadreckon.run.config import plain_config, plain_value
from deadreckon.run.folder import read_config
from deadreckon.sweep.tether import FLAGS
from deadreckon.train.results import read_summary
from deadreckon.train.resuming import finished_summary
from deadreckon.types import Json, Record


@dataclasses.dataclass(frozen=True)
class Job:
    agent: str
    config: TrainConfig  # Every setting, so that later edits of a config file change nothing.
    folder: Path
    variable: str = dataclasses.field(init=False, compare=False)
    """The environment variable with the flags that hold secrets, since no file may have those."""

    def __post_init__(self) -> None:
        whole = dotted(self.config, plain_value(self.config))
        flags = [word for name in self._redacted() for word in _flag(name, whole[name])]
        object.__setattr__(self, "variable", _exported(json.dumps(flags)) if flags else "")

    def __getstate__(self) -> Record:
        """A cluster's jobs are pickled into files."""
        return vars(self) | {"config": override(self.config, self._redacted())}

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")

    def is_finished(self, recipe: Recipe) -> bool:
        """Raises if the folder holds a run whose settings differ, other than as they may."""
        try:
            read_config(self.folder), read_summary(self.folder)
        except InputError:
            return False  # It is new, or damaged, which training will say and which stops no other.
        if finished_summary(self.agent, recipe, self.config, self.folder) is None:
            return False
        from deadreckon.train.fingerprint import is_current

        return is_current(self.config, self.folder)

    def _redacted(self) -> Record:
        """The settings that hold secrets, without those."""
        whole, shown = (dotted(self.config, f(self.config)) for f in (plain_value, plain_config))
        return {name: value for name, value in shown.items() if value != whole[name]}


def _flag(name: str, value: Json) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [f"--{name}", *(item if isinstance(item, str) else json.dumps(item) for item in items)]


def _exported(text: str) -> str:
    """The name of an environment variable that holds `text`. Jobs with equal secrets share one."""
    names = (f"DEADRECKON_SWEEP_FLAGS_{number}" for number in itertools.count())
    return next(name for name in names if os.environ.setdefault(name, text) == text)


@dataclasses.dataclass(frozen=True)
class Ending:
    job: Job
    state: Literal["finished", "stopped", "failed"]
    reason: str = ""
    killed: bool = False  # By a SIGKILL that was not ours.


class Training:
    """A job's process. It has a process group of its own, so that only we pass on a Ctrl-C."""

    def __init__(self, job: Job) -> None:
        self.job, self._asked_to_stop = job, False
        settings = job.folder / ".sweep.json"
        files.write_json(settings, plain_config(job.config))
        train = ["train", job.agent, "--config", str(settings), "--dir", str(job.folder)]
        with job.log.open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                [sys.executable, "-uP", "-m", "deadreckon.sweep.tether", job.folder, *train],
                env=os.environ | {FLAGS: os.environ.get(job.variable, "[]")},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop(self) -> None:
        """Ask it to save and end. Only once, as a second request would cut the save short."""
        if not self._asked_to_stop:
            self._asked_to_stop = True
            self._process.terminate()

    def kill(self) -> None:
        """End it now, with the workers that it started."""
        self._process.kill()
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def ending(self) -> Ending | None:
        """How it ended, or None while it runs."""
        if (status := self._process.poll()) is None:
            return None
        assert self._process.stdin
        self._process.stdin.close()
        if status < 0:
            self.kill()  # It had no chance to end its workers.
        if status == 0:
            return Ending(self.job, "finished")
        if status in (RESUMABLE, -signal.SIGTERM) or (status < 0 and self._asked_to_stop):
            return Ending(self.job, "stopped")
        if status < 0:
            reason = f"Ended by a signal ({signal.strsignal(-status)})."
            return Ending(self.job, "failed", reason, killed=-status == signal.SIGKILL)
        return Ending(self.job, "failed", self._last_log_line() or f"Exit status {status}.")

    def _last_log_line(self) -> str:
        with contextlib.suppress(OSError), self.job.log.open("rb") as log:
            log.seek(max(self._log_start, self.job.log.stat().st_size - 2000))
            last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            return last.removeprefix("Error: ")
        return ""
