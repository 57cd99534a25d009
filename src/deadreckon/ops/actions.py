"""Choosing actions from visit counts, and measuring the choice. Entropies are in nats."""

import math
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import ArrayLike

from deadreckon.arrays import host
from deadreckon.errors import InputError


def select_action(
    visits: ArrayLike,
    temperature: float,
    rng: np.random.Generator | None = None,
    *,
    legal: ArrayLike | None = None,
) -> tuple[Any, Any]:
    """Draw an action with probability proportional to visits ** (1 / temperature).

    `visits` and `legal` are [..., A]. Temperature 0 takes the first of the most visited, and
    needs no `rng`. Where no legal action has a visit, all legal ones count as equal.

    Returns the action and the entropy of the distribution that it came from, each [...].
    """
    counts = host(visits).astype(np.float64)
    if counts.ndim == 0 or not np.all(np.isfinite(counts) & (counts >= 0)):
        raise InputError("Visits must be an array of finite counts, none negative.")
    if not temperature >= 0:
        raise InputError(f"The temperature must be 0 or more, not {temperature}.")
    allowed = np.broadcast_to(True if legal is None else host(legal).astype(bool), counts.shape)
    if not allowed.any(-1).all():
        raise InputError("There is no legal action to select.")
    counts = counts * allowed
    unvisited = ~counts.any(-1, keepdims=True)
    counts = np.where(unvisited, allowed, counts)
    if temperature == 0:
        best = np.arange(counts.shape[-1]) == counts.argmax(-1, keepdims=True)
        weights = np.where(unvisited & (rng is not None), counts, best)
    elif rng is None:
        raise InputError("Selecting at a temperature above 0 needs rng, a NumPy Generator.")
    else:
        # Relative to the largest count, no power can overflow.
        weights = (counts / counts.max(-1, keepdims=True)) ** (1 / temperature) * (counts > 0)
    cumulative = weights.cumsum(-1)
    total = cumulative[..., -1:]
    point = total * (0.0 if rng is None else rng.random(total.shape))
    action, spread = (cumulative > point).argmax(-1), entropy(weights)
    return (int(action), float(spread)) if counts.ndim == 1 else (action, spread)


@overload
def entropy(probabilities: torch.Tensor) -> torch.Tensor: ...
@overload
def entropy(probabilities: np.ndarray | Sequence[float]) -> np.ndarray: ...
def entropy(probabilities: ArrayLike) -> torch.Tensor | np.ndarray:
    """The entropy of probabilities or counts [..., A], as [...]. Its gradient stays finite."""
    if isinstance(probabilities, torch.Tensor):
        probabilities = probabilities / probabilities.sum(-1, keepdim=True)
        logs = torch.where(probabilities > 0, probabilities, 1).log()
        return 0.0 - (probabilities * logs).sum(-1)
    array = np.divide(probabilities, np.sum(probabilities, -1, keepdims=True))
    return 0.0 - (array * np.log(np.where(array > 0, array, 1))).sum(-1)


def max_entropy(actions: int) -> float:
    """The entropy of a uniform choice among `actions`."""
    if actions < 1:
        raise InputError(f"There must be at least one action, not {actions}.")
    return math.log(actions)


def pad_actions(
    actions: Sequence[ArrayLike], width: int | None = None, fill: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Pad B lists of sampled actions, each [K, ...] with its own K, to [B, width, ...].

    Returns that array and the true lengths [B]. `width` defaults to the longest list's.
    """
    arrays = [host(row) for row in actions]
    lengths = np.array([len(row) for row in arrays], dtype=np.int64)
    filled = [row for row in arrays if len(row)] or [np.zeros(0, np.int64)]
    if len(shapes := {row.shape[1:] for row in filled}) > 1:
        raise InputError(f"The actions have different shapes: {sorted(shapes)}.")
    longest = int(lengths.max(initial=0))
    if width is not None and width < longest:
        raise InputError(f"A list holds {longest} actions, more than the width of {width}.")
    shape = (len(arrays), longest if width is None else width, *filled[0].shape[1:])
    padded = np.full(shape, fill, np.result_type(*{row.dtype for row in filled}, fill))
    for target, row in zip(padded, arrays, strict=True):
        if len(row):
            target[: len(row)] = row
    return padded, lengths
