"""Models over the features of recent frames.

Those in `TEMPORAL` go from [B, history, width] to one vector [B, width].
"""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

from deadreckon.nn.memory import Memory

HEADS = 4
_CAUSAL_HEADS, _DROPOUT = 6, 0.1


class Stacked(nn.Sequential):
    """An MLP over all frames side by side."""

    def __init__(self, width: int, history: int, layers: int) -> None:
        super().__init__(nn.Flatten())
        for layer in range(layers):
            self.extend([nn.Linear(width * (1 if layer else history), width), nn.ReLU()])


class Recurrent(nn.Module):
    """An LSTM that starts afresh on each window, so that acting is just like training."""

    def __init__(self, width: int, history: int, layers: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.lstm(frames)[0][:, -1] + frames[:, -1]


class Transformer(nn.Module):
    """A transformer, read at the newest frame."""

    def __init__(self, width: int, history: int, layers: int) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.randn(history, width) * 0.02)
        block = partial(nn.TransformerEncoderLayer, dropout=0, batch_first=True, norm_first=True)
        self.blocks = nn.Sequential(*(block(width, HEADS, 2 * width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.norm(self.blocks(frames + self.positions)[:, -1])


class Remembering(Memory):
    """The memory of `ppo`, which starts afresh on each window."""

    def __init__(self, width: int, history: int, layers: int) -> None:
        super().__init__(width, width, history)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        first = (torch.arange(frames.shape[1], device=frames.device) == 0).expand(frames.shape[:2])
        return super().forward(frames, first, self.blank(frames.shape[0]))[0][:, -1] + frames[:, -1]


class CausalTransformer(nn.Module):
    """From tokens [B, history, N, width] to the like. Each sees its own frame and earlier ones."""

    positions: torch.Tensor

    def __init__(self, width: int, history: int, layers: int) -> None:
        super().__init__()
        angles = torch.arange(history).outer(10_000 ** -(torch.arange(0, width, 2) / width))
        waves = torch.cat([angles.sin(), angles.cos()], dim=1)[:, None, :width]
        self.register_buffer("positions", waves, persistent=False)
        self.blocks = nn.ModuleList(_WideHeadedBlock(width) for _ in range(layers))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        _, history, count, _ = tokens.shape
        frame = torch.arange(history * count, device=tokens.device) // count
        hidden, visible = (tokens + self.positions).flatten(1, 2), frame[:, None] >= frame
        for block in self.blocks:
            hidden = block(hidden, visible)
        return hidden.unflatten(1, (history, count))


class _WideHeadedBlock(nn.Module):
    """Every attention head is as wide as a token, as in LIBERO, which torch's layer cannot do."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner = _CAUSAL_HEADS * width
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * inner, bias=False))
        self.merge = nn.Sequential(nn.Linear(inner, width), nn.Dropout(_DROPOUT))
        self.mlp = nn.Sequential(
            *(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(_DROPOUT)),
            *(nn.Linear(4 * width, width), nn.Dropout(_DROPOUT)),
        )

    def forward(self, hidden: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        heads = self.project(hidden).unflatten(2, (3, _CAUSAL_HEADS, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, visible)
        hidden = hidden + self.merge(mixed.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


TEMPORAL = {"mlp": Stacked, "lstm": Recurrent, "transformer": Transformer, "memory": Remembering}
