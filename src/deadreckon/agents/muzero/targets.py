"""What the unrolled model should predict along a window of real experience.

State 0 starts the window, and step k leads from state k to state k + 1. K is the unroll.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from deadreckon.data.replay import Windows
from deadreckon.ops import n_step_returns


class Targets(NamedTuple):
    reward: np.ndarray  # [B, K], of each step.
    value: np.ndarray  # [B, K + 1], of each state.
    policy: np.ndarray  # [B, K + 1, A], the search's in each state.
    acted: np.ndarray  # [B, K + 1]: whether a real step was taken from the state.
    known: np.ndarray  # [B, K + 1]: whether its value, and the next reward, are known.


def bootstrap_rows(windows: Windows, unroll: int) -> np.ndarray:
    """For each unrolled state, the row whose value ends its return: [B, K + 1]."""
    return windows.rows[:, -(unroll + 1) :]


def make_targets(windows: Windows, bootstrap: np.ndarray, discount: float) -> Targets:
    """Targets from windows of K + N steps, and the values [B, K + 1] at their `bootstrap_rows`.

    Past termination, the episode stays for ever in a state of no reward, and the model learns
    that. Past truncation nothing is known: returns bootstrap there, and later states are masked.
    """
    states = bootstrap.shape[1]
    horizon = windows.reward.shape[1] - states + 1
    remaining = windows.length[:, None] - np.arange(states)
    terminated = windows.terminated[:, None]
    value = n_step_returns(
        rewards=sliding_window_view(windows.reward, horizon, axis=1),
        steps=remaining.clip(0, horizon),
        bootstrap=np.where(terminated & (remaining <= horizon), 0, bootstrap),
        discount=discount,
    )
    return Targets(
        reward=windows.reward[:, : states - 1],
        value=value,
        policy=windows.notes["policy"][:, :states],
        acted=remaining > 0,
        known=(remaining > 0) | terminated,
    )
