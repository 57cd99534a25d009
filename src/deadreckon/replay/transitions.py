"""Windows of replay as n-step transitions."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from deadreckon.ops.sequences import discount_powers
from deadreckon.replay.source import ReplaySource, Window
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested


class Transitions(NamedTuple):
    """The target for an action is `reward + discount * value(next_observation)`."""

    observation: Nested  # [B, stack, ...]
    action: Tensor  # [B, ...]
    reward: Tensor  # [B], discounted and summed over the n steps.
    discount: Tensor  # [B]: 0 after termination, but not after truncation.
    next_observation: Nested  # [B, stack, ...], after the n steps.
    weight: Tensor  # [B]: the correction for prioritised replay.
    next_illegal: Tensor | None = None  # [B, actions], if they are discrete.


def n_step_transitions(
    source: ReplaySource, window: Window, discount: float, stack: int = 1
) -> Transitions:
    """Each window as one transition, from its first state to its last."""
    powers = discount_powers(discount, window.reward.shape[1] + 1, source.device)
    if (illegal := window.extras.get("next_illegal")) is not None:
        last = (window.length - 1).view(-1, 1, 1).expand(-1, 1, illegal.shape[2])
        illegal = illegal.gather(1, last)[:, 0]

    def observations(rows: Tensor) -> Nested:
        seen = source.observations(rows, stack)
        if window.goal is None:
            return seen
        goal = nested.take(window.goal, np.s_[:, None])
        return seen | {"desired_goal": nested.where(window.relabelled, goal, seen["desired_goal"])}

    return Transitions(
        observation=observations(window.rows[:, 0]),
        action=window.action[:, 0],
        reward=window.reward @ powers[:-1],  # Rewards are 0 past a window's end.
        discount=powers[window.length].masked_fill_(window.terminated, 0),
        next_observation=observations(window.rows[:, -1]),
        weight=window.weight,
        next_illegal=illegal,
    )
