"""Running statistics that make learning blind to the units of observations and rewards.

Neither has an epsilon, which would be a unit of its own. Under torchrun, every rank must call
`update` in step with the others, and all of them then hold the same statistics.
"""

import itertools
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from deadreckon.arrays import host
from deadreckon.errors import InputError
from deadreckon.runtime import ranks
from deadreckon.types import StateDict

R = TypeVar("R", float, np.ndarray, Tensor)

_FAR = 16  # From 0. Beyond it, a float32 may round away what matters, as in a map's coordinates.
HEADROOM = 10
"""No return so far has been more than this many times the scale of a `ReturnNormaliser`."""


class ObservationNormaliser(nn.Module):
    """Standardises each number of an observation by its running mean and deviation.

    Put it first in a network, and its statistics are saved, moved and exported with the weights.
    It changes nothing before the first `update`. A number that has never varied becomes 0.
    """

    count: Tensor
    mean: Tensor
    std: Tensor
    gain: Tensor  # 1 / std, or 0.

    def __init__(self, shape: int | tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))
        self.register_buffer("gain", torch.ones(shape))

    def forward(self, observation: Tensor) -> Tensor:
        mean = self.mean
        if observation.dtype == mean.dtype:
            return (observation - mean) * self.gain
        if observation.dtype == torch.float64:  # It may lie far from 0, so it is rounded last.
            return (observation - mean.double()).to(mean.dtype) * self.gain
        return (observation.to(mean.dtype) - mean) * self.gain

    def update(self, observations: ArrayLike | Tensor) -> None:
        """Take in a batch [B, *shape]."""
        batch, shape = _finite(observations, "An observation"), tuple(self.mean.shape)
        if batch.shape[1:] != shape or not len(batch):
            raise InputError(f"Expected a batch of observations {shape}, not {batch.shape}.")
        # Rounding like the mean keeps a constant's deviation at 0, and removes a solver's jitter.
        rounded = _doubles(torch.tensor(batch).to(self.mean.dtype))
        batch = np.where((abs(batch[0]) > _FAR) & (np.ptp(batch, 0) > 0), batch, rounded)
        # Rows of (count, mean, variance): what is known so far, and each rank's batch.
        ours = np.broadcast_arrays(len(batch), batch.mean(0), batch.var(0))
        known = int(self.count), _doubles(self.mean), _doubles(self.std) ** 2
        rows = np.stack([np.broadcast_arrays(*known), *ranks.gather(np.stack(ours))])
        counts, means, variances = rows.swapaxes(0, 1)
        total = counts.sum(0)
        mean = (counts * means).sum(0) / total
        std = np.sqrt((counts * (variances + (means - mean) ** 2)).sum(0) / total)
        gain = np.divide(1, std, out=np.zeros(shape), where=std > np.finfo(np.float32).tiny)
        _store(self, count=total.max(), mean=mean, std=std, gain=gain)


class ReturnScale(nn.Module):
    """The last layer of a value network: from outputs near `size` to values in the reward's units.

    A `ReturnNormaliser` keeps it up to date. With a `size` of None it stays 1, and stores nothing.
    """

    unit: Tensor  # What an output of 1 is worth.
    count: Tensor
    mean: Tensor  # Of the returns' absolute values.
    rms: Tensor
    peak: Tensor

    def __init__(self, size: float | None = 1.0) -> None:
        super().__init__()
        self.size = size
        start = {"unit": 1.0, "count": 0, "mean": 0.0, "rms": 0.0, "peak": 0.0}
        for name, value in start.items():
            self.register_buffer(name, torch.tensor(value), persistent=size is not None)

    def forward(self, output: Tensor) -> Tensor:
        return output if self.size is None else output * self.unit

    def inverse(self, value: Tensor) -> Tensor:
        """Values or their errors in the network's own units, in which a loss is to be taken."""
        return value if self.size is None else value / self.unit

    def update(self, returns: np.ndarray, rewards: np.ndarray) -> None:
        sizes = np.abs(returns)
        rows = ranks.gather(
            np.array([len(sizes), sizes.sum(), np.square(sizes).sum(), sizes.max()])
        )
        before, (added, total, squares, _) = int(self.count), rows.sum(0)
        count, peak = before + added, max(float(self.peak), rows[:, 3].max())
        mean = (before * float(self.mean) + total) / count
        square = (before * float(self.rms) ** 2 + squares) / count
        _store(self, count=count, mean=mean, rms=np.sqrt(square), peak=peak)
        if mean and self.size:
            # The mean size, weighted by size. Unlike a deviation, it does not shrink when rewards
            # are rare or are all alike.
            _store(self, unit=max(square / mean, peak / HEADROOM) / self.size)


class FlooredReturnScale(ReturnScale):
    """Its unit is never less than the mean size of a reward, not counting those of 0.

    Where one reward makes the whole return, a network need not grow outputs as large as `size`.
    """

    reward_count: Tensor
    reward_mean: Tensor

    def __init__(self, size: float) -> None:
        super().__init__(size)
        self.register_buffer("reward_count", torch.tensor(0))
        self.register_buffer("reward_mean", torch.tensor(0.0))

    def update(self, returns: np.ndarray, rewards: np.ndarray) -> None:
        super().update(returns, rewards)
        ours = np.array([np.count_nonzero(rewards), abs(rewards).sum()])
        added, total = ranks.gather(ours).sum(0)
        count = int(self.reward_count) + added
        mean = ((count - added) * float(self.reward_mean) + total) / max(1, count)
        _store(self, reward_count=count, reward_mean=mean, unit=max(float(self.unit), mean))


class PeakReturnScale(ReturnScale):
    """The largest return so far is an output of `size`, for a network whose outputs are bounded."""

    def update(self, returns: np.ndarray, rewards: np.ndarray) -> None:
        if peak := max(float(self.peak), ranks.gather(np.abs(returns).max(keepdims=True)).max()):
            _store(self, peak=peak, unit=peak / (self.size or 1))


def q_value_scale(normalised: bool) -> ReturnScale:
    """Actions differ by about a hundredth of a return. At 20, that stands above Adam's jitter."""
    return FlooredReturnScale(20.0) if normalised else ReturnScale(None)


class ReturnNormaliser:
    """Divides rewards by the typical size of the discounted return, so that values are near 1.

        normalise.update(step.reward, step.terminated)   # For every step, in order.
        target = normalise(reward) + discount * next_value

    Nothing is subtracted, as that would change whether ending an episode pays. Keep raw rewards
    in replay and in logs. It joins a checkpoint like any model.

    Args:
        layer: Where to keep the statistics, if they are to be saved with a network.
    """

    def __init__(self, discount: float = 0.99, layer: ReturnScale | None = None) -> None:
        if not 0 <= discount <= 1:
            raise InputError(f"A discount runs from 0 to 1, not {discount}.")
        self._discount, self._layer = discount, layer or ReturnScale()
        self._returns = np.zeros(0)

    @property
    def scale(self) -> float:
        """What rewards are divided by. It is 1 until there has been a reward."""
        return float(self._layer.unit)

    def __call__(self, reward: R) -> R:
        return reward / self.scale

    def update(self, reward: ArrayLike | Tensor, terminated: ArrayLike | Tensor) -> None:
        """Take in one step of N environments. Values reach past a truncation, and so do these."""
        rewards, ended = np.atleast_1d(_finite(reward, "A reward"), host(terminated).astype(bool))
        returns = self._returns if len(self._returns) else np.zeros(len(rewards))
        if not rewards.shape == ended.shape == returns.shape:
            raise InputError(
                f"reward and terminated need one value for each of {len(returns)} environments, "
                f"and have the shapes {rewards.shape} and {ended.shape}."
            )
        returns = self._discount * returns + rewards
        self._layer.update(returns, rewards)
        self._returns = np.where(ended, 0, returns)

    def update_with_episode(self, reward: ArrayLike | Tensor) -> None:
        """Take in the rewards [T] of a whole episode that was recorded elsewhere."""
        rewards = _finite(reward, "A reward")
        returns = itertools.accumulate(rewards.tolist(), lambda a, b: self._discount * a + b)
        self._layer.update(np.fromiter(returns, float), rewards)

    def state_dict(self) -> StateDict:
        return {"returns": self._returns, "statistics": self._layer.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        self._returns = np.array(state["returns"])
        self._layer.load_state_dict(state["statistics"])


STATISTICS = ObservationNormaliser, ReturnScale
"""A target network shares these layers with its source, so that its units never lag."""


def _doubles(values: ArrayLike | Tensor) -> np.ndarray:
    return host(values).astype(np.float64)


def _finite(values: ArrayLike | Tensor, what: str) -> np.ndarray:
    if not np.isfinite(array := _doubles(values)).all():
        raise InputError(f"{what} is not finite, and would spoil the statistics for good.")
    return array


def _store(module: nn.Module, **values: ArrayLike) -> None:
    """In place, as a CUDA graph reads the memory that it was captured with."""
    for name, value in values.items():
        module.get_buffer(name).copy_(torch.as_tensor(value))
