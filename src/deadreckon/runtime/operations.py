"""Watching what a function asks of torch, to learn whether a CUDA graph could repeat it."""

import itertools
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from deadreckon.runtime import nested

_aten = torch.ops.aten
_COPIES = _aten._to_copy, _aten.copy_
_INDEXING = _aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_
_INTERNAL_FILES = str(Path(torch.__file__).parent), __file__


class Operation(NamedTuple):
    name: str
    arguments: tuple[str, ...]  # Each constant, and each tensor's type and shape.


class Operations(TorchDispatchMode):
    """Records every operation inside the block, those of backward passes included."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.seen: list[Operation] = []
        self.obstacle: str | None = None
        """The first operation that no graph can hold, with the reason and the line that called."""

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        given = nested.leaves((args, kwargs))
        # Outside a capture, attention hands its random seed to its backward pass on the host.
        compared = () if "attention_backward" in func.name() else given
        self.seen.append(Operation(str(func), tuple(map(self._describe, compared))))
        result = func(*args, **kwargs)
        if self.obstacle is None and (reason := self._obstacle_in(func, args, given, result)):
            self.obstacle = f"{func} {reason}{_caller()}"
        return result

    def difference(self, earlier: "Operations") -> str | None:
        """The first thing that was done otherwise than in an `earlier` call."""
        nothing = Operation("nothing", ())
        for old, new in itertools.zip_longest(earlier.seen, self.seen, fillvalue=nothing):
            if old.name != new.name:
                return f"one call ran {old.name} where the next ran {new.name}"
            for was, now in itertools.zip_longest(old.arguments, new.arguments):
                if was != now:
                    return f"{new.name} was given {was} in one call and {now} in the next"
        return None

    def _describe(self, argument: object) -> str:
        if not isinstance(argument, Tensor):
            return str(argument) if isinstance(argument, int | float | str | torch.dtype) else ""
        if argument.device != self._device and argument.is_cpu and argument.numel() == 1:
            return str(argument.item())  # A kernel takes it as a constant.
        return f"{argument.dtype}{list(argument.shape)}"

    def _obstacle_in(
        self, func: OpOverload, args: Sequence[object], given: list[object], result: object
    ) -> str | None:
        tensors = [each for each in (*given, *nested.leaves(result)) if isinstance(each, Tensor)]
        here = [tensor.device == self._device for tensor in tensors]
        if not any(here):
            lasting = func._schema.is_mutable or torch.Tag.nondeterministic_seeded in func.tags
            return "runs on the host" if lasting else None
        if func.overloadpacket is _aten.lift_fresh:
            return "makes a tensor from Python's or NumPy's numbers"
        away = [tensor for tensor, at_home in zip(tensors, here, strict=True) if not at_home]
        if any(func.overloadpacket in _COPIES or (each.ndim and each.numel()) for each in away):
            return "copies between the host and the device"
        if torch.Tag.data_dependent_output in func.tags:
            return "reads a value back"
        if func.overloadpacket in _INDEXING:
            dynamic = any(index.dtype == torch.bool for index in nested.leaves(args[1]))
        else:
            dynamic = torch.Tag.dynamic_output_shape in func.tags
        return "has a shape that depends on the data" if dynamic else None


def is_watched() -> bool:
    return any(isinstance(mode, Operations) for mode in _get_current_dispatch_mode_stack())


def _caller() -> str:
    frames = (
        f for f in traceback.extract_stack()[::-1] if not f.filename.startswith(_INTERNAL_FILES)
    )
    return next((f" ({frame.filename}, line {frame.lineno})" for frame in frames), "")
