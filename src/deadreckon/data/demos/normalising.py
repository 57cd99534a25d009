"""Statistics that are fitted on training episodes, and saved among a policy's weights."""

from collections.abc import Iterable, Sequence
from typing import Literal, Self

import numpy as np
import torch
from torch import nn

from deadreckon.data.demos.episodes import Episode
from deadreckon.data.demos.joints import ends_of
from deadreckon.data.demos.views import recorded
from deadreckon.errors import InputError, unknown

_FLOOR = 0.01  # Of the widest number's scale, for one that stands still.
_FAR, _DWARFS = 16, 1_000  # Within either, float32 has steps to spare.


def needs_doubles(episodes: Iterable[Episode], field: str) -> bool:
    """Whether a number moves so little, so far from 0, that float32 would blur its movement."""
    shown = (episode for episode in episodes if recorded(episode, field))
    if not (precise := [each for each in shown if each.columns[field].field.dtype == "float64"]):
        return False
    low, high = ends_of(precise, field)
    return bool(((high > low) & (abs(low) > np.maximum(_FAR, _DWARFS * (high - low)))).any())


class Moments:
    """The count, mean, deviation and range of each number, over rows that come in blocks."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.count, (self.mean, self._squares) = 0, np.zeros((2, *shape))
        self.low, self.high = self.mean + np.inf, self.mean - np.inf

    def add(self, rows: np.ndarray) -> None:
        """By Chan's update, which keeps its precision when the mean dwarfs the spread."""
        before, count, gap = self.count, self.count + len(rows), rows.mean(0) - self.mean
        self.count, self.mean = count, self.mean + gap * len(rows) / count
        self._squares = self._squares + (rows.var(0) + gap**2 * before / count) * len(rows)
        self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self._squares / self.count)


class Normaliser(nn.Module):
    """Shifts and scales a field [..., *shape]. Until it is fitted or loaded, it changes nothing.

    It gives float32. After `double()`, it rounds to that only at the end.
    """

    centre: torch.Tensor
    scale: torch.Tensor
    _jitter = 1e-5  # A spread below this, or below this share of the number itself, is no movement.

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(tuple(shape)))
        self.register_buffer("scale", torch.ones(tuple(shape)))

    def fit(
        self, episodes: Iterable[Episode], field: str, to: Literal["unit", "range"] = "unit"
    ) -> Self:
        """Aim for mean 0 and deviation 1, or for the range -1 to 1, in one pass over the data.

        Each number has its own scale, whatever the units of its neighbours. One that stands still,
        but for jitter, is not blown up. Episodes without the field are passed over.
        """
        if to not in ("unit", "range"):
            raise unknown("normalisation", to, ("unit", "range"))
        moments = Moments(self.centre.shape)
        for episode in episodes:
            for block in episode.blocks(field) if field in episode.columns else ():
                if block.shape[1:] != self.centre.shape:
                    raise InputError(
                        f"{episode} has {field!r} of shape {block.shape[1:]}, and this "
                        f"normaliser is for {tuple(self.centre.shape)}."
                    )
                moments.add(block.astype(np.float64))
        if not moments.count:
            raise InputError(f"No episode has the field {field!r}, so there is nothing to fit.")
        centre, scale = moments.mean, moments.std
        if to == "range":
            centre, scale = (moments.high + moments.low) / 2, (moments.high - moments.low) / 2
        self.centre.copy_(torch.as_tensor(centre))
        moves = scale > self._jitter * np.maximum(1, abs(centre))
        floored = np.maximum(scale, _FLOOR * scale.max() or 1.0)
        self.scale.copy_(torch.as_tensor(np.where(moves, scale, floored)))
        return self

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return ((values.to(self.centre.dtype) - self.centre) / self.scale).float()

    def undo(self, values: torch.Tensor) -> torch.Tensor:
        return values * self.scale + self.centre
