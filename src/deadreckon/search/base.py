"""What a search takes and gives. B is the number of roots, and A the number of actions."""

from collections.abc import Callable
from typing import Any, NamedTuple

from deadreckon.runtime.nested import Array, Nested, to_numpy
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
    """The result of a search: in NumPy, or with `on_device` in tensors."""

    action: Any  # [B], never illegal. With sampled actions, the chosen ones: [B, ...].
    policy: Any  # [B, A]: the improved policy, to train the prior towards.
    visits: Any  # [B, A]
    value: Any  # [B]: the mean of the root's own value and every simulation's return.
    q: Any  # [B, A]: each action's value, or 0 where it has no visit.
    tree: Any  # A `Tree`, or a `DeviceTree`.

    def on_host(self) -> "Found":
        """The same in NumPy. This waits for a search on the device, and raises what it could not.

        Until then, a root for which the model's output was wrong has a `value` of NaN.
        """
        if isinstance(self.tree, Tree):
            return self
        return Found(*to_numpy(self[:-1]), tree=self.tree.on_host())  # type: ignore[misc]
