"""A function of tensors as a CUDA graph, whose kernels all start with one call."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from deadreckon.errors import CaptureWarning, InputError
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.operations import Operations, is_watched

T = TypeVar("T")

_EAGER_CALLS = 3  # One that sets things up, and two to compare.


@dataclass
class _Graph:
    """What is kept for one set of shapes."""

    inputs: Nested
    calls: int = 0
    operations: Operations | None = None  # Of the latest call.
    replay: Callable[[], None] | None = None
    outputs: Nested = None


class CUDAGraph(Generic[T]):
    """Calls `function` through a CUDA graph, one for each set of shapes and other arguments.

        update = CUDAGraph(update, "cuda")
        for batch in batches:
            loss = update(batch)

    Each call has the effect of exactly one call of `function`. The first three run eagerly, as its
    warm-up, and capturing runs nothing. So weights, optimizers and random streams never see an
    extra step. Results are detached copies.

    A replay runs no Python. Whatever changes between calls must be a tensor that is passed in or is
    changed in place, so load checkpoints before the first call. If the warm-up shows that a graph
    would not do the same, `function` stays eager, and a `CaptureWarning` names the operation.

    Args:
        function: Takes and returns tensors, alone or in tuples, dicts and dataclasses.
        device: Where it computes. On any but a CUDA device it is simply called.
        name: What the warning calls it.
        on_replay: Called in the place of its Python code, for instance to advance a counter.
    """

    def __init__(
        self,
        function: Callable[..., T],
        device: torch.device | str,
        *,
        name: str | None = None,
        on_replay: Callable[[], None] | None = None,
    ) -> None:
        self._function, self._on_replay = function, on_replay
        self._name = name or getattr(function, "__qualname__", "A function")
        self._device = torch.empty(0, device=device).device  # With its index.
        self._graphs: dict[str, _Graph] = {}
        self.eager = not _has_graphs(self._device)
        """Whether it has given up capturing, or never could."""

    def __call__(self, *arguments: Nested) -> T:
        if self.eager or is_watched():  # Inside another, it becomes part of that one's graph.
            return nested.apply(_copy, self._function(*arguments))
        key = repr(nested.apply(_signature, arguments))
        if key not in self._graphs:
            self._graphs[key] = _Graph(nested.apply(self._allocate, arguments))
        graph = self._graphs[key]
        nested.apply(_fill, graph.inputs, arguments)
        if graph.replay is not None:
            graph.replay()
            if self._on_replay is not None:
                self._on_replay()
        elif graph.calls < _EAGER_CALLS:
            self._warm_up(graph)
        else:
            self._capture(graph)
        return nested.apply(_copy, graph.outputs)

    def _warm_up(self, graph: _Graph) -> None:
        earlier, graph.operations = graph.operations, Operations(self._device)
        with _on_side_stream(self._device):
            self._run(graph, graph.operations)
        graph.calls += 1
        if earlier is not None and graph.calls == _EAGER_CALLS:
            self._give_up_if(graph.operations.obstacle or graph.operations.difference(earlier))
            graph.operations = None

    def _capture(self, graph: _Graph) -> None:
        # This is watched too, because torch takes some other routes when it is watched.
        operations = Operations(self._device)
        try:
            graph.replay = _record(lambda: self._run(graph, operations), self._device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            where = f"at {operations.seen[-1].name}, " if operations.seen else ""
            cause = str(error).partition("\n")[0].rstrip(".")
            self._give_up_if(f"{where}torch raised: {cause}")
            self._run(graph, contextlib.nullcontext())
        else:
            graph.replay()

    def _run(self, graph: _Graph, watcher: contextlib.AbstractContextManager) -> None:
        with watcher:
            outputs = self._function(*graph.inputs)
        graph.outputs = nested.apply(_detach, outputs)

    def _give_up_if(self, obstacle: str | None) -> None:
        if obstacle:
            self.eager = True
            message = f"{self._name} cannot be a CUDA graph, and runs eagerly: {obstacle}."
            warnings.warn(CaptureWarning(message), stacklevel=4)

    def _allocate(self, leaf: object) -> object:
        return torch.empty_like(leaf, device=self._device) if isinstance(leaf, Tensor) else leaf


def _signature(leaf: object) -> object:
    if isinstance(leaf, Tensor) and not leaf.requires_grad:
        return leaf.dtype, leaf.shape
    if isinstance(leaf, int | float | str):
        return leaf
    kind = "a tensor that needs a gradient" if isinstance(leaf, Tensor) else type(leaf).__name__
    raise InputError(f"A CUDAGraph takes detached tensors, numbers and text, and was given {kind}.")


def _fill(static: object, leaf: Nested) -> None:
    if isinstance(static, Tensor):
        static.copy_(leaf)


def _detach(leaf: object) -> object:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


def _copy(leaf: object) -> object:
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured, and libraries set themselves up for each stream."""
    side, current = _side_stream(device), torch.cuda.current_stream(device)
    side.wait_stream(current)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            yield
    finally:
        current.wait_stream(side)


def _record(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Capture the kernels that `work` launches, without running them. Returns their replay."""
    graph, side = torch.cuda.CUDAGraph(), _side_stream(device)
    # Other threads, such as a checkpoint's writer, may go on using CUDA.
    capture = torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local")
    with _on_side_stream(device), _without_gc(), capture, _raising_on_sync():
        work()
    return graph.replay


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """Garbage may include an earlier graph, and destroying one would spoil a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def _raising_on_sync() -> Iterator[None]:
    """Make torch raise before it synchronises with the host, which would invalidate a capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That this mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
