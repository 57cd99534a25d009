"""PackNet's masks: which task owns each weight."""

import itertools
from collections.abc import Iterator

import torch
from torch import nn

FREE = -1


def trainable(network: nn.Module) -> list[nn.Parameter]:
    """All but those of a frozen backbone."""
    return [weights for weights in network.parameters() if weights.requires_grad]


class Packing(nn.Module):
    """For each trainable parameter, the number of the task that owns each of its weights."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self._is_owned = [weights.requires_grad for weights in network.parameters()]
        for number, weights in enumerate(trainable(network)):
            self.register_buffer(str(number), torch.full(weights.shape, FREE, dtype=torch.int16))

    def pairs(self, network: nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        owned = itertools.compress(network.parameters(), self._is_owned)
        return zip(owned, self.buffers(), strict=True)

    def unowned(self, network: nn.Module) -> Iterator[torch.Tensor]:
        """The weights that no task trains, and so all can share."""
        return itertools.compress(network.parameters(), (not owned for owned in self._is_owned))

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
    def reinitialise(self, network: nn.Module, seed: int) -> None:
        """Draw the free weights afresh, at the scale of a new linear or convolutional layer."""
        generator = torch.Generator().manual_seed(seed)
        for weights, owner in self.pairs(network):
            if weights.ndim > 1:
                bound = weights[0].numel() ** -0.5
                fresh = torch.empty(weights.shape).uniform_(-bound, bound, generator=generator)
                weights.copy_(fresh.to(weights).where(owner == FREE, weights))

    @torch.no_grad()
    def restrict(self, network: nn.Module, task: int) -> None:
        """Zero every weight that `task` did not have when it was finished, if it has been."""
        if task <= max(int(owner.max()) for owner in self.buffers()):
            for weights, owner in self.pairs(network):
                weights.masked_fill_((owner == FREE) | (owner > task), 0)
