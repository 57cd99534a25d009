"""The statistics by which LeRobot's policies normalise, gathered in bounded memory."""

import math

import numpy as np

from deadreckon.data.demos.episodes import Field
from deadreckon.data.demos.normalising import Moments
from deadreckon.types import Record

_QUANTILES = 1, 10, 50, 90, 99
_SAMPLE_ROWS, _SAMPLE_VALUES = 20_000, 500_000
_WIDEST = 4096  # Numbers a step. A larger array is summarised along its last axis only.
_PIXELS = 64  # Along a picture's shorter side, of which at least so many are looked at.


class Statistics:
    """Of one feature: by channel for pictures, with bytes scaled to 1, and otherwise by number.

    The quantiles are those of a uniform sample, once there are too many steps to keep.
    """

    def __init__(self, field: Field, is_picture: bool) -> None:
        shape = field.shape or (1,)
        self._shape = shape if math.prod(shape) <= _WIDEST else shape[-1:]
        self._stride, self._white = 0, 1
        if is_picture:
            self._shape, self._stride = (shape[2], 1, 1), max(1, min(shape[:2]) // _PIXELS)
            self._white = 255 if field.dtype == "uint8" else 1
        width = math.prod(self._shape)
        self._steps, self._moments = 0, Moments([width])
        self._sample, self._share = np.empty((0, width)), 1.0
        self._room = max(100, min(_SAMPLE_ROWS, _SAMPLE_VALUES // width))
        self._random = np.random.default_rng(0)

    def add(self, block: np.ndarray) -> None:
        self._steps += len(block)
        if self._stride:
            block = block[:, :: self._stride, :: self._stride]
        rows = block.reshape(-1, len(self._moments.mean))
        for start in range(0, len(rows), self._room):
            self._add_rows(rows[start : start + self._room].astype(float) / self._white)

    def _add_rows(self, rows: np.ndarray) -> None:
        self._moments.add(rows)
        self._sample = np.concatenate([self._sample, self._some(rows, self._share)])
        if len(self._sample) > self._room:
            self._sample, self._share = self._some(self._sample, 0.5), self._share / 2

    def _some(self, rows: np.ndarray, share: float) -> np.ndarray:
        return rows[self._random.random(len(rows)) < share]

    def summary(self) -> Record:
        moments = self._moments
        found = {"min": moments.low, "max": moments.high, "mean": moments.mean, "std": moments.std}
        quantiles = np.percentile(self._sample, _QUANTILES, axis=0)
        found |= {f"q{q:02d}": values for q, values in zip(_QUANTILES, quantiles, strict=True)}
        shaped = {name: values.reshape(self._shape).tolist() for name, values in found.items()}
        return shaped | {"count": [self._steps]}
