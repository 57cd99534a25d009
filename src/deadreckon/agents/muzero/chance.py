"""Naming what chance did in a real step, so that the model can learn its codes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from deadreckon.agents.muzero.model import Model
from deadreckon.runtime.nested import Nested

_STRAY = 0.05  # Of the steps, that go to a random code.


@torch.no_grad()
def nearest_codes(
    model: Model, state: Nested, action: Tensor, reached: Tensor, codes: range
) -> Tensor:
    """One-hot [B, codes]: the code whose prediction is nearest the latent state `reached` [B, L].

    As in k-means, each code then moves towards the outcomes that it has won. One that wins nothing
    would never move, so a few steps go to a random code, which draws it in among the others.
    """
    predicted = functional.normalize(model.outcomes(state, action, codes), dim=-1)
    closeness = (predicted * reached[:, None]).sum(-1)
    strays = torch.rand_like(closeness[:, :1]) < _STRAY
    chosen = torch.where(strays, torch.rand_like(closeness), closeness).argmax(1, keepdim=True)
    return torch.zeros_like(closeness).scatter(1, chosen, 1.0)


def encoded_codes(encoder: nn.Module, root: Tensor, reached: Tensor) -> Tensor:
    """One-hot [B, K, codes], from the first latent state [B, L] and the later ones [B, K, L].

    The choice is a straight-through Gumbel-softmax, so that the other losses train the encoder.
    """
    before = torch.cat([root.detach()[:, None], reached[:, :-1]], dim=1)
    return functional.gumbel_softmax(encoder(torch.cat([before, reached], dim=-1)), hard=True)
