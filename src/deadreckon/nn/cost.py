"""How large a model is, and how much work one forward pass takes."""

import math
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from deadreckon.runtime.modules import duplicate, unwrap
from deadreckon.runtime.seeds import preserve_rng


class ModelCost(NamedTuple):
    parameters: int
    trainable: int
    flops: int  # Of matrix products and convolutions. A multiply and an add count as two.


def model_cost(model: nn.Module, *inputs: object, **keywords: object) -> ModelCost:
    """Count parameters, and the FLOPs of `model(*inputs, **keywords)`. The model is unchanged."""
    model = unwrap(model)
    parameters = list(model.parameters())
    # The copy shares the weights, but has its own buffers and mode for the pass to change.
    twin = duplicate(model, share=parameters).eval()
    counter = FlopCounterMode(display=False, custom_mapping=_FUSED_RECURRENCES)
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        # Fused attention kernels would hide their products from the counter.
        torch.backends.mha.set_fastpath_enabled(False)
        with preserve_rng(), sdpa_kernel(SDPBackend.MATH), torch.no_grad(), counter:
            twin(*inputs, **keywords)
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
    return ModelCost(
        parameters=sum(parameter.numel() for parameter in parameters),
        trainable=sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        flops=counter.get_total_flops(),
    )


def _recurrent_flops(inputs: torch.Size, *weights: Any, **_: object) -> int:
    """Every position of every sequence passes once through each weight matrix."""
    shapes = weights[0] if isinstance(weights[0], list) else weights[:2]
    return 2 * math.prod(inputs[:-1]) * sum(math.prod(shape) for shape in shapes if len(shape) == 2)


_FUSED_RECURRENCES = dict.fromkeys(
    [torch.ops.aten.mkldnn_rnn_layer, torch.ops.aten._cudnn_rnn], _recurrent_flops
)
