"""Batched Monte Carlo tree search, for any model that can say what an action leads to."""

from deadreckon.search.base import Found, Root, Step
from deadreckon.search.drawing import draw
from deadreckon.search.on_device import FoundOnDevice, gumbel_on_device, puct_on_device
from deadreckon.search.policies import gumbel, puct
from deadreckon.search.reuse import Subtrees

__all__ = [
    "Found",
    "FoundOnDevice",
    "Root",
    "Step",
    "Subtrees",
    "draw",
    "gumbel",
    "gumbel_on_device",
    "puct",
    "puct_on_device",
]
