"""A torch function of one small tensor as NumPy calls, each of which takes a fifth of the time."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from deadreckon.runtime import nested


def _layer_norm(row: Any, shape: object, weight: Any, bias: Any, eps: float) -> Any:
    centred = row - np.add.reduce(row, None) / row.size
    return centred * (float(np.vdot(centred, centred)) / row.size + eps) ** -0.5 * weight + bias


_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "add", "log1p", "sign", "tanh", "where")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "getitem": operator.getitem,
    "clamp": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "float": lambda x: x.astype(np.float32),
    "layer_norm": _layer_norm,
    "linear": lambda x, weight, bias=None: x.dot(weight.T) + (0 if bias is None else bias),
    "max": lambda x, axis, keepdim: x.argmax(axis, keepdims=keepdim),  # Only its indices are used.
    "relu": lambda x, inplace=False: np.maximum(x, 0),
    "reshape": np.ndarray.reshape,
    "squeeze": np.ndarray.squeeze,
    "to": lambda x, dtype, copy=False: x.astype(str(dtype).removeprefix("torch.")),
    "unsqueeze": lambda x, axis: x.reshape(*x.shape[:axis], 1, *x.shape[axis:]),
}


class Trace(TorchFunctionMode):
    """What `function` did with `example`, with its weights as they are. It must not branch.

    It `is_whole` if NumPy has every operation that depended on the example.
    """

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor], example: torch.Tensor):
        self.is_whole = True
        self._values: list[object] = [None]  # The input, each constant, and each result.
        self._steps: list[tuple[Callable[..., Any], list[int], int]] = []
        self._places = {id(example): (0, example)}  # Held, so that no other tensor gets its id.
        with torch.no_grad(), self:
            result = function(example)
        self._result = self._place(result)

    def __call__(self, array: np.ndarray) -> np.ndarray:
        values: list[Any] = [array, *self._values[1:]]
        for function, arguments, result in self._steps:
            values[result] = function(*[values[place] for place in arguments])
        return values[self._result]

    def __torch_function__(
        self,
        func: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result, kwargs = func(*args, **(kwargs or {})), kwargs or {}
        last = result[-1] if isinstance(result, tuple) and result else result
        given = nested.leaves([[*args], kwargs])
        if isinstance(last, torch.Tensor) and any(id(each) in self._places for each in given):
            self.is_whole &= (name := func.__name__.strip("_")) in _IN_NUMPY
            function = _IN_NUMPY.get(name, func)
            if kwargs:
                function = partial(function, **nested.to_numpy(kwargs))
            arguments = [*map(self._place, args)]
            self._steps.append((function, arguments, len(self._values)))
            self._places[id(last)] = len(self._values), last
            self._values.append(None)
        return result

    def _place(self, value: object) -> int:
        if id(value) in self._places:
            return self._places[id(value)][0]
        self._values.append(value.numpy(force=True) if isinstance(value, torch.Tensor) else value)
        return len(self._values) - 1
