"""What a search takes and gives. B is the number of roots, and A the number of actions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Root(NamedTuple):
    """Where the search starts. Arrays are NumPy or torch, on any device."""

    prior_logits: Any  # [B, A]
    value: Any  # [B], for the player to move.
    state: Any  # Arrays [B, ...], alone or in a tuple or dict. Or a list of B objects.
    actions: Any = None  # [B, A, ...]: sampled actions, which `step` then gets instead of indices.


class Step(NamedTuple):
    """What an action leads to."""

    reward: Any  # [B], for the player who moved.
    discount: Any  # [B], or one number. 0 ends the episode; below 0, the other player is to move.
    prior_logits: Any  # [B, A]
    value: Any  # [B], for the player to move next.
    state: Any  # Like the root's.
    legal: Any = None  # [B, A]
    chance: Any = None  # [B]: whether chance moves next, with `prior_logits` as its odds.
    actions: Any = None  # [B, A, ...], if the root has them.


StepFunction = Callable[[Any, Any], Step]
"""(state, action) -> Step. Actions are int64 [B], in torch if the root is, on its device."""


class Found(NamedTuple):
    """The result of a search, in NumPy."""

    action: np.ndarray  # [B], never illegal. With sampled actions, the chosen ones: [B, ...].
    policy: np.ndarray  # [B, A]: the improved policy, to train the prior towards.
    visits: np.ndarray  # [B, A]
    value: np.ndarray  # [B]: the mean of the root's own value and every simulation's return.
    q: np.ndarray  # [B, A]: each action's value, or 0 where it has no visit.
    tree: Any
