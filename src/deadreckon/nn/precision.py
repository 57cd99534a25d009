"""Mixed precision for single modules, so that heads, values and losses stay in float32."""

import torch
from torch import Tensor, nn

from deadreckon.runtime import nested
from deadreckon.runtime.devices import pick_precision
from deadreckon.runtime.nested import Nested


def compute_in(precision: str, *modules: nn.Module, only_learning: bool = False) -> None:
    """Make these modules run in bfloat16 and return float32. Their weights stay as they are.

    "bf16" does so anywhere, "mixed" only on a GPU that has the type, and "fp32" nowhere.
    With `only_learning`, passes without gradients stay in float32.
    """
    if precision != "fp32":
        for module in modules:
            hooks = _Autocast(precision, only_learning)
            module.register_forward_pre_hook(hooks.enter)
            module.register_forward_hook(hooks.leave, always_call=True)


def convolutional_parts(*modules: nn.Module) -> list[nn.Module]:
    """Those that have a convolution. Small dense layers would lose digits and gain no speed."""
    kinds = nn.Conv1d | nn.Conv2d | nn.Conv3d
    return [each for each in modules if any(isinstance(layer, kinds) for layer in each.modules())]


class _Autocast:
    def __init__(self, precision: str, only_learning: bool) -> None:
        self._precision, self._only_learning = precision, only_learning
        self._open: list[torch.autocast] = []

    def enter(self, module: nn.Module, inputs: Nested) -> None:
        device = nested.leaves(inputs)[0].device
        # Never float16, whose loss scaling has to read each update's gradients back.
        narrow = pick_precision(self._precision, device).dtype == torch.bfloat16
        if (
            narrow
            and device.type != "meta"
            and (torch.is_grad_enabled() or not self._only_learning)
        ):
            # The cache of cast weights would outlive the update that a CUDA graph holds.
            self._open.append(torch.autocast(device.type, torch.bfloat16, cache_enabled=False))
            self._open[-1].__enter__()

    def leave(self, module: nn.Module, inputs: Nested, output: Nested) -> Nested:
        if self._open:
            self._open.pop().__exit__(None, None, None)
        return nested.apply(_widened, output)


def _widened(leaf: object) -> object:
    return leaf.float() if isinstance(leaf, Tensor) and leaf.dtype == torch.bfloat16 else leaf
