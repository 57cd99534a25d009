"""The processes of a torchrun or srun job. In a single process, everything here is trivial."""

import atexit
import datetime
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from deadreckon.runtime import launchers, nested
from deadreckon.runtime.launchers import local_rank

__all__ = ["connect", "is_main", "local_rank", "mean", "rank", "world_size"]

T = TypeVar("T")

CONTROL = "control"
# Rank 0 may evaluate for hours while the others wait. A rank that dies is noticed at once even so,
# because its connections close.
_TIMEOUT = datetime.timedelta(days=14)
_CHANNELS: dict[tuple[dist.ProcessGroup | None, str], dist.ProcessGroup] = {}


def rank() -> int:
    return dist.get_rank() if _connected() else launchers.rank()


def world_size() -> int:
    return dist.get_world_size() if _connected() else launchers.world_size()


def is_main() -> bool:
    return rank() == 0


def connect() -> None:
    """Join the job that torchrun or srun started: gloo for CPU tensors, NCCL for CUDA ones.

    Does nothing in a single process, or when a process group exists already.
    """
    if world_size() == 1 or _connected():
        return
    nccl = torch.cuda.is_available() and dist.is_nccl_available()
    if nccl:
        torch.cuda.set_device(local_rank() % torch.cuda.device_count())
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    dist.init_process_group(
        backend, launchers.meeting_point(), rank=rank(), world_size=world_size()
    )
    atexit.register(lambda: dist.destroy_process_group() if _connected() else None)


def mean(values: T) -> T:
    """The mean over ranks of a number, an array or a nest of them. Every rank must call it."""
    if world_size() == 1:
        return values

    def average(leaf: float | nested.Array) -> float | nested.Array:
        total = torch.as_tensor(leaf, dtype=torch.float64)
        total = total.detach().to("cpu", copy=True)
        dist.all_reduce(total, group=open_channel(CONTROL))
        total /= world_size()
        if isinstance(leaf, torch.Tensor):
            return total.to(leaf.device, leaf.dtype if leaf.is_floating_point() else torch.float32)
        return total.numpy() if total.ndim else total.item()

    return nested.apply(average, values)


def gather(array: np.ndarray) -> np.ndarray:
    """Every rank's array of one shape, as [ranks, ...]. Every rank must call it."""
    if world_size() == 1:
        return array[None]
    ours = torch.tensor(array, device="cpu")
    everyone = [torch.empty_like(ours) for _ in range(world_size())]
    dist.all_gather(everyone, ours, group=open_channel(CONTROL))
    return torch.stack(everyone).numpy()


def anyone(*flags: bool) -> Sequence[bool]:
    """For each flag, whether it is set on any rank."""
    return flags if world_size() == 1 else (mean(torch.tensor(flags)) > 0).tolist()


def together(work: Callable[[], T], channel: str = CONTROL) -> list[T]:
    """Do `work` on every rank and return all results. If one rank raises, all of them do."""
    if world_size() == 1:
        return [work()]
    outcome: tuple[T | None, Exception | None]
    try:
        outcome = work(), None
    except Exception as error:
        outcome = None, error
    outcomes: list[Any] = [None] * world_size()
    group = open_channel(channel)
    # Waiting here, and not inside gloo, lets Python's signal handlers run.
    arrived = dist.all_reduce(torch.zeros(1, device="cpu"), group=group, async_op=True)
    while not arrived.is_completed():
        time.sleep(0.001)
    arrived.wait()
    dist.all_gather_object(outcomes, outcome, group=group)
    for _, failure in [outcome, *outcomes]:
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]


def on_main(work: Callable[[], T], channel: str = CONTROL) -> T:
    """Do `work` on rank 0, and share its result or its error with every rank."""
    results: list[Any] = together(lambda: work() if is_main() else None, channel)
    return results[0]


@torch.no_grad()
def broadcast(tensors: Iterable[torch.Tensor]) -> None:
    """Give every rank the values that rank 0 holds, in place."""
    if world_size() > 1:
        connect()
        for tensor in tensors:
            dist.broadcast(tensor, src=0)


def open_channel(name: str) -> dist.ProcessGroup | None:
    """A gloo group for small agreements, which never wait for a GPU. Each thread needs its own.

    Every rank must make the first call, from its main thread.
    """
    connect()
    if world_size() == 1:
        return None
    if (key := (dist.group.WORLD, name)) not in _CHANNELS:
        _CHANNELS[key] = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        atexit.register(_close_channel, name)
    return _CHANNELS[key]


def _connected() -> bool:
    return dist.is_available() and dist.is_initialized()


def _close_channel(name: str) -> None:
    """Drop the last reference to a group, which is what joins its threads.

    A gloo thread frees its last tensors just after their collective returns, and needs the GIL for
    that. If Python is finalising by then, the process aborts.
    """
    for key in [key for key in _CHANNELS if key[1] == name]:
        group = _CHANNELS.pop(key)
        if _connected() and key[0] is dist.group.WORLD:
            dist.destroy_process_group(group)
