"""Three ways from the features of recent frames [B, history, width] to one vector [B, width]."""

from functools import partial

import torch
from torch import nn

HEADS = 4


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


TEMPORAL = {"mlp": Stacked, "lstm": Recurrent, "transformer": Transformer}
