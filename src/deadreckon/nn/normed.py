"""MLPs with batch norm and weights of unit length, as in XQC (Palenicek et al., 2026)."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from deadreckon.nn.precision import product_type, stacked_product

_EPSILON = 1e-3


class BatchStatistics(nn.Module):
    """A batch norm's running mean and variance, apart so that a target network can share them."""

    mean: Tensor
    variance: Tensor

    def __init__(self, units: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(units))
        self.register_buffer("variance", torch.ones(units))


class NormedEnsemble(nn.Module):
    """`count` networks of the same `widths`. A hidden layer is a product, batch norm and a ReLU.

    The norm undoes a weight's length, so longer weights would only learn more slowly. Call
    `project` after each optimizer step, and the learning rate keeps its meaning.

    Args:
        momentum: The share of the way that the running statistics move to each batch's.
    """

    def __init__(self, count: int, widths: Sequence[int], momentum: float = 0.01) -> None:
        super().__init__()
        sides = itertools.pairwise(widths[:-1])
        self.layers = nn.ModuleList(_Layer(count, *pair, momentum) for pair in sides)
        self.weight = _orthogonal(count, *widths[-2:])
        self.bias = nn.Parameter(torch.zeros(count, 1, widths[-1]))
        self._weights = [*(layer.weight for layer in self.layers), self.weight]
        self.project()

    def forward(self, batch: Tensor, learning: bool = False) -> Tensor:
        """[B, inputs] to [count, B, outputs].

        While `learning`, the batch's own statistics apply, and are added to the running ones.
        """
        features = batch.T.expand(self.weight.shape[0], -1, -1)
        for layer in self.layers:
            features = layer(features, learning)
        return stacked_product(features.mT, self.weight, self.bias, self.weight.dtype)

    def first(self, batch: Tensor) -> Tensor:
        """The first network alone, [B, outputs], with the running statistics."""
        for layer in self.layers:
            gain, shift = (each[0, :, 0] for each in layer.affine())  # type: ignore[operator]
            batch = (nn.functional.linear(batch, layer.weight[0].T, None) * gain + shift).relu_()  # type: ignore[index]
        return nn.functional.linear(batch, self.weight[0].T, self.bias[0, 0])

    @torch.no_grad()
    def project(self) -> None:
        """Give each unit's incoming weights a length of 1."""
        for weight in self._weights:
            weight.mul_((weight * weight).sum(1, keepdim=True).rsqrt_())  # type: ignore[operator]


class _Layer(nn.Module):
    def __init__(self, count: int, inputs: int, outputs: int, momentum: float) -> None:
        super().__init__()
        self.weight, self._momentum = _orthogonal(count, inputs, outputs), momentum
        self.gain = nn.Parameter(torch.ones(count * outputs))
        self.shift = nn.Parameter(torch.zeros(count * outputs))
        self.running = BatchStatistics(count * outputs)

    def forward(self, features: Tensor, learning: bool) -> Tensor:
        """[count, inputs, B] to [count, outputs, B], so that a unit's batch lies together."""
        rows, weight, running = features.shape[2], self.weight.mT, self.running
        kind, units = product_type(rows, weight), len(self.gain)
        if not learning:  # The norm is folded into the weights, which are fewer than the features.
            gain, shift = self.affine()
            return stacked_product(weight * gain, features, shift, kind).relu_()
        # With a group for each unit this is batch norm, whose own kernels would need two copies.
        summed, sizes = stacked_product(weight, features, None, kind), (1, units, rows, units)
        normed, mean, inverse = torch.native_group_norm(
            summed.view(sizes[:3]), self.gain, self.shift, *sizes, _EPSILON
        )
        running.mean.lerp_(mean.detach()[0], self._momentum)
        running.variance.lerp_(inverse.detach()[0] ** -2 - _EPSILON, self._momentum)
        return normed.relu_().view_as(summed)

    def affine(self) -> tuple[Tensor, Tensor]:
        """The norm with its running statistics, as a factor and a term [count, outputs, 1]."""
        running, shape = self.running, (self.weight.shape[0], -1, 1)
        gain = self.gain * (running.variance + _EPSILON).rsqrt()
        return gain.view(shape), (self.shift - running.mean * gain).view(shape)


def _orthogonal(count: int, inputs: int, outputs: int) -> nn.Parameter:
    members = [nn.init.orthogonal_(torch.empty(inputs, outputs)) for _ in range(count)]
    return nn.Parameter(torch.stack(members))
