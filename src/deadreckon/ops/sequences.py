"""Targets made from consecutive steps."""

import functools
from typing import Any, TypeVar

import numpy as np
import torch

from deadreckon.errors import InputError

Frames = TypeVar("Frames", np.ndarray, torch.Tensor)


def n_step_returns(
    rewards: np.ndarray, steps: np.ndarray, bootstrap: np.ndarray, discount: float
) -> np.ndarray:
    """The discounted sum of the first `steps` rewards, plus the discounted value after them.

    Args:
        rewards: [..., N]. Those past `steps` are ignored.
        steps: [...], at most N: fewer where the episode, or what is known of it, ends.
        bootstrap: [...], the value of the state reached. That is 0 after termination, but not
            after truncation, where the episode could have gone on.
    """
    ahead = np.arange(rewards.shape[-1])
    counted = np.where(ahead < steps[..., None], rewards, 0)
    returns = counted @ discount**ahead + discount**steps * bootstrap
    return returns.astype(np.float32)


def generalised_advantages(
    rewards: Frames,
    values: Frames,
    next_values: Frames,
    terminated: Frames,
    truncated: Frames,
    discount: float,
    gae_lambda: float,
) -> Frames:
    """GAE (Schulman et al., 2016): each step's TD error, plus the later ones of its episode.

    Every array or tensor is [T, ...], in the order of time, and may hold several episodes. Add
    `values` to the result for the lambda-returns.

    Args:
        next_values: The value of the state that each step led to. Where an episode ended, that is
            its last state, and not the first of the next. It counts after truncation, where the
            episode could have gone on, but not after termination.
    """
    given = rewards, values, next_values, terminated, truncated
    shapes = [tuple(np.shape(each)) for each in given]
    if len(set(shapes)) > 1 or not shapes[0]:
        raise InputError(f"GAE needs five arrays of one shape [T, ...], and got {shapes}.")
    if not isinstance(rewards, torch.Tensor):
        tensors: Any = (torch.tensor(np.asarray(each, np.float64)) for each in given)
        return generalised_advantages(*tensors, discount, gae_lambda).float().numpy()  # type: ignore[call-arg]
    ended, cut = torch.as_tensor(terminated).bool(), torch.as_tensor(truncated).bool()
    errors: Any = rewards + discount * torch.as_tensor(next_values).masked_fill(ended, 0) - values
    decays = (~(ended | cut)).to(errors.dtype) * (discount * gae_lambda)
    steps, decay = [*errors.unbind()], decays.unbind()
    for step in reversed(range(len(steps) - 1)):
        steps[step] = steps[step].addcmul(decay[step], steps[step + 1])
    return torch.stack(steps) if steps else errors


@functools.cache
def discount_powers(discount: float, count: int, device: torch.device) -> torch.Tensor:
    """1, discount, discount ** 2 and so on, on `device`. The result is shared: do not change it."""
    with torch.inference_mode(False):
        base = torch.full((count,), discount, dtype=torch.float32, device=device)
        return base ** torch.arange(count, device=device)


def stack_observations(frames: Frames, stack: int) -> tuple[Frames, Frames]:
    """Cut consecutive frames [B, stack + K, C, ...] into overlapping stacks, oldest first.

    Frames are vectors or channel-first images, in NumPy or torch; a stack joins them along C.
    Returns the root's stack [B, stack * C, ...] and the stack after each of K unrolled steps
    [B, K, stack * C, ...], which is that step's consistency target.
    """
    if frames.ndim < 3 or not 1 <= stack <= frames.shape[1]:
        raise InputError(
            f"Cannot stack {stack} frames from shape {tuple(frames.shape)}: "
            "expected [batch, stack + unroll, channels, ...]."
        )
    batch, length, channels, *rest = frames.shape
    windows = np.arange(length - stack + 1)[:, None] + np.arange(stack)
    stacks = frames[:, windows].reshape(batch, len(windows), stack * channels, *rest)
    return stacks[:, 0], stacks[:, 1:]
