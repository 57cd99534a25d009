"""What the search and the loss need of a planning model.

With chance codes, chance is one more player. Its codes follow the agent's actions, in the same
dynamics and the same policy head, and an afterstate is a state in which chance is to move.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from deadreckon.agents.muzero.config import ModelConfig
from deadreckon.nn.blocks import mlp
from deadreckon.nn.normalisers import HEADROOM, ReturnScale
from deadreckon.ops import Support
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.search.mlp import CompiledMLP

_TYPICAL_VALUE = 50.0  # On the support, where about a quarter of the bins then lie below it.


class NetworkOutput(NamedTuple):
    """What `initial_inference` and `recurrent_inference` return, for a batch of B.

    A model of your own may give `value` and `reward` as logits [B, bins] instead.
    """

    value: Tensor  # [B], for the player to move.
    reward: Nested  # [B], of the action that led here. `initial_inference` may give None.
    policy_logits: Tensor  # [B, actions]
    state: Nested  # Tensors [B, ...], alone or in a tuple or dict.


class PrefixState(NamedTuple):
    """A latent state with what the value prefix remembers."""

    latent: Tensor
    hidden: Tensor  # [B, width], of the LSTM.
    cell: Tensor
    total: Tensor  # [B]: the rewards since the LSTM was reset.
    steps: Tensor  # [B], since then.

    @staticmethod
    def first(latent: Tensor, width: int) -> "PrefixState":
        memory, total = latent.new_zeros(latent.shape[0], width), torch.zeros_like(latent[:, 0])
        return PrefixState(latent, memory, memory, total, total)

    def then(
        self, latent: Tensor, hidden: Tensor, cell: Tensor, total: Tensor, horizon: int
    ) -> "PrefixState":
        """The next state. The LSTM was trained for `horizon` steps, so then it starts over."""
        keep = self.steps + 1 < horizon
        memory = hidden * keep[:, None], cell * keep[:, None]
        return PrefixState(latent, *memory, total * keep, (self.steps + 1) * keep)


class Afterstates(NamedTuple):
    """The predictions after each of K actions, before its chance outcome."""

    value: Tensor  # [B, K, bins]
    chance_logits: Tensor  # [B, K, codes]
    codes: Tensor  # [B, K, codes]: one-hot, what chance did.


class Unrolled(NamedTuple):
    """A model's predictions along K actions. Values and rewards are as the model trains them."""

    value: Tensor  # [B, K + 1, bins]
    reward: Tensor  # [B, K, bins], or the value prefix.
    policy_logits: Tensor  # [B, K + 1, W]
    latent: Tensor  # [B, K, L]: the state after each step.
    chance: Afterstates | None = None


Chance = Callable[[Tensor], Tensor]
"""From the first latent state [B, L] to what chance did at each step, one-hot [B, K, codes]."""


class Model(nn.Module, abc.ABC):
    """Observations are stacked frames [B, stack, ...]."""

    latent_size: int
    support: Support
    scale: ReturnScale
    binned = True
    """Whether values and rewards are distributions over the `support`."""
    value_prefix = False
    """Whether `unroll` predicts the sum of the rewards so far, instead of each one."""

    @abc.abstractmethod
    def initial_inference(self, observation: Nested) -> NetworkOutput: ...

    @abc.abstractmethod
    def recurrent_inference(self, state: Nested, action: Tensor) -> NetworkOutput: ...

    @abc.abstractmethod
    def unroll(self, observation: Nested, actions: Tensor, chance: Chance | None) -> Unrolled:
        """The two inferences along actions [B, K, ...], for training."""

    def state(self, observation: Nested) -> Nested:
        """The state of `initial_inference` alone."""
        return self.initial_inference(observation).state

    def outcomes(self, state: Nested, action: Tensor, codes: range) -> Tensor:
        """The latent states [B, codes, L] that each chance outcome of an action leads to."""
        after = self.recurrent_inference(state, action).state
        steps = [self.recurrent_inference(after, torch.full_like(action, code)) for code in codes]
        return torch.stack([self.latent(step.state) for step in steps], dim=1)

    def scalar(self, prediction: Tensor) -> Tensor:
        """The values or rewards [...] that an unrolled prediction [..., bins] stands for."""
        # The far bins nearly cancel, and in float32 their rounding would decide between actions.
        is_wide = prediction.is_cpu and not torch.compiler.is_compiling()
        probabilities = prediction.softmax(-1, torch.float64 if is_wide else None)
        return self.scale(self.support.decode(probabilities).to(prediction.dtype))

    def scalar_loss(self, prediction: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        two_hot = self.support.encode(self.scale.inverse(target))
        return cross_entropy(prediction.log_softmax(-1), two_hot, weight)

    def consistency_heads(self, width: int) -> tuple[nn.Module, nn.Module]:
        """SimSiam's projector and predictor, for latent states [B, K, L]."""
        return mlp([self.latent_size, width, width]), mlp([width, width, width])

    def compiled(self, discount: float) -> CompiledMLP | None:
        """A faster `recurrent_inference` for the search, if there is one. It takes the `latent`."""
        return None

    def latent(self, state: Nested) -> Tensor:
        """A state as one vector [B, L], which the consistency loss compares."""
        return torch.cat([leaf.reshape(len(leaf), -1).float() for leaf in nested.leaves(state)], 1)


def value_range(config: ModelConfig) -> tuple[Support, ReturnScale]:
    """Bins up to `value_limit` in the reward's own units, or else in units that follow returns."""
    limit = config.value_limit or 1.2 * HEADROOM * _TYPICAL_VALUE
    scale = ReturnScale(None if config.value_limit else _TYPICAL_VALUE)
    return Support(limit, config.bins, unbiased=config.unbiased), scale


def prefix_outputs(prefix: nn.LSTMCell, features: Tensor) -> Tensor:
    """The outputs [B, K, width] of the value prefix's LSTM, which starts afresh."""
    memory, outputs = None, []
    for step in features.unbind(1):
        memory = prefix(step, memory)
        outputs.append(memory[0])
    return torch.stack(outputs, 1)


def cross_entropy(log_probs: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    return -(log_probs * (target * weight.unsqueeze(-1))).sum()
