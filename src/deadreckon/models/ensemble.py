"""MLPs side by side."""

import itertools
from collections.abc import Sequence

import torch
from torch import nn


class MLPEnsemble(nn.Module):
    """`count` ReLU networks of the same `widths`, stacked so that a layer of all is one product."""

    def __init__(self, count: int, widths: Sequence[int]) -> None:
        super().__init__()
        self._count = count
        for number, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            bound = inputs**-0.5  # As in nn.Linear.
            for name, columns in ("weight", inputs), ("bias", 1):
                values = torch.empty(count, outputs, columns).uniform_(-bound, bound)
                self.register_parameter(f"{name}{number}", nn.Parameter(values))

    def forward(self, batch: torch.Tensor, frozen: bool = False) -> torch.Tensor:
        """[B, inputs] to [count, B, outputs]. If `frozen`, only the batch gets a gradient."""
        *hidden, last_weight, last_bias = (p.detach() if frozen else p for p in self.parameters())
        features = batch.T.expand(self._count, -1, -1)  # Products are fastest with the batch last.
        for weight, bias in zip(hidden[::2], hidden[1::2], strict=True):
            features = torch.baddbmm(bias, weight, features).relu_()
        return torch.baddbmm(last_bias, last_weight, features).transpose(1, 2)
