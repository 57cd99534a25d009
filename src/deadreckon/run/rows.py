"""From logged values to rows: each holds the means since the row before."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from deadreckon.errors import InputError
from deadreckon.run.journal import Row
from deadreckon.run.media import is_media
from deadreckon.types import StateDict, Values

_MOST_UNREAD = 2048

_Scalar = float | str


@dataclass(slots=True)
class _Mean:
    total: _Scalar = ""  # Of numbers. Text replaces what came before.
    count: int = 0

    @property
    def value(self) -> _Scalar:
        if self.count == 1 or isinstance(self.total, str):
            return self.total
        return self.total / self.count


_Window = dict[str, _Mean]


class Rows:
    """The rows that have yet to be written, of which the last is open.

    Reading a tensor waits for its GPU. So those are kept, and read together when they are needed.
    """

    def __init__(self) -> None:
        self.write_media: Callable[[str, object, int], None] | None = None
        self.ended: list[tuple[int, _Window]] = []
        self._window: _Window = {}
        self._step = 0  # Of the window's newest value.
        self._unread: list[tuple[_Mean, str, _Scalar | torch.Tensor, int, bool]] = []
        self.not_finite: str | None = None
        """The first checked value that was read as NaN or infinity, in words."""

    def add(self, values: Values, step: int, check: bool = False, prefix: str = "") -> None:
        """Add values to the open row."""
        self._step = step
        for key, value in values.items():
            name = f"{prefix}{key}"
            if type(value) is not float:
                if isinstance(value, torch.Tensor):
                    pass  # It skips the slower tests.
                elif isinstance(value, Mapping):
                    self.add(value, step, check, f"{name}/")
                    continue
                elif value is None:
                    continue
                elif is_media(value):
                    if self.write_media:
                        self.write_media(name, value, step)
                    continue
                value = _scalar(name, value)
            if (mean := self._window.get(name)) is None:
                mean = self._window[name] = _Mean()
            if self._unread or (type(value) is not float and isinstance(value, torch.Tensor)):
                # All that follow wait too, so that no sum depends on when they are read.
                self._unread.append((mean, name, value, step, check))
            else:
                self._count(mean, name, value, step, check)
        if len(self._unread) >= _MOST_UNREAD:
            self.read()

    def put(self, values: Values, step: int, may_replace: bool) -> None:
        """Set values in the row of `step`, with no averaging."""
        if step != self._step:
            self.end()
        earlier, self._window = self._window, {}
        try:
            self.add(values, step)
            if not may_replace and (again := earlier.keys() & self._window.keys()):
                raise InputError(
                    f"{min(again)!r} is logged twice at step {step}. Outside steps(), say where "
                    "each value belongs: run.log(..., step=number)."
                )
            earlier |= self._window
        finally:
            self._window = earlier

    def end(self, step: int | None = None) -> None:
        """End the open row, if it has any values."""
        if self._window:
            self.ended.append((self._step if step is None else step, self._window))
            self._window = {}

    def read(self) -> None:
        """Only here does logging wait for a GPU: once for each device and type."""
        unread, self._unread = self._unread, []
        groups: dict[object, list[torch.Tensor]] = {}
        for _, _, value, _, _ in unread:
            if isinstance(value, torch.Tensor):
                groups.setdefault((value.device, value.dtype), []).append(value)
        numbers = {kind: iter(torch.stack(group).tolist()) for kind, group in groups.items()}
        for mean, name, value, step, check in unread:
            if isinstance(value, torch.Tensor):
                value = next(numbers[value.device, value.dtype])
            self._count(mean, name, value, step, check)

    def means(self) -> list[Row]:
        """The rows that have ended."""
        self.read()
        return [_row(step, window) for step, window in self.ended]

    def open_row(self) -> Row:
        self.read()
        return _row(self._step, self._window)

    def state_dict(self) -> StateDict:
        """The open row."""
        self.read()
        window = {name: (mean.total, mean.count) for name, mean in self._window.items()}
        return {"step": self._step, "window": window}

    def load_state_dict(self, state: StateDict) -> None:
        self._window = {name: _Mean(*mean) for name, mean in state["window"].items()}
        self._step, self.ended, self._unread = state["step"], [], []

    def _count(self, mean: _Mean, name: str, value: _Scalar, step: int, check: bool) -> None:
        if isinstance(value, str) or isinstance(mean.total, str):
            mean.total, mean.count = value, 1
        else:
            mean.total += value
            mean.count += 1
        if check and isinstance(value, float) and not (math.isfinite(value) or self.not_finite):
            self.not_finite = f"{name} was {value} at step {step}, which is not finite."


def _row(step: int, window: _Window) -> Row:
    return {"step": step, **{name: mean.value for name, mean in window.items()}}


def _scalar(name: str, value: object) -> _Scalar | torch.Tensor:
    """A Python number or text. A tensor on a GPU stays there, as a copy cut from its graph."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item() if _is_at_hand(value) else value.detach().reshape(()).clone()
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        if math.prod(value.shape) != 1:
            raise InputError(
                f"Cannot log {name!r}, which has shape {tuple(value.shape)}. Log its mean, or "
                "wrap it in dr.Histogram, dr.Image or dr.Video."
            )
        value = value.item()
    if isinstance(value, int | float | str):
        return value
    raise InputError(
        f"Cannot log {name!r}, of type {type(value).__qualname__}. Log a number, text, a "
        "matplotlib figure, or a dr.Histogram, dr.Image or dr.Video."
    )


def _is_at_hand(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu
