"""Environments that are called alike, whether they live in this process or in workers."""

import contextlib
import multiprocessing
import multiprocessing.util
import signal
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import NamedTuple, TypeVar

import torch
from gymnasium.vector.utils import CloudpickleWrapper

from deadreckon.envs.episodes import Episodes
from deadreckon.envs.faults import blame
from deadreckon.errors import InputError, RunError
from deadreckon.run.signals import die_with_parent, handling_stops
from deadreckon.runtime.seeds import derive_seed, seed_host

T = TypeVar("T")
_GRACE_SECONDS = 5  # For environments to close, before their worker is killed.


class _Worker(NamedTuple):
    process: multiprocessing.Process
    pipe: Connection


class Pool:
    """What each of `makers` returns, by its index. With `workers`, they are dealt out to those.

    An episode depends only on its seed and its actions, so where it is played changes nothing.
    `keys` seed the workers' global random streams, which constructors may draw from.
    """

    def __init__(
        self, makers: Sequence[Callable[[], Episodes]], workers: int, keys: tuple[int, ...]
    ) -> None:
        if workers < 0:
            raise InputError(f"workers must be 0 or more, not {workers}.")
        self._local: dict[int, Episodes] = {}
        self._workers: list[_Worker] = []
        self._closing, self._closed = contextlib.ExitStack(), False
        # Also at exit, and there before multiprocessing would wait for the workers for ever.
        stop = multiprocessing.util.Finalize(self, _stop, (self._workers,), exitpriority=0)
        self._closing.callback(stop)
        workers, numbered = min(workers, len(makers)), list(enumerate(makers))
        try:
            for number in range(workers):
                seed = derive_seed("worker", *keys, number)
                self._workers.append(_start(dict(numbered[number::workers]), seed))
            if workers:
                self._gather(self._workers)
            else:
                self._local = _open(dict(numbered), self._closing)
        except BaseException:
            self.close()
            raise

    def call(
        self, function: Callable[..., T], rows: Sequence[int], *columns: Sequence[object]
    ) -> list[T]:
        """`function(episodes, ...)` for each of `rows`, with its item of each of `columns`."""
        if self._closed:
            raise InputError("These environments are closed.")
        if not self._workers:
            return [*map(function, map(self._local.__getitem__, rows), *columns)]
        shares: dict[_Worker, dict[int, list]] = {}
        for index, *given in zip(rows, *columns, strict=True):
            shares.setdefault(self._workers[index % len(self._workers)], {})[index] = given
        try:
            for worker, share in shares.items():
                with contextlib.suppress(OSError):  # A dead worker is reported by `_gather`.
                    worker.pipe.send((function, share))
            results = self._gather(list(shares))
        except BaseException:
            self.close()  # Answers left unread would be taken for those of the next call.
            raise
        return [results[index] for index in rows]

    def close(self) -> None:
        self._closed = True
        self._closing.close()

    def _gather(self, asked: list[_Worker]) -> dict:
        """Every answer, or the first failure, without waiting for the slower workers."""
        results: dict = {}
        waiting = list(asked)
        while waiting:
            ready = wait([worker.pipe for worker in waiting], timeout=0.5)
            for worker in list(waiting):
                # A simulator's own child can hold the pipe open, so silence is checked too.
                if worker.pipe in ready or not worker.process.is_alive():
                    results |= _answer(worker)
                    waiting.remove(worker)
        return results


def _open(
    makers: Mapping[int, Callable[[], Episodes]], closing: contextlib.ExitStack
) -> dict[int, Episodes]:
    return {i: closing.enter_context(contextlib.closing(make())) for i, make in makers.items()}


def _start(makers: Mapping[int, Callable[[], Episodes]], seed: int) -> _Worker:
    ours, theirs = multiprocessing.Pipe()
    sendable = {index: CloudpickleWrapper(make) for index, make in makers.items()}  # type: ignore
    # Not a daemon, which could not start a simulator of its own.
    process = multiprocessing.Process(target=_serve, args=(theirs, sendable, seed))
    with theirs:
        process.start()
    return _Worker(process, ours)


def _answer(worker: _Worker) -> dict:
    answer = None
    with contextlib.suppress(EOFError, OSError):
        answer = worker.pipe.recv() if worker.pipe.poll() else None
    if isinstance(answer, Exception):
        raise answer
    if answer is None:
        worker.process.join(_GRACE_SECONDS if worker.process.is_alive() else 0)
        status = worker.process.exitcode or 0
        cause = (
            f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"status {status}"
        )
        raise RunError(f"An environment's worker process died ({cause}).")
    return answer


def _stop(workers: list[_Worker]) -> None:
    for worker in workers:
        with contextlib.suppress(OSError):
            worker.pipe.send(None)
    deadline = time.monotonic() + _GRACE_SECONDS
    for process, pipe in workers:
        with pipe, contextlib.suppress(EOFError, OSError):
            while process.is_alive() and time.monotonic() < deadline:
                if pipe.poll(0.05):
                    pipe.recv_bytes()  # It may be stuck in sending an answer that nobody wants.
        if process.is_alive():
            process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()


def _serve(pipe: Connection, makers: Mapping[int, Callable[[], Episodes]], seed: int) -> None:
    die_with_parent()
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    seed_host(seed)
    # Ctrl-C and schedulers signal the whole group, and the parent needs us in order to save.
    with handling_stops(lambda *_: None), contextlib.ExitStack() as closing:
        try:
            episodes = _open(makers, closing)
            pipe.send({})
            while request := pipe.recv():
                function, share = request
                pipe.send({row: function(episodes[row], *given) for row, given in share.items()})
        except Exception as error:
            known = error if type(error) in (InputError, RunError) else blame(error)
            known.add_note(f"In the worker:\n{traceback.format_exc()}")
            with contextlib.suppress(OSError):
                pipe.send(known)
