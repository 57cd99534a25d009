"""ReLU networks side by side, with backpropagation written out.

At the sizes that SAC uses, autograd's bookkeeping costs a sixth of an update.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

_through_relu = torch.ops.aten.threshold_backward.grad_input


class Trace(NamedTuple):
    """What N networks made of a batch."""

    outputs: torch.Tensor  # [N, B, outputs]
    inputs: list[torch.Tensor]  # Of each layer, [N, width, B]: products are fastest batch last.


class Perceptrons(nn.Module):
    """`count` networks of the same `widths`, stacked so that a layer of all is one product."""

    def __init__(self, count: int, widths: Sequence[int]) -> None:
        super().__init__()
        self._count = count
        for number, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            bound = inputs**-0.5  # As in nn.Linear.
            for name, columns in ("weight", inputs), ("bias", 1):
                values = torch.empty(count, outputs, columns).uniform_(-bound, bound)
                self.register_parameter(f"{name}{number}", nn.Parameter(values))

    def forward(self, batch: torch.Tensor) -> Trace:
        """Give each network the same batch [B, inputs]. Autograd can follow this as usual."""
        *hidden, (last_weight, last_bias) = self._layers()
        inputs = [batch.T.expand(self._count, -1, -1)]
        for weight, bias in hidden:
            inputs.append(torch.baddbmm(bias, weight, inputs[-1]).relu_())
        return Trace(torch.baddbmm(last_bias, last_weight, inputs[-1]).transpose(1, 2), inputs)

    def backward(
        self, trace: Trace, slope: torch.Tensor, *, learn: bool = True, columns: slice | None = None
    ) -> Any:
        """Pass back a loss's slope in the outputs [N, B, outputs]. Call it without autograd.

        With `learn`, this sets each parameter's `grad`. It returns the slope in these `columns`
        of the batch, [B, columns], if any are asked for.
        """
        slope = slope.mT
        for number, (weight, bias) in reversed(list(enumerate(self._layers()))):
            inputs = trace.inputs[number]
            if learn:
                weight.grad, bias.grad = slope.bmm(inputs.mT), slope.sum(2, keepdim=True)
            if number:
                slope = weight.mT.bmm(slope)
                _through_relu(slope, inputs, 0, grad_input=slope)
        return None if columns is None else weight[..., columns].mT.bmm(slope).sum(0).T

    def _layers(self) -> list[tuple[Any, Any]]:
        parameters = list(self._parameters.values())
        return list(zip(parameters[::2], parameters[1::2], strict=True))
