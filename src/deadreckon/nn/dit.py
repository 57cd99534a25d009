"""The block of a diffusion transformer (Peebles and Xie, 2023)."""

from torch import Tensor, nn
from torch.nn import functional

from deadreckon.nn.blocks import zeroed


class AdaLNBlock(nn.Module):
    """Attention and an MLP, each scaled, shifted and gated by a condition [B, width] (adaLN)."""

    def __init__(self, width: int, head_width: int) -> None:
        super().__init__()
        self._head_width = head_width
        self.steer = nn.Sequential(nn.SiLU(), zeroed(nn.Linear(width, 6 * width)))
        self.attend, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = silu_mlp(width, 3 * width, width)

    def forward(self, tokens: Tensor, condition: Tensor) -> Tensor:
        modulation = self.steer(condition)[:, None].chunk(6, dim=-1)
        for layer, first in (self._attention, 0), (self.mlp, 3):
            scale, shift, gate = modulation[first : first + 3]
            normal = functional.layer_norm(tokens, [self.mix.in_features])
            tokens = tokens.addcmul(layer(shift.addcmul(normal, 1 + scale)), 1 + gate)
        return tokens

    def _attention(self, tokens: Tensor) -> Tensor:
        heads = self.attend(tokens).unflatten(-1, (3, -1, self._head_width))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value)
        return self.mix(attended.transpose(1, 2).flatten(2))


def silu_mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))
