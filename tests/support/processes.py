"""Real processes to signal and kill.

They are forked from a server that has imported torch already, which saves seconds on each.
"""

import contextlib
import multiprocessing.forkserver
import os
import runpy
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from support import stand_in_cuda

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["support.preload"])
_UNPATCHED = dict(os.environ)  # The server outlives the test that starts it.
_PATIENCE = 300


class Ended(NamedTuple):
    status: int  # Minus the signal's number, if one killed the process.
    out: str
    err: str


class Process:
    """`python WORDS...`, where the words are a script or `-m module`, and its arguments."""

    def __init__(self, *words, env=None):
        self._logs = tempfile.TemporaryDirectory()
        arguments = [str(word) for word in words], {**os.environ, **(env or {})}, self._logs.name
        self._process = _FORKS.Process(target=_run, args=arguments)
        with mock.patch.dict(os.environ, _UNPATCHED, clear=True):
            multiprocessing.forkserver.ensure_running()
        self._process.start()
        self.pid = self._process.pid

    @property
    def alive(self):
        return self._process.is_alive()

    def wait_until(self, condition):
        """Whether `condition()` came true before the process ended."""
        began = time.monotonic()
        while not condition():
            if not self.alive:
                return False
            waited = time.monotonic() - began
            assert waited < _PATIENCE, self.signal(9).wait()
            time.sleep(min(0.005, 0.0005 + waited / 200))  # Busy polling would slow the process.
        return True

    def signal(self, number):
        if self.alive:
            with contextlib.suppress(ProcessLookupError):  # It may have ended just now.
                os.kill(self.pid, number)
        return self

    def wait(self):
        self._process.join(_PATIENCE)
        hung = self.alive
        self._process.kill()
        logs = (Path(self._logs.name, name) for name in ("1", "2"))
        ended = Ended(self._process.exitcode, *(p.read_text() if p.exists() else "" for p in logs))
        assert not hung, ended
        return ended

    def succeed(self):
        ended = self.wait()
        assert ended.status == 0, ended.err
        return ended


def deadreckon(*words, env=None):
    return Process("-m", "deadreckon", *words, env=env)


def ranks(count, *words):
    """One process for each rank, with the variables that torchrun would set."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)}
    return [
        Process(*words, env={**job, "RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(count)
    ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _run(words, environment, logs):
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # As in a process of its own.
    for descriptor in (1, 2):
        os.dup2(os.open(Path(logs, str(descriptor)), os.O_WRONLY | os.O_CREAT), descriptor)
    with (
        stand_in_cuda.installed()
        if stand_in_cuda.VARIABLE in environment
        else contextlib.nullcontext()
    ):
        _execute(words)


def _execute(words):
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        sys.path.insert(0, str(Path(words[0]).parent))
        runpy.run_path(words[0], run_name="__main__")
