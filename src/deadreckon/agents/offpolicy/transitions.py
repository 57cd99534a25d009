"""Windows of replay as the n-step transitions that both agents learn from."""

from typing import Any, NamedTuple

import numpy as np
import torch

from deadreckon.agents.offpolicy.config import OffPolicyConfig
from deadreckon.data.replay import Replay, Windows
from deadreckon.ops import n_step_returns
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
    arrays = (
        replay.observations(windows.rows[:, 0], config.frame_stack),
        n_step_returns(rewards, windows.length, np.zeros(len(rewards)), config.discount),
        discount.astype(np.float32),
        replay.observations(windows.rows[:, -1], config.frame_stack),
    )
    return Transitions(*nested.to_device(arrays, device))
