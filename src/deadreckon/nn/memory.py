"""A policy's memory of its episode: a gated recurrence beside one layer of attention.

The recurrence keeps sums and estimates for as long as the episode lasts. The attention recalls
single steps from the recent past, by what they hold or by how long ago they were.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_WIDTH, _HEADS = 64, 4
_LONGEST_HALF_LIFE = 200  # In steps, at the start.
# Adam moves every weight alike, and these biases have far to go: one step must outweigh a hundred.
_DELAY_GAIN, _AGE_GAIN = 30.0, 10.0
_UNSEEN = -1e4


class Remembered(NamedTuple):
    """A memory's carry. Zeros will do at the start."""

    state: Tensor  # [B, width], of the recurrence.
    recent: Tensor  # [B, 2 * heads, span - 1, width / heads]: the keys and then the values.
    age: Tensor  # [B]: the steps of the episode before the latest.


class Memory(nn.Module):
    """Sequences [B, T, inputs] to features [B, T, width], each of its own episode so far.

    One step at a time gives the same as all at once.

    Args:
        span: The steps that attention sees, the present one included.
    """

    def __init__(self, inputs: int, width: int, span: int) -> None:
        super().__init__()
        self.width, self.span = width, span
        self.embed = nn.Sequential(nn.Linear(inputs, _WIDTH), nn.LayerNorm(_WIDTH))
        self.recur, self.store = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, 2 * _WIDTH)
        self.query = nn.Linear(2 * _WIDTH, _WIDTH)
        self.by_delay = nn.Parameter(torch.zeros(_HEADS * span))
        self.by_age = nn.Parameter(torch.zeros(span, _HEADS * span))
        self.merge = nn.Linear(3 * _WIDTH, width)
        with torch.no_grad():  # Each unit starts on a time scale of its own.
            self.recur.bias[:_WIDTH] = torch.logspace(0, 1, _WIDTH, _LONGEST_HALF_LIFE).log()
            self.recur.weight[:_WIDTH] *= 0.1

    def blank(self, rows: int) -> Remembered:
        shapes = (_WIDTH,), (2 * _HEADS, self.span - 1, _WIDTH // _HEADS), ()
        return Remembered._make(self.by_delay.new_zeros(rows, *shape) for shape in shapes)

    def forward(
        self, inputs: Tensor, first: Tensor, before: Remembered
    ) -> tuple[Tensor, Remembered]:
        """`first` [B, T] flags the steps that begin an episode."""
        goes_on, present = (~first).to(before.age.dtype), self.embed(inputs)
        age = _scan(goes_on, goes_on, before.age)
        gate, value, read = self.recur(present).chunk(3, 2)
        keep = gate.sigmoid()
        # With the root, a unit's sum of noise has the same size on any time scale.
        state = _scan(keep * goes_on[..., None], value * (1.0001 - keep).sqrt(), before.state)

        known = torch.cat([present, state * (1 + read)], 2)
        recent = torch.cat([before.recent, _by_head(self.store(present))], 2)
        query, (keys, values) = _by_head(self.query(known)), recent.chunk(2, 1)
        recalled = functional.scaled_dot_product_attention(query, keys, values, self._biases(age))
        merged = self.merge(torch.cat([known, recalled.transpose(1, 2).flatten(2)], 2))
        after = Remembered(state[:, -1], recent[:, :, inputs.shape[1] :], age[:, -1])
        return functional.silu(merged), after

    def _biases(self, age: Tensor) -> Tensor:
        """[B, heads, T, span - 1 + T], for each step's attention to each step that it may see."""
        span, steps = self.span, age.shape[1]
        table = _DELAY_GAIN * self.by_delay + _AGE_GAIN * self.by_age
        ages = torch.arange(span, device=age.device)
        delays = (span - 1 - ages).repeat(_HEADS)
        table = table.masked_fill(delays > ages[:, None], _UNSEEN)
        biases = functional.embedding(age.clamp(max=span - 1).long(), table)
        biases = biases.view(-1, steps, _HEADS, span).transpose(1, 2)
        if steps == 1:
            return biases
        # Rows that are read one place shorter than they were written each begin one place later.
        padded = functional.pad(biases, (0, steps), value=_UNSEEN).flatten(2)
        return padded[..., :-steps].unflatten(2, (steps, -1))


def _by_head(features: Tensor) -> Tensor:
    rows, steps, _ = features.shape
    return features.view(rows, steps, -1, _WIDTH // _HEADS).transpose(1, 2)


def _scan(keep: Tensor, add: Tensor, start: Tensor) -> Tensor:
    """x[t] = keep[t] * x[t - 1] + add[t] along the second axis, in log2(T) passes."""
    steps, reach = add.shape[1], 1
    while reach < steps:
        near, far = slice(reach, None), slice(None, -reach)
        add = torch.cat([add[:, :reach], add[:, near].addcmul(keep[:, near], add[:, far])], 1)
        keep = torch.cat([keep[:, :reach], keep[:, near] * keep[:, far]], 1)
        reach *= 2
    return add + keep * start[:, None]
