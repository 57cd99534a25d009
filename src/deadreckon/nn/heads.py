"""Last layers that give a distribution over actions, for learning from demonstrations."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class MixtureHead(nn.Module):
    """A mixture of diagonal Gaussians, which need not average two ways of doing a thing.

    `floor` is the smallest deviation. With a low one, an expert's constant actions draw all of
    the gradient, and the rare steps that decide an episode are learned last.
    """

    def __init__(self, width: int, actions: int, modes: int = 5, floor: float = 0.5) -> None:
        super().__init__()
        self._actions, self._modes, self._floor = actions, modes, floor
        self.layer = nn.Linear(width, modes * (1 + 2 * actions))

    def forward(self, features: Tensor) -> Tensor:
        """The mean of the heaviest mode, [B, actions]."""
        logits, means, _ = self._parts(features)
        return means[torch.arange(means.shape[0], device=means.device), logits.argmax(-1)]

    def log_prob(self, features: Tensor, action: Tensor) -> Tensor:
        """Of each action, [B]."""
        logits, means, raw = self._parts(features)
        deviations = functional.softplus(raw) + self._floor
        errors = (action[:, None] - means) / deviations
        log_densities = -(errors.square() / 2 + deviations.log()).sum(-1)
        constant = self._actions * math.log(2 * math.pi) / 2
        return (logits.log_softmax(-1) + log_densities).logsumexp(-1) - constant

    def _parts(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        modes = self.layer(features).unflatten(-1, (self._modes, -1))
        return modes[..., 0], modes[..., 1 : 1 + self._actions], modes[..., 1 + self._actions :]


class CategoricalHead(nn.Module):
    def __init__(self, width: int, actions: int) -> None:
        super().__init__()
        self.layer = nn.Linear(width, actions)

    def forward(self, features: Tensor, legal: Tensor | None = None) -> Tensor:
        """The likeliest of the legal actions, [B]."""
        logits = self.layer(features)
        return (logits if legal is None else logits.masked_fill(~legal, -math.inf)).argmax(-1)

    def log_prob(self, features: Tensor, action: Tensor) -> Tensor:
        """Of each action, [B]."""
        return -functional.cross_entropy(self.layer(features), action, reduction="none")
