"""Where networks compute in bfloat16. Weights, output layers and losses stay in float32.

A processor that has the type multiplies matrices in it up to four times as fast. That repays the
conversions in large layers alone, so each product is judged by its size. The choice follows from
the processor and the shapes, and never from a timing, so a resume makes the same one.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from deadreckon.runtime import devices, nested
from deadreckon.runtime.nested import Nested

_NARROWEST = 64  # Inputs, and outputs, of a dense layer.
_FEWEST_MULTIPLICATIONS = 2**22  # About 80 microseconds in float32.
_FEWEST_IMAGES = 16

_is_allowed = ContextVar("is_allowed", default=False)


@contextlib.contextmanager
def fastest_products(precision: str, device: torch.device) -> Iterator[None]:
    """Around training. Validation, and a loaded policy, are outside it and so in float32."""
    token = _is_allowed.set(device.type == "cpu" and _may_narrow(precision))
    try:
        yield
    finally:
        _is_allowed.reset(token)


def product_type(rows: int, weight: Tensor) -> torch.dtype:
    """What to multiply so many rows by a hidden layer's matrix in."""
    if not _is_allowed.get() or min(sides := weight.shape[-2:]) < _NARROWEST:
        return weight.dtype
    return torch.bfloat16 if rows * sides.numel() >= _FEWEST_MULTIPLICATIONS else weight.dtype


def stacked_product(left: Tensor, right: Tensor, bias: Tensor | None, kind: torch.dtype) -> Tensor:
    """[count, i, j] times [count, j, k], plus any bias, in the type `kind`."""
    if not left.dtype == right.dtype == kind:
        left, right, bias = left.to(kind), right.to(kind), None if bias is None else bias.to(kind)
    return left.bmm(right) if bias is None else bias.baddbmm(left, right)


def adopt_dense_layers(precision: str, module: nn.Module) -> None:
    """Make the wide `nn.Linear` layers of `module` follow `fastest_products`."""
    for layer in module.modules() if _may_narrow(precision) else ():
        if type(layer) is nn.Linear and min(layer.weight.shape) >= _NARROWEST:
            layer.__class__ = _Linear


def compute_in(precision: str, *modules: nn.Module) -> None:
    """Make these convolutional modules run in bfloat16 and return float32.

    "bf16" does so anywhere, "auto" within `fastest_products`, "mixed" there and on a GPU that has
    the type, and "fp32" nowhere.
    """
    if precision in ("bf16", "mixed") or _may_narrow(precision):
        for module in modules:
            hooks = _Autocast("fp32" if precision == "auto" else precision)
            module.register_forward_pre_hook(hooks.enter)
            module.register_forward_hook(hooks.leave, always_call=True)


def convolutional_parts(*modules: nn.Module) -> list[nn.Module]:
    """Those that have a convolution."""
    kinds = nn.Conv1d | nn.Conv2d | nn.Conv3d
    return [each for each in modules if any(isinstance(layer, kinds) for layer in each.modules())]


def _may_narrow(precision: str) -> bool:
    return precision in ("auto", "mixed") and devices.processor_has_bfloat16()


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if (kind := product_type(input.numel() // self.in_features, weight)) == weight.dtype:
            return nn.functional.linear(input, weight, bias)
        narrow = input.to(kind), weight.to(kind), None if bias is None else bias.to(kind)
        return nn.functional.linear(*narrow).to(input.dtype)


class _Autocast:
    def __init__(self, precision: str) -> None:
        self._precision = precision
        self._open: list[torch.autocast] = []

    def enter(self, module: nn.Module, inputs: Nested) -> None:
        batch = nested.leaves(inputs)[0]
        # Never float16, whose loss scaling has to read each update's gradients back.
        always = devices.pick_precision(self._precision, batch.device).dtype == torch.bfloat16
        if (always and not batch.is_meta) or (_is_allowed.get() and len(batch) >= _FEWEST_IMAGES):
            # The cache of cast weights would outlive the update that a CUDA graph holds.
            kind = batch.device.type
            self._open.append(torch.autocast(kind, torch.bfloat16, cache_enabled=False))
            self._open[-1].__enter__()

    def leave(self, module: nn.Module, inputs: Nested, output: Nested) -> Nested:
        if self._open:
            self._open.pop().__exit__(None, None, None)
        return nested.apply(_widened, output)


def _widened(leaf: object) -> object:
    return leaf.float() if isinstance(leaf, Tensor) and leaf.dtype == torch.bfloat16 else leaf
