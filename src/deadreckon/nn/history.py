"""Frame stacking as a policy's carry, so that environments and replay hold single frames."""

import torch
from torch import Tensor

from deadreckon.runtime import nested
from deadreckon.runtime.nested import Array, Nested


def recent_observations(observation: Nested, first: Array, earlier: Nested, stack: int) -> Nested:
    """The last `stack` observations of each episode, oldest first: [B, stack, ...].

    `earlier` is the result of the call before, or None. An episode's `first` observation repeats to
    fill the stack, as in `Replay.observations`. Arrays give arrays, and tensors give tensors.
    """
    if stack == 1:
        return nested.apply(_alone, observation)
    if not isinstance(first, Tensor):
        tensors = nested.to_device((observation, first, earlier), "cpu")
        return nested.to_numpy(recent_observations(*tensors, stack))  # type: ignore[call-arg]

    def extend(newest: Tensor, before: Tensor | None = None) -> Tensor:
        repeated = torch.stack([newest] * stack, 1)
        if before is None:
            return repeated
        return nested.where(first, repeated, followed_by(before, newest, axis=1))

    return nested.apply(extend, observation, *([] if earlier is None else [earlier]))


def followed_by(frames: Nested, newest: Nested, axis: int) -> Nested:
    """The stacks one step later. `axis` is that of the stack, which `newest` lacks."""

    def shifted(stack: Tensor, frame: Tensor) -> Tensor:
        kept = stack.narrow(axis, 1, stack.shape[axis] - 1)
        return torch.cat([kept, frame.unsqueeze(axis)], axis)

    return nested.apply(shifted, frames, newest)


def _alone(observation: Array) -> Array:
    return observation.unsqueeze(1) if isinstance(observation, Tensor) else observation[:, None]
