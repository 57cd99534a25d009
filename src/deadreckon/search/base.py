"""What a search takes and gives. B is the number of roots, and A the number of actions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from deadreckon.runtime.nested import Array, Nested
from deadreckon.search.tree import Tree


class Root(NamedTuple):
    """Where the search starts. Arrays are NumPy or torch, on any device."""

    prior_logits: Array  # [B, A]
    value: Array  # [B], for the player to move.
    state: Nested  # Arrays [B, ...], alone or in a tuple or dict. Or a list of B objects.
    actions: Array | None = None  # [B, A, ...]: sampled actions, which `step` gets, not indices.


class Step(NamedTuple):
    """What an action leads to."""

    reward: Array  # [B], for the player who moved.
    discount: Array | float  # [B] or a number. 0 ends the episode; below 0, the other player moves.
    prior_logits: Array  # [B, A]
    value: Array  # [B], for the player to move next.
    state: Nested  # Like the root's.
    legal: Array | None = None  # [B, A]
    chance: Array | None = None  # [B]: whether chance moves next, with `prior_logits` as its odds.
    actions: Array | None = None  # [B, A, ...], if the root has them.


StepFunction = Callable[[Nested, Any], Step]
"""(state, action) -> Step. Actions are int64 [B], in torch if the root is, on its device."""


class Found(NamedTuple):
    """The result of a search, in NumPy."""

    action: np.ndarray  # [B], never illegal. With sampled actions, the chosen ones: [B, ...].
    policy: np.ndarray  # [B, A]: the improved policy, to train the prior towards.
    visits: np.ndarray  # [B, A]
    value: np.ndarray  # [B]: the mean of the root's own value and every simulation's return.
    q: np.ndarray  # [B, A]: each action's value, or 0 where it has no visit.
    tree: Tree
