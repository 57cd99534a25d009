"""Tensor maths that agents share: one equation a function, batched, inputs left unchanged."""

from deadreckon.ops.actions import entropy, max_entropy, pad_actions, select_action
from deadreckon.ops.measures import negative_cosine, top_k_accuracy
from deadreckon.ops.sequences import generalised_advantages, n_step_returns, stack_observations
from deadreckon.ops.support import Support, scale_value, unscale_value

__all__ = [
    "Support",
    "entropy",
    "generalised_advantages",
    "max_entropy",
    "n_step_returns",
    "negative_cosine",
    "pad_actions",
    "scale_value",
    "select_action",
    "stack_observations",
    "top_k_accuracy",
    "unscale_value",
]
