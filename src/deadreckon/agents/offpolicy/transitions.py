"""Windows of replay as the n-step transitions that both agents learn from."""

from typing import Any, NamedTuple

import numpy as np
import torch

from deadreckon.agents.offpolicy.config import OffPolicyConfig
from deadreckon.replay.buffer import Replay, Windows
from deadreckon.runtime import nested


class Transitions(NamedTuple):
    """The target for a first action is `reward + discount * value(later)`."""

    observation: Any  # [B, stack, ...]
    reward: torch.Tensor  # [B], discounted and summed over the window.
    discount: torch.Tensor  # [B]: 0 after termination, but not after truncation.
    later: Any  # [B, stack, ...], where the window ends.


def transitions(
    replay: Replay, windows: Windows, config: OffPolicyConfig, device: torch.device
) -> Transitions:
    rewards = np.sign(windows.reward) if config.clip_rewards else windows.reward
    discount = config.discount**windows.length * ~windows.terminated
    reward = rewards @ config.discount ** np.arange(rewards.shape[1])  # They are 0 past the end.
    ends = replay.observations(windows.rows.T[[0, -1]], config.frame_stack)
    ends, terms = nested.to_device((ends, np.array([reward, discount], np.float32)), device)
    return Transitions(nested.take(ends, 0), terms[0], terms[1], nested.take(ends, 1))
