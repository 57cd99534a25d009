"""PackNet's masks: which task owns each weight."""

from collections.abc import Iterator

import torch
from torch import nn

FREE = -1


class Packing(nn.Module):
    """For each parameter of a network, the number of the task that owns each of its weights."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        for number, weights in enumerate(network.parameters()):
            self.register_buffer(str(number), torch.full(weights.shape, FREE, dtype=torch.int16))

    def pairs(self, network: nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return zip(network.parameters(), self.buffers(), strict=True)

    @torch.no_grad()
    def prune(self, network: nn.Module, task: int, share: float) -> None:
        """Zero the smallest `share` of each layer's free weights, and give `task` the rest.

        Biases and norms cannot be shared out, so they all go to the first task.
        """
        for weights, owner in self.pairs(network):
            free = (owner.view(-1) == FREE).nonzero()[:, 0]
            ranked = free[weights.view(-1)[free].abs().argsort(stable=True)]
            dropped = int(len(free) * share) if weights.ndim > 1 else 0
            weights.view(-1)[ranked[:dropped]] = 0
            owner.view(-1)[ranked[dropped:]] = task

    @torch.no_grad()
    def restrict(self, network: nn.Module, task: int) -> None:
        """Zero every weight that `task` did not have when it was finished, if it has been."""
        if task <= max(int(owner.max()) for owner in self.buffers()):
            for weights, owner in self.pairs(network):
                weights.masked_fill_((owner == FREE) | (owner > task), 0)
