"""Kernels that repeat exactly on a GPU, and noticing an operation that has none."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

_COMPLAINT = re.compile(
    r"(.+?) (does not have a deterministic impl|defaults to a non-deterministic)"
    r"|.*not deterministic because it uses (CuBLAS)",
    re.DOTALL,
)
_ATTENTION = "flash", "mem_efficient", "cudnn"


def choose_kernels(strict: bool) -> None:
    """An operation without a deterministic kernel raises if `strict`, and otherwise warns."""
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True, warn_only=not strict)
    # Filling each new tensor costs a kernel, and matters only to code that reads before it writes.
    _set_filling(strict)


def use_plain_attention() -> None:
    """Fused attention is deterministic only where torch is strict. Short sequences do without."""
    for kernel in _ATTENTION:
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(False)


@contextlib.contextmanager
def keeping_kernels() -> Iterator[None]:
    """Undo whatever the block chooses."""
    mode, benchmark = torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark
    fused = {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION}
    fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    try:
        yield
    finally:
        _set_filling(fills)
        torch.backends.cudnn.benchmark = benchmark
        for kernel, is_on in fused.items():
            getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(is_on)
        if mode != torch.get_deterministic_debug_mode():  # Setting it imports torch's compiler.
            torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)


class Watch:
    """Tells `on_use` the name of each operation that torch warns of as not deterministic.

    It is a filter of warnings that reads each one and matches none. So it changes nothing, and
    works even where the user's own filters ignore them, once it has gone before those.
    """

    pattern = "(?!)"  # Some libraries copy the filters to other processes.

    def __reduce__(self) -> tuple:
        return re.compile, (self.pattern,)

    def __init__(self, on_use: Callable[[str], None]) -> None:
        self._on_use = on_use
        self._filter: Any = "always", self, Warning, None, 0

    def __enter__(self) -> "Watch":
        self._always = torch.is_warn_always_enabled()
        torch.set_warn_always(True)  # Some come only once in a process.
        self.go_first()
        return self

    def __exit__(self, *exception: object) -> None:
        torch.set_warn_always(self._always)
        self._put([])
        self._on_use = lambda name: None  # `catch_warnings` may bring back a copy of the filters.

    def go_first(self) -> None:
        """Before any filters that have been added since."""
        if not warnings.filters or warnings.filters[0] is not self._filter:
            self._put([self._filter])

    def match(self, text: str) -> None:
        if found := _COMPLAINT.match(text):
            self._on_use(found[1] or found[3])

    def _put(self, first: list) -> None:
        filters: Any = warnings.filters
        filters[:] = [*first, *(each for each in filters if each is not self._filter)]
        # Python forgets which warnings it has shown, which would never reach a filter again.
        warnings._filters_mutated()  # type: ignore[attr-defined]


def _set_filling(fills: bool) -> None:
    torch.utils.deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]
