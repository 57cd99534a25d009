"""How close predictions are to their targets."""

import torch
from numpy.typing import ArrayLike
from torch.nn import functional

from deadreckon.errors import InputError


def negative_cosine(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Minus the cosine of the angle between vectors [..., D], as [...]. 0 for a zero vector."""
    eps = 1e-8 if a.dtype != torch.float16 else 1e-4
    a, b = functional.normalize(a, dim=-1, eps=eps), functional.normalize(b, dim=-1, eps=eps)
    return -(a * b).sum(-1)


def top_k_accuracy(scores: ArrayLike, labels: ArrayLike, k: int = 1) -> float:
    """The share of items whose label is among the `k` highest of their scores [..., C].

    Labels are indices [...] or one-hot [..., C]. Ties go to the lower index, as in argmax, so an
    item's result does not depend on its batch, and constant scores get no free hits.
    """
    scores = torch.as_tensor(scores).detach()
    labels = torch.as_tensor(labels, device=scores.device)
    if labels.shape == scores.shape:
        labels = labels.float().argmax(-1)
    if labels.shape != scores.shape[:-1] or labels.numel() == 0:
        raise InputError(
            f"Labels of shape {tuple(labels.shape)} do not give one label to each of some scores "
            f"of shape {tuple(scores.shape)}."
        )
    classes = torch.arange(scores.shape[-1], device=scores.device)
    if k < 1 or labels.min() < 0 or labels.max() >= len(classes):
        raise InputError(f"k must be at least 1, and labels from 0 to {len(classes) - 1}.")
    index = labels.long().unsqueeze(-1)
    own = scores.gather(-1, index)
    ahead = (scores > own) | ((scores == own) & (classes < index))
    hits = (ahead.sum(-1) < k) & ~scores.isnan().any(-1)
    return int(hits.sum()) / hits.numel()
