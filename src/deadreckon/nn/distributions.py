"""From a network's outputs [B, width] to actions, their probabilities and the environment's units.

Each has actions in a form of its own, which suits learning. `to_env` and `from_env` translate.
"""

import abc
import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import create_empty_array
from torch import Tensor, nn

from deadreckon.envs.actions import DISCRETE, DiscreteActions, dimensions
from deadreckon.envs.spaces import simple_spaces
from deadreckon.errors import InputError
from deadreckon.runtime import nested
from deadreckon.runtime.constants import Constants
from deadreckon.runtime.draws import Rng
from deadreckon.runtime.nested import Nested

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_LOG_STD_RANGE = -10.0, 2.0
_VAST = 1e30  # Many environments write the largest float where they mean no bound.


class Distribution(nn.Module, abc.ABC):
    width: int
    """How many outputs it takes."""
    size: int
    """The numbers in an action."""

    def illegal(self, legal: Tensor | None) -> Tensor | None:
        """From an environment's masks, a flag for each output that must not be chosen."""
        return None

    def masked(self, output: Tensor, illegal: Tensor | None) -> Tensor:
        """Probabilities become exactly 0. Unlike with -inf, the entropy stays finite."""
        return output if illegal is None else output.masked_fill(illegal, -_VAST)

    @abc.abstractmethod
    def mode(self, output: Tensor) -> Tensor:
        """The most probable actions."""

    @abc.abstractmethod
    def sample(self, output: Tensor, rng: Rng) -> Tensor: ...

    @abc.abstractmethod
    def uniform(self, count: int, legal: Tensor | None, rng: Rng, device: torch.device) -> Tensor:
        """Random actions, among the legal ones."""

    @abc.abstractmethod
    def to_env(self, action: Tensor) -> Nested: ...

    @abc.abstractmethod
    def from_env(self, action: Nested) -> Tensor: ...


class Categorical(Distribution):
    """Outputs are logits or Q values. An action is an index into them for each branch."""

    def __init__(self, space: gym.Space) -> None:
        super().__init__()
        self.actions = DiscreteActions(space)
        self.width, self.size = sum(self.actions.branches), len(self.actions.branches)

    def illegal(self, legal: Tensor | None) -> Tensor | None:
        return None if (flags := self.actions.legal(legal)) is None else ~flags

    def mode(self, output: Tensor) -> Tensor:
        return self.actions.argmax(output)

    def sample(self, output: Tensor, rng: Rng) -> Tensor:
        """By the Gumbel-max trick."""
        return self.mode(output + _like(output, rng.gumbel(size=output.shape)))

    def uniform(self, count: int, legal: Tensor | None, rng: Rng, device: torch.device) -> Tensor:
        even = torch.zeros(count, self.width, device=device)
        return self.sample(self.masked(even, self.illegal(legal)), rng)

    def log_prob_and_entropy(self, output: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Each is [B]. Branches are independent, so theirs add up."""
        logits = output.T  # A softmax over a short last axis is several times slower.
        if self.actions.joint:
            log_probs = logits.log_softmax(0)
        else:
            log_probs = torch.cat([b.log_softmax(0) for b in logits.split(self.actions.branches)])
        return log_probs.gather(0, action.T).sum(0), -(log_probs.exp() * log_probs).sum(0)

    def as_input(self, action: Tensor) -> Tensor:
        """Actions as a network's inputs, [B, width]: one-hot in each branch."""
        return torch.zeros(action.shape[0], self.width, device=action.device).scatter(1, action, 1)

    def to_env(self, action: Tensor) -> Tensor:
        return self.actions.to_env(action)

    def from_env(self, action: Tensor) -> Tensor:
        return self.actions.from_env(action)

    def every_action(self, output: Tensor) -> Tensor:
        """The environment's action for each output of one branch: [B, width, ...]."""
        actions = self.to_env(torch.arange(self.width, device=output.device)[:, None])
        return actions.expand(len(output), *actions.shape)


class _Continuous(Distribution):
    """An action is flat, [B, size], and a dimension's two bounds count as -1 and 1.

    A dimension that lacks a bound keeps the environment's units.
    """

    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__()
        self._space, self.size = space, space.low.size
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        bounded = (low > -_VAST) & (high < _VAST)
        nearest_zero = np.clip(0, low, high)  # Farther out, every sample would be clipped alike.
        start = np.where(bounded, low, nearest_zero - 1)
        stop = np.where(bounded, high, nearest_zero + 1)
        terms = (stop + start) / 2, (stop - start) / 2, low, high
        wide = np.promote_types(space.dtype, np.float32)
        self._terms = Constants(*(np.asarray(term, wide) for term in terms))

    def uniform(self, count: int, legal: Tensor | None, rng: Rng, device: torch.device) -> Tensor:
        return torch.tensor(rng.uniform(-1, 1, size=(count, self.size))).float().to(device)

    def to_env(self, action: Tensor) -> Tensor:
        """Clipped to the bounds."""
        centre, radius, low, high = self._terms.on(action.device)
        shaped = action if len(self._space.shape) == 1 else action.reshape(-1, *self._space.shape)
        return nested.as_type((centre + radius * shaped).clamp(low, high), self._space.dtype)

    def from_env(self, action: Tensor) -> Tensor:
        centre, radius, _, _ = self._terms.on(action.device)
        scaled = ((action - centre) / radius).nan_to_num(0)  # Bounds may be equal.
        return scaled.reshape(action.shape[0], self.size).float()


class Gaussian(_Continuous):
    """Outputs are means. The deviations are learned, and are the same in every state.

    Only the environment gets clipped actions: learning needs the sample, whose density is known.
    """

    def __init__(self, space: gym.spaces.Box, std: float = 1.0) -> None:
        super().__init__(space)
        self.width = self.size
        self.log_std = nn.Parameter(torch.full((self.size,), math.log(std)))

    def mode(self, output: Tensor) -> Tensor:
        return output

    def sample(self, output: Tensor, rng: Rng) -> Tensor:
        noise = _like(output, rng.standard_normal(output.shape, np.float32))
        return output.addcmul(self.log_std.exp(), noise)

    def log_prob_and_entropy(self, output: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Each is [B]."""
        log_std = self.log_std
        noise = (action - output) * log_std.neg().exp()
        log_prob = -torch.addcmul(log_std + _LOG_ROOT_TWO_PI, noise, noise, value=0.5).sum(1)
        return log_prob, (log_std + (_LOG_ROOT_TWO_PI + 0.5)).sum().expand(len(output))

    def as_input(self, action: Tensor) -> Tensor:
        """Actions as a network's inputs, [B, width]."""
        return action


class SquashedGaussian(_Continuous):
    """Outputs are the means and then the log deviations of a Gaussian, which tanh squashes."""

    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__(space)
        self.width = 2 * self.size

    def mode(self, output: Tensor) -> Tensor:
        return output[:, : self.size].tanh()

    def sample(self, output: Tensor, rng: Rng) -> Tensor:
        noise = rng.standard_normal((len(output), self.size), np.float32)
        return self.reparameterised(output, _like(output, noise))[0]

    def reparameterised(self, output: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The actions [B, size] that standard normal `noise` leads to, and their log density."""
        mean, log_std = output.chunk(2, -1)
        log_std = log_std.clamp(*_LOG_STD_RANGE)
        raw = mean.addcmul(log_std.exp(), noise)
        # tanh's derivative is 4 / (e^x + e^-x)^2, a form that survives where tanh rounds to 1.
        constant = math.log(4) + _LOG_ROOT_TWO_PI
        log_prob = 2 * raw.logaddexp(-raw) - log_std - (noise.square() / 2 + constant)
        return raw.tanh(), log_prob.sum(-1)


class Mixed(Distribution):
    """For a Dict or Tuple: a `Categorical` of its discrete parts, and a `Gaussian` of the others.

    Outputs and actions are those of the two side by side, so an action holds its indices as floats.
    """

    def __init__(self, space: gym.Space, std: float = 1.0) -> None:
        super().__init__()
        self._parts = [part for _, part in simple_spaces(space)]
        self._structure, self.halves = create_empty_array(space, 0), nn.ModuleList()
        self._starts = Constants(*(np.asarray(getattr(part, "start", 0)) for part in self._parts))
        if sizes := dimensions(space):
            self.halves.append(Categorical(gym.spaces.MultiDiscrete(sizes)))
        if boxes := [part for part in self._parts if is_continuous(part)]:
            low, high = np.hstack([np.stack([box.low.ravel(), box.high.ravel()]) for box in boxes])
            self.halves.append(Gaussian(gym.spaces.Box(low, high, dtype=low.dtype), std))
        self._halves: list[Any] = [*self.halves]
        self._widths = [half.width for half in self._halves]
        self.width, self.size = sum(self._widths), sum(half.size for half in self._halves)

    def illegal(self, legal: Tensor | None) -> Tensor | None:
        flags = self._halves[0].illegal(legal)
        return None if flags is None else nn.functional.pad(flags, (0, sum(self._widths[1:])))

    def mode(self, output: Tensor) -> Tensor:
        return _side_by_side(half.mode(own) for half, own in self._outputs(output))

    def sample(self, output: Tensor, rng: Rng) -> Tensor:
        return _side_by_side(half.sample(own, rng) for half, own in self._outputs(output))

    def uniform(self, count: int, legal: Tensor | None, rng: Rng, device: torch.device) -> Tensor:
        return _side_by_side(half.uniform(count, legal, rng, device) for half in self._halves)

    def log_prob_and_entropy(self, output: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        pairs = zip(self._outputs(output), self._actions(action), strict=True)
        found = [half.log_prob_and_entropy(own, taken) for (half, own), (_, taken) in pairs]
        log_prob, entropy = nested.stack(found)
        return log_prob.sum(0), entropy.sum(0)

    def as_input(self, action: Tensor) -> Tensor:
        return _side_by_side(half.as_input(own) for half, own in self._actions(action))

    def to_env(self, action: Tensor) -> Nested:
        left = {isinstance(half, Gaussian): half.to_env(own) for half, own in self._actions(action)}
        leaves = []
        for part, start in zip(self._parts, self._starts.on(action.device), strict=True):
            kind, shape = is_continuous(part), part.shape or ()
            own, left[kind] = left[kind][:, : math.prod(shape)], left[kind][:, math.prod(shape) :]
            leaves.append(nested.as_type(own.reshape(-1, *shape) + start, part.dtype))
        return nested.like(self._structure, leaves)

    def from_env(self, action: Nested) -> Tensor:
        leaves, flat = [], {False: [], True: []}  # type: ignore[var-annotated]
        nested.apply(lambda _, leaf: leaves.append(leaf), self._structure, action)
        starts = self._starts.on(leaves[0].device)
        for part, start, leaf in zip(self._parts, starts, leaves, strict=True):
            flat[is_continuous(part)].append((leaf - start).reshape(len(leaf), -1))
        joined = (torch.cat(each, 1) for each in flat.values() if each)
        return _side_by_side(h.from_env(own) for h, own in zip(self._halves, joined, strict=True))

    def _outputs(self, output: Tensor) -> Iterator[tuple[Any, Tensor]]:
        return zip(self._halves, output.split(self._widths, 1), strict=True)

    def _actions(self, action: Tensor) -> Iterator[tuple[Any, Tensor]]:
        pieces = action.split([half.size for half in self._halves], 1)
        for half, own in zip(self._halves, pieces, strict=True):
            yield half, own if isinstance(half, Gaussian) else own.long()


def _side_by_side(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat([part.float() for part in parts], 1)


def is_mixed(space: gym.Space) -> bool:
    """Whether it is a Dict or Tuple, of discrete and continuous parts alone."""
    parts = [part for path, part in simple_spaces(space) if path]
    return bool(parts) and all(isinstance(p, DISCRETE) or is_continuous(p) for p in parts)


def is_continuous(space: gym.Space) -> TypeGuard[gym.spaces.Box]:
    return isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)


def is_bounded(space: gym.Space) -> TypeGuard[gym.spaces.Box]:
    """Whether it is continuous, with finite bounds."""
    return is_continuous(space) and space.is_bounded()


def unfit_actions(need: str, env: str, actions: gym.Space) -> InputError:
    """The error for an agent that cannot take `actions`. `need` is such as "sac needs a Box"."""
    if isinstance(actions, DISCRETE):
        advice = "Use dqn, ppo or muzero."
    elif is_mixed(actions):
        advice = "Use ppo."
    elif not is_continuous(actions):
        advice = "Wrap it so that its actions are discrete, or a Box of floats."
    elif is_bounded(actions):
        advice = "Use xqc, ppo or sampled-muzero."
    else:
        advice = "Use ppo, or wrap it so that its actions have finite bounds and use xqc."
    return InputError(f"{need}, and {env} has {actions}. {advice}")


def _like(output: Tensor, draws: np.ndarray) -> Tensor:
    return torch.from_numpy(draws.astype(np.float32, copy=False)).to(output.device)
