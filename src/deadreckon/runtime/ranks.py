"""The processes of one torchrun job. In a single process, everything here is trivial."""

import atexit
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from deadreckon.runtime import nested

__all__ = ["connect", "is_main", "local_rank", "mean", "rank", "world_size"]

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if _connected() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    return dist.get_world_size() if _connected() else int(os.environ.get("WORLD_SIZE", 1))


def local_rank() -> int:
    """This process's number on its own machine."""
    return int(os.environ.get("LOCAL_RANK", 0))


def is_main() -> bool:
    return rank() == 0


def connect() -> None:
    """Join the job that torchrun started: gloo for CPU tensors, NCCL for CUDA ones.

    Does nothing in a single process, or when a process group exists already.
    """
    if world_size() == 1 or _connected():
        return
    nccl = torch.cuda.is_available() and dist.is_nccl_available()
    if nccl:
        torch.cuda.set_device(local_rank() % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo")
    atexit.register(lambda: dist.destroy_process_group() if _connected() else None)


def mean(values: T) -> T:
    """The mean over ranks of a number, an array or a nest of them. Every rank must call it."""
    if world_size() == 1:
        return values

    def average(leaf: float | nested.Array) -> float | nested.Array:
        total = torch.as_tensor(leaf, dtype=torch.float64)
        total = total.detach().to("cpu", copy=True)
        dist.all_reduce(total, group=_control())
        total /= world_size()
        if isinstance(leaf, torch.Tensor):
            return total.to(leaf.device, leaf.dtype if leaf.is_floating_point() else torch.float32)
        return total.numpy() if total.ndim else total.item()

    return nested.apply(average, values)


def anyone(*flags: bool) -> Sequence[bool]:
    """For each flag, whether it is set on any rank."""
    return flags if world_size() == 1 else (mean(torch.tensor(flags)) > 0).tolist()


def together(work: Callable[[], T]) -> list[T]:
    """Do `work` on every rank and return all results. If one rank raises, all of them do."""
    if world_size() == 1:
        return [work()]
    outcome: tuple[T | None, Exception | None]
    try:
        outcome = work(), None
    except Exception as error:
        outcome = None, error
    outcomes: list[Any] = [None] * world_size()
    dist.all_gather_object(outcomes, outcome, group=_control())
    for _, failure in [outcome, *outcomes]:
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]


def on_main(work: Callable[[], T]) -> T:
    """Do `work` on rank 0, and share its result or its error with every rank."""
    results: list[Any] = together(lambda: work() if is_main() else None)
    return results[0]


@torch.no_grad()
def broadcast(tensors: Iterable[torch.Tensor]) -> None:
    """Give every rank the values that rank 0 holds, in place."""
    if world_size() > 1:
        connect()
        for tensor in tensors:
            dist.broadcast(tensor, src=0)


def _connected() -> bool:
    return dist.is_available() and dist.is_initialized()


def _control() -> dist.ProcessGroup:
    """A gloo group for small agreements, which then never wait for a GPU."""
    connect()
    return _gloo_beside(dist.group.WORLD)


@functools.cache
def _gloo_beside(world: dist.ProcessGroup) -> dist.ProcessGroup:
    return world if "gloo" in dist.get_backend(world) else dist.new_group(backend="gloo")
