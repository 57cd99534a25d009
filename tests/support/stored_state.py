"""Checkpoints as flat tables of leaves, to compare what a release stored with what is restored."""

import collections
import re
from collections.abc import Mapping

import numpy as np
import torch

from deadreckon.run.checkpoints import Checkpoints

from support.equal import assert_same

RENAMED: dict[str, str] = {}
"""Patterns for the start of a stored leaf's path, with what stands there today.

For example, `r"networks/project\\.": "networks/projector."`.
"""

DROPPED = {
    "(record/data|data/digest)$": "config.json has the fingerprint of the data",
    r"updater/schedule/(?!last_epoch)": "the rest of a schedule follows from the config",
}
"""Patterns for the start of the paths that are no longer kept, each with the reason."""

# These describe the machine, the release and the time of a save, and so are meant to differ.
_OF_THE_LAUNCH = r"\(run\)/(conditions|inexact|place|metrics/seconds)\b"


def read_checkpoint(run):
    """The newest one's step, and its leaves by path, such as "policy/layers.0.weight"."""
    checkpoint = Checkpoints(run, keep=None).load()
    return checkpoint.step, dict(_leaves(checkpoint.states, ()))


def as_of_today(stored):
    """The stored leaves that must be kept, under the paths that they have now."""
    kept = {}
    for path, leaf in stored.items():
        if not any(re.match(pattern, path) for pattern in (_OF_THE_LAUNCH, *DROPPED)):
            assert _renamed(path) not in kept, f"two leaves are renamed to {_renamed(path)}"
            kept[_renamed(path)] = leaf
    return kept


def differing(stored, now):
    """The paths of the stored leaves that `now` lacks, or holds another value for."""
    return [path for path, leaf in stored.items() if path not in now or not _same(leaf, now[path])]


def _leaves(state, path):
    if isinstance(state, Mapping | list | tuple | collections.deque) and state:
        for key, inner in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from _leaves(inner, (*path, str(key)))
    else:
        # Replay's arrays map their files, which the next save removes.
        yield "/".join(path), state.copy() if isinstance(state, np.ndarray) else state


def _renamed(path):
    for pattern, replacement in RENAMED.items():
        if found := re.match(pattern, path):
            return found.expand(replacement) + path[found.end() :]
    return path


def _same(stored, now):
    if isinstance(stored, int | float) and isinstance(now, torch.Tensor) and now.ndim == 0:
        # A rate or a counter may have become a tensor, which holds a float to its own precision.
        if not now.is_floating_point():
            return now.item() == stored
        stored = torch.tensor(stored, dtype=now.dtype)
    try:
        assert_same(stored, now)
    except AssertionError:
        return False
    return True
