"""Running a sweep's jobs through submitit, which requeues those that are pre-empted."""

import signal
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from deadreckon.errors import InputError, RunError, require, unknown
from deadreckon.run.signals import StopRequest, handling_stops
from deadreckon.sweep.job import Ending, Job, Training
from deadreckon.sweep.local import POLL_SECONDS
from deadreckon.sweep.tether import turn
from deadreckon.types import Record

RESOURCES: dict[str, type] = {
    **dict.fromkeys(["timeout_min", "cpus_per_task", "gpus_per_node", "signal_delay_s"], int),
    **dict.fromkeys(["partition", "account", "qos", "constraint", "gres", "exclude"], str),
    "mem_gb": float,
}
_FOR_ANY_CLUSTER = ("timeout_min", "cpus_per_task", "gpus_per_node", "mem_gb")
_TIMEOUT_MINUTES = 240
_TIMEOUTS = 100  # How often one job may run out of time and go back into the queue.
_VERDICT_SECONDS = 120
# States from which SLURM carries on, and which submitit takes for the end of a job.
_PAUSES = {
    *("SUSPENDED", "STOPPED", "CONFIGURING", "RESIZING", "SIGNALING", "STAGE_OUT"),
    *("REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"),
}


def read_resources(words: Iterable[str]) -> Record:
    """Words such as "partition=gpu", as submitit's parameters."""
    resources: Record = {"timeout_min": _TIMEOUT_MINUTES}
    for word in words:
        typed, _, text = word.partition("=")
        if (name := typed.replace("-", "_")) not in RESOURCES:
            raise unknown("resource", typed, RESOURCES)
        kind = RESOURCES[name]
        digits = text.replace(".", "", kind is float)
        if not text or not text.isprintable() or (kind is not str and not digits.isdecimal()):
            wanted = {int: "a whole number", float: "a number", str: "a name"}[kind]
            raise InputError(f"Cannot read {word!r}. Write {name}=VALUE, with {wanted}.")
        resources[name if name in _FOR_ANY_CLUSTER else f"slurm_{name}"] = kind(text)
    return resources


def submit(
    jobs: Sequence[Job], cluster: str, folder: Path, resources: Record, at_once: int | None
) -> list[Any]:
    """Queue the jobs as one array, and return submitit's handle on each."""
    submitit = require("submitit", "slurm")
    patience = {f"{cluster}_max_num_timeout": _TIMEOUTS}
    try:
        executor = submitit.AutoExecutor(folder / ".submitit", cluster=cluster, **patience)
        executor.update_parameters(name="deadreckon", slurm_array_parallelism=at_once, **resources)
        return executor.submit_array([Requeueing(job) for job in jobs])
    except RuntimeError as error:
        raise RunError(f"Cannot submit to {cluster}: {' '.join(str(error).split())}") from error


def follow(jobs: Sequence[Job], handles: Sequence[Any], tell: Callable[[Ending], None]) -> None:
    """Wait for the jobs, and `tell` of each as it ends. A stop signal cancels those left."""
    left, stop = dict(zip(handles, jobs, strict=True)), StopRequest()
    with handling_stops(stop):
        try:
            while left and not stop.made:
                for handle in [handle for handle in left if _has_ended(handle)]:
                    if not stop.made:
                        tell(_ending(handle, left.pop(handle)))
                time.sleep(10 * POLL_SECONDS)
        finally:
            for handle in left:
                handle.cancel(check=False)
        for job in left.values():
            _wait_for_the_save(job)


class Requeueing:
    """What a cluster's job runs. submitit calls `checkpoint` when the scheduler takes it back."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._training: Training | None = None

    def __call__(self) -> Ending:
        training = self._training = Training(self._job)
        signal.signal(signal.SIGTERM, lambda *_: self._stop())
        while not (ending := training.ending()):
            time.sleep(POLL_SECONDS)
        if ending.state == "stopped":
            # SIGTERM opens both a pre-emption and a cancellation. The scheduler's next signal
            # says which, and to return before it would mark the job as complete.
            time.sleep(_VERDICT_SECONDS)
        return ending

    def checkpoint(self) -> object:
        if self._training:
            self._stop()
            _wait_for_the_save(self._job)
        return require("submitit", "slurm").helpers.DelayedSubmission(Requeueing(self._job))

    def _stop(self) -> None:
        if self._training:
            self._training.stop()


def _wait_for_the_save(job: Job) -> None:
    if job.folder.is_dir():
        with turn(job.folder):
            pass


def _has_ended(handle: Any) -> bool:
    return handle.done() and (handle.paths.result_pickle.exists() or handle.state not in _PAUSES)


def _ending(handle: Any, job: Job) -> Ending:
    if handle.exception() is None:
        return handle.result()
    reason = f"Job {handle.job_id} ended as {handle.state}, and says why in {handle.paths.stderr}."
    return Ending(job, "failed", reason)
