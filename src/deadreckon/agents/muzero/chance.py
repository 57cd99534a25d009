"""The chance code of each real transition, which is the target of the model's chance head."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from deadreckon.agents.muzero.model import Model
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested

_RANDOM_SHARE = 0.05  # Of the steps, that get a random code.


@torch.no_grad()
def nearest_codes(
    model: Model, observation: Nested, actions: Tensor, reached: Nested, codes: range
) -> Tensor:
    """One-hot [B, K, codes]: the code whose prediction is nearest each state `reached` [B * K].

    As in k-means, each code then moves towards the outcomes that it has won. One that wins nothing
    would never move, so a few steps go to a random code, which draws it in among the others.
    """

    def preceding(root: Tensor, following: Tensor) -> Tensor:
        return _preceding(root, following.unflatten(0, actions.shape)).flatten(0, 1)

    before = nested.apply(preceding, model.state(observation), reached)
    predicted = functional.normalize(model.outcomes(before, actions.flatten(), codes), dim=-1)
    similarity = (predicted * model.latent(reached)[:, None]).sum(-1)
    is_random = torch.rand_like(similarity[:, :1]) < _RANDOM_SHARE
    chosen = torch.where(is_random, torch.rand_like(similarity), similarity).argmax(1, keepdim=True)
    return torch.zeros_like(similarity).scatter(1, chosen, 1.0).unflatten(0, actions.shape)


def encoded_codes(encoder: nn.Module, root: Tensor, reached: Tensor) -> Tensor:
    """One-hot [B, K, codes], from the first latent state [B, L] and the next ones [B, K, L].

    The choice is a straight-through Gumbel-softmax, so that the other losses train the encoder.
    """
    before = _preceding(root.detach(), reached)
    return functional.gumbel_softmax(encoder(torch.cat([before, reached], dim=-1)), hard=True)


def _preceding(root: Tensor, reached: Tensor) -> Tensor:
    """The state before each of those `reached` [B, K, ...]."""
    return torch.cat([root[:, None], reached[:, :-1]], dim=1)
