"""Windows of replay as the n-step transitions that both agents learn from."""

from typing import NamedTuple

import numpy as np
import torch

from deadreckon.agents.offpolicy.config import ModelFreeConfig
from deadreckon.models.normalisers import FlooredReturnScale, ReturnScale
from deadreckon.ops.sequences import discount_powers
from deadreckon.replay.buffer import Replay, Windows
from deadreckon.replay.device import TensorReplay, TensorWindows
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested

# Actions differ by about a hundredth of a return. At this size, that stands above Adam's jitter.
_TYPICAL_VALUE = 20.0


def return_scale(config: ModelFreeConfig) -> ReturnScale:
    """Clipped rewards have no units to undo."""
    normalised = config.normalise_returns and not config.clip_rewards
    return FlooredReturnScale(_TYPICAL_VALUE) if normalised else ReturnScale(None)


class Batch(NamedTuple):
    """The target for an action is `reward + discount * value(next_observation)`."""

    observation: Nested  # [B, stack, ...]
    action: torch.Tensor  # SAC: [B, A], from -1 to 1. DQN: [B, branches], indices of its Q values.
    reward: torch.Tensor  # [B], discounted and summed over the n steps.
    discount: torch.Tensor  # [B]: 0 after termination, but not after truncation.
    next_observation: Nested  # [B, stack, ...], after the n steps.
    weight: torch.Tensor  # [B]: the correction for prioritised replay.
    next_illegal: torch.Tensor | None = None  # DQN: [B, actions]


def transitions(
    replay: Replay,
    windows: Windows,
    config: ModelFreeConfig,
    device: torch.device,
    *,
    action: np.ndarray,
    weight: np.ndarray,
    next_illegal: np.ndarray | None = None,
) -> Batch:
    rewards = np.sign(windows.reward) if config.clip_rewards else windows.reward
    discount = config.discount**windows.length * ~windows.terminated
    reward = rewards @ config.discount ** np.arange(rewards.shape[1])  # They are 0 past the end.
    ends = replay.observations(windows.rows.T[[0, -1]], config.frame_stack)
    first, last = nested.take(ends, 0), nested.take(ends, 1)
    arrays = first, action, np.float32(reward), np.float32(discount), last, weight, next_illegal
    return Batch(*nested.to_device(arrays, device))


def tensor_transitions(
    replay: TensorReplay,
    windows: TensorWindows,
    config: ModelFreeConfig,
    *,
    action: torch.Tensor,
    weight: torch.Tensor,
    next_illegal: torch.Tensor | None = None,
) -> Batch:
    """`transitions`, made where the windows are."""
    rewards = windows.reward.sign() if config.clip_rewards else windows.reward
    powers = discount_powers(config.discount, rewards.shape[1] + 1, replay.device)
    reward, discount = (rewards * powers[:-1]).sum(1), powers[windows.length] * ~windows.terminated
    first, last = (replay.observations(windows.rows[:, k], config.frame_stack) for k in (0, -1))
    return Batch(first, action, reward, discount, last, weight, next_illegal)
