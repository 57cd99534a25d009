"""Several MLPs of one shape as a single module, for twin critics or an actor beside its critic."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from deadreckon.nn.blocks import zeroed
from deadreckon.nn.precision import product_type, stacked_product

_LARGE = 512  # Rows.
_MINUS_ONE = torch.tensor(-1.0)


class MLPEnsemble(nn.Module):
    """`count` networks of the same `widths`, stacked so that a layer of all is one product."""

    def __init__(
        self, count: int, widths: Sequence[int], activation: Literal["relu", "tanh"] = "relu"
    ) -> None:
        super().__init__()
        self._tanh = activation == "tanh"
        for number, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            bound = inputs**-0.5  # As in nn.Linear.
            for name, columns in ("weight", inputs), ("bias", 1):
                values = torch.empty(count, outputs, columns).uniform_(-bound, bound)
                self.register_parameter(f"{name}{number}", nn.Parameter(values))

    def forward(self, batch: Tensor, frozen: bool = False) -> Tensor:
        """[B, inputs] to [count, B, outputs]. If `frozen`, only the batch gets a gradient."""
        weights = [each.detach() if frozen else each for each in self._weights]
        if _is_large(batch, weights):
            return _Backpropagated.apply(self._tanh, batch, *weights)
        return _outputs(self._tanh, batch, *weights)

    def first(self, batch: Tensor) -> Tensor:
        """The first network alone, [B, outputs]."""
        if _is_large(batch, self._weights):
            return _Backpropagated.apply(self._tanh, batch, *(w[:1] for w in self._weights))[0]
        *hidden, (weight, bias) = _pairs([each[0] for each in self._weights])
        for layer in hidden:
            batch = nn.functional.linear(batch, layer[0], layer[1].squeeze(1))
            batch = batch.tanh_() if self._tanh else batch.relu_()
        return nn.functional.linear(batch, weight, bias.squeeze(1))

    @torch.no_grad()
    def orthogonal(self) -> "MLPEnsemble":
        """Make the hidden layers orthogonal, and the biases and the last layer zero."""
        for weight, _ in _pairs(zeroed(self)._weights)[:-1]:
            for member in weight:
                nn.init.orthogonal_(member, gain=math.sqrt(2))
        return self

    @property
    def _weights(self) -> list[Any]:
        """Each layer's weight [count, outputs, inputs], and then its bias [count, outputs, 1]."""
        return [*self._parameters.values()]


def _outputs(tanh: bool, batch: Tensor, *weights: Tensor) -> Tensor:
    """The batch is last in memory, where the few outputs are fastest for what follows."""
    *hidden, (weight, bias) = _pairs(weights)
    features, rows = batch.T.expand(weight.shape[0], -1, -1), batch.shape[0]
    for layer in hidden:
        features = stacked_product(layer[0], features, layer[1], product_type(rows, layer[0]))
        features = features.tanh_() if tanh else features.relu_()
    return stacked_product(weight, features, bias, weight.dtype).mT


class _Backpropagated(torch.autograd.Function):
    """`_outputs` with its backward pass written out, in two thirds of the time on a large batch.

    It works in place, and turns each thin product the way in which it is several times faster.
    """

    @staticmethod
    def forward(context: Any, tanh: bool, batch: Tensor, *weights: Tensor) -> Tensor:
        *hidden, last = _pairs(weights)
        context.tanh, context.inputs = tanh, [seen := batch.expand(len(last[0]), -1, -1)]
        context.save_for_backward(batch, *weights)
        for weight, bias in hidden:
            if tanh:  # As 2 sigmoid(2x) - 1, since torch's sigmoid takes a quarter of its time.
                seen = torch.baddbmm(bias.mT, seen, weight.mT, beta=2, alpha=2).sigmoid_()
                torch.add(_MINUS_ONE, seen, alpha=2, out=seen)
            else:
                seen = torch.baddbmm(bias.mT, seen, weight.mT).relu_()
            context.inputs.append(seen)
        return torch.baddbmm(last[1], last[0], seen.mT).mT

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = context.saved_tensors, context.needs_input_grad[1:]
        if torch.is_grad_enabled():  # A gradient of the gradient is autograd's to work out.
            output, asked = _outputs(context.tanh, *saved), itertools.compress(saved, wanted)
            graphs = iter(torch.autograd.grad(output, [*asked], gradient, create_graph=True))
            return None, *(next(graphs) if want else None for want in wanted)
        found: list[Tensor | None] = [None] * len(saved)
        for layer, seen in reversed([*enumerate(context.inputs)]):
            place = 1 + 2 * layer
            if wanted[place]:
                narrows = gradient.shape[2] <= seen.shape[2]
                found[place] = gradient.mT.bmm(seen) if narrows else seen.mT.bmm(gradient).mT
            if wanted[place + 1]:
                found[place + 1] = gradient.sum(1, keepdim=True).mT
            if layer or wanted[0]:
                gradient = gradient.bmm(saved[place])
            if layer and context.tanh:
                torch.ops.aten.tanh_backward(gradient, seen, grad_input=gradient)
            elif layer:
                torch.ops.aten.threshold_backward(gradient, seen, 0, grad_input=gradient)
        return None, gradient.sum(0) if wanted[0] else None, *found[1:]


def _is_large(batch: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether `_Backpropagated` pays: a large batch on a CPU, in eager mode and its own type."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if is_traced or not batch.is_cpu or len(batch) < _LARGE or torch.is_autocast_enabled("cpu"):
        return False
    return all(product_type(len(batch), weight) == batch.dtype for weight in weights[:-2:2])


def _pairs(weights: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [*zip(weights[::2], weights[1::2], strict=True)]
