"""Splitting a data set so that the parts share nothing."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from deadreckon.data.batches import count_items
from deadreckon.errors import InputError
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.seeds import generator


def split(
    items: int | Nested,
    fractions: Sequence[float],
    *,
    seed: int = 0,
    groups: ArrayLike | None = None,
) -> list[np.ndarray]:
    """Sorted indices into `items`, one array for each fraction. The same call, the same split.

    `items` is their number, or anything that `Batches` takes. With `groups`, a label for each item
    such as its episode or video, whole groups are dealt out and the fractions count groups.
    No part with a fraction above 0 is left empty.
    """
    count = int(items) if isinstance(items, int | np.integer) else count_items(items)
    shares = np.asarray(fractions, dtype=np.float64)
    if shares.ndim != 1 or (shares < 0).any() or not math.isclose(shares.sum(), 1, abs_tol=1e-6):
        raise InputError(f"The fractions must add up to 1, none negative. Got {fractions}.")
    labels = np.arange(count) if groups is None else np.asarray(groups)
    if len(labels) != count:
        raise InputError(f"There are {count} items, but {len(labels)} group labels.")
    names, group_of = np.unique(labels, axis=0 if labels.ndim > 1 else None, return_inverse=True)
    if len(names) < np.count_nonzero(shares):
        unit = "items" if groups is None else "groups"
        raise InputError(f"Cannot split {len(names)} {unit} into {len(shares)} parts.")
    sizes = np.diff((shares.cumsum() * len(names)).round().astype(int), prepend=0)
    for starved in np.flatnonzero((sizes == 0) & (shares > 0)):
        sizes[sizes.argmax()] -= 1
        sizes[starved] += 1
    part_of = generator(seed, "split").permutation(np.repeat(np.arange(len(sizes)), sizes))
    return [np.flatnonzero(part_of[group_of.ravel()] == part) for part in range(len(sizes))]
