"""What the unrolled model should predict along a window of real experience.

State 0 starts the window, and step k leads from state k to state k + 1. K is the unroll.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from deadreckon.ops import n_step_returns
from deadreckon.replay.buffer import Windows


class Targets(NamedTuple):
    reward: np.ndarray  # [B, K], of each step.
    value: np.ndarray  # [B, K + 1], of each state, for the player to move there.
    acted: np.ndarray  # [B, K + 1]: whether a real step was taken from the state.
    known: np.ndarray  # [B, K + 1]: whether its value, and the next reward, are known.


def return_horizons(ages: np.ndarray, longest: int, stale: int) -> np.ndarray:
    """How many real rewards to trust: the older the policy that earned them, the fewer."""
    trust = 1 - ages / stale if stale else np.ones(len(ages))
    return np.ceil(longest * trust).clip(1, longest).astype(np.int64)


def bootstrap_rows(windows: Windows, unroll: int, horizons: np.ndarray) -> np.ndarray:
    """For each unrolled state, the row whose value ends its return: [B, K + 1]."""
    return np.take_along_axis(windows.rows, horizons[:, None] + np.arange(unroll + 1), axis=1)


def make_targets(
    windows: Windows, horizons: np.ndarray, bootstrap: np.ndarray, discount: float
) -> Targets:
    """Targets from windows of K + N steps, and the values [B, K + 1] at their `bootstrap_rows`.

    Past termination, the episode stays for ever in a state of no reward, and the model learns
    that. Past truncation nothing is known: returns bootstrap there, and later states are masked.
    A negative discount flips the sign of every other reward, as two players need.
    """
    states, horizon = bootstrap.shape[1], horizons[:, None]
    remaining = windows.length[:, None] - np.arange(states)
    terminated = windows.terminated[:, None]
    value = n_step_returns(
        rewards=sliding_window_view(windows.reward, windows.reward.shape[1] - states + 1, axis=1),
        steps=remaining.clip(0, horizon),
        bootstrap=np.where(terminated & (remaining <= horizon), 0, bootstrap),
        discount=discount,
    )
    acted = remaining > 0
    return Targets(windows.reward[:, : states - 1], value, acted, known=acted | terminated)
