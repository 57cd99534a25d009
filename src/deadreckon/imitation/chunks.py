"""Chunks of actions in the form that a head learns: flat, relative to the state, and normalised."""

import math
from collections.abc import Iterable

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from deadreckon.data.demos.joints import Angles, wrapped

_FOLLOWING = 0.5  # Relative if its mean squared offset is below this share of its variance.
_STILL, _DWARFS = 1e-6, 4


class Chunks(nn.Module):
    """Between actions [B, T, ...] and vectors [B, T, A]. A discrete action is a one-hot vector.

    An action that is a target, such as a joint's, is learned as its distance from the number of
    the state that it follows. What was learned in one place then holds in the others. Until it is
    fitted, it changes nothing.

    Args:
        state: The width S of the newest state, as one vector in its own units.
    """

    follows: Tensor  # [S, A]: 1 where an action is learned relative to a number of the state.
    centre: Tensor  # [T, A]
    scale: Tensor
    low: Tensor  # [A]: the range of the demonstrations.
    high: Tensor
    targets: Tensor  # [S, A]: 1 where an action is a target for a number of the state.
    reach: Tensor  # [T, A]: the furthest that the demonstrations' targets were from that number.
    period: Tensor  # [A]: of each angle that wraps, and else 0.

    def __init__(
        self, space: gym.Space, steps: int, state: int, angles: Angles | None = None
    ) -> None:
        super().__init__()
        self.space, width = space, gym.spaces.flatdim(space)
        self.shape, self.is_discrete = (steps, width), isinstance(space, gym.spaces.Discrete)
        self._angles = angles
        for name, shape, value in (
            *((name, (state, width), 0.0) for name in ("follows", "targets")),
            *(("centre", self.shape, 0.0), ("scale", self.shape, 1.0)),
            *(("low", (width,), -math.inf), ("high", (width,), math.inf)),
            ("reach", self.shape, math.inf),
        ):
            self.register_buffer(name, torch.full(shape, value))
        period = torch.tensor(angles.period if angles else [0.0] * width, dtype=torch.float32)
        self.register_buffer("period", period, persistent=False)

    def followed(self, actions: Tensor, state: Tensor) -> Tensor:
        """[S, A]: 1 for the number of the state that each action stays near, in some chunks."""
        follows = torch.zeros_like(self.follows)
        if state.numel() and not self.is_discrete:
            first = self.vectors(actions)[:, 0].double()
            nearest, which = (torch.cdist(state.double().T, first.T).square() / len(state)).min(0)
            is_near = nearest < _FOLLOWING * first.var(0, correction=0)
            follows[which, torch.arange(len(which))] = is_near.float()
        return follows

    def fit_limits(self, episodes: Iterable[tuple[Tensor, Tensor]]) -> None:
        """To every action [N, ...] and state [N, S] of the data, once `targets` is set."""
        low, high, reach = self.high.clone(), self.low.clone(), torch.zeros(self.shape)
        for actions, state in episodes:
            vectors, held = self.vectors(actions[:, None]), _picked(state, self.targets)
            low, high = low.minimum(vectors.amin((0, 1))), high.maximum(vectors.amax((0, 1)))
            for ahead in range(min(len(state), self.shape[0])):
                gaps = self.shortest(vectors[ahead:] - held[: len(state) - ahead])
                reach[ahead] = reach[ahead].maximum(gaps.abs().amax((0, 1)))
        self.low, self.high = low, high
        self.reach = reach.cummax(0).values.where(self.targets.any(0), math.inf)

    def fit_scale(self, actions: Tensor, state: Tensor, valid: Tensor) -> None:
        """To a sample of chunks, once `follows` and the limits are set. `valid` is [N, T]."""
        offsets = self._offsets(self.vectors(actions), state)
        weights = (valid | ~valid.any(0))[..., None].float()  # Padding, only if there is no other.
        self.centre = (offsets * weights).sum(0) / weights.sum(0)
        variance = ((offsets - self.centre).square() * weights).sum(0) / weights.sum(0)
        # The sample may have missed the few steps on which an action moves.
        self.scale = variance.sqrt().maximum(((self.high - self.low) / 1000).clamp(min=_STILL))

    def encode(self, actions: Tensor, state: Tensor) -> Tensor:
        return self.normalised(self.vectors(actions), state)

    def normalised(self, vectors: Tensor, state: Tensor) -> Tensor:
        return (self._offsets(vectors, state) - self.centre) / self.scale

    def decode(self, chunks: Tensor, state: Tensor) -> Tensor:
        """Vectors in the actions' own units, and within the range of the demonstrations."""
        vectors = chunks * self.scale + self.centre + _picked(state, self.follows)
        if not self._angles:
            return vectors.clamp(self.low, self.high)
        middle, half = (self.high + self.low) / 2, (self.high - self.low) / 2
        half = half.where((self.period == 0) | (half < 0.45 * self.period), math.inf)
        return middle + self.shortest(vectors - middle).clamp(-half, half)

    def within_reach(self, vectors: Tensor, state: Tensor) -> Tensor:
        """The first steps of chunks, with no target further from `state` than it ever was.

        A target whose sensor is faulty is left as it is, and not pulled toward the reading.
        """
        gaps = self.shortest(vectors - _picked(state, self.targets))
        reach = self.reach[: vectors.shape[1]]
        limited = vectors + (gaps.clamp(-reach, reach) - gaps)
        return limited.where(~self.faults(state)[:, None], vectors)

    def faults(self, state: Tensor) -> Tensor:
        """[B, A]: whether the reading for a target dwarfs every action, as 65535 would."""
        largest = torch.cat([self.low, self.high, self.period]).abs().max().clamp(min=1)
        return _picked(state, self.targets)[:, 0].abs() > _DWARFS * largest

    def holding_still(self, state: Tensor) -> Tensor:
        """[B, T, A]: each target is its number of the state, and any other action is 0."""
        still = _picked(state, self.targets).expand(-1, self.shape[0], -1)
        return still.where(self.targets.any(0), still.clamp(self.low, self.high))

    def shortest(self, gaps: Tensor) -> Tensor:
        """Differences of vectors, with those of angles the short way round."""
        return wrapped(gaps, -self.period / 2, self.period) if self._angles else gaps

    def as_recorded(self, vectors: Tensor) -> Tensor:
        """With each angle in the turn that the data has it in."""
        if not self._angles:
            return vectors
        return wrapped(vectors, vectors.new_tensor(self._angles.recorded), self.period)

    def as_actions(self, vectors: np.ndarray, legal: np.ndarray | None = None) -> np.ndarray:
        """Vectors [..., A], as an environment takes them."""
        if isinstance(space := self.space, gym.spaces.Discrete):
            scores = vectors if legal is None else np.where(legal, vectors, -np.inf)
            return scores.argmax(-1) + space.start
        assert isinstance(space, gym.spaces.Box)
        actions = vectors.reshape(*vectors.shape[:-1], *space.shape).clip(space.low, space.high)
        actions = actions if actions.dtype.kind == space.dtype.kind else actions.round()
        return actions.astype(space.dtype)

    def vectors(self, actions: Tensor) -> Tensor:
        flat = actions.reshape(*actions.shape[:2], -1)
        if isinstance(space := self.space, gym.spaces.Discrete):
            flat = flat.long() - int(space.start) == torch.arange(int(space.n), device=flat.device)
        return flat.float()

    def _offsets(self, vectors: Tensor, state: Tensor) -> Tensor:
        offsets = vectors - _picked(state, self.follows)
        if not self._angles:
            return offsets
        return self.shortest(offsets).where(self.follows.any(0), offsets)


def _picked(state: Tensor, pairs: Tensor) -> Tensor:
    """[B, 1, A]. It is not a matrix product, which a GPU may round to fewer bits."""
    return (state[:, :, None] * pairs).sum(1, keepdim=True)
