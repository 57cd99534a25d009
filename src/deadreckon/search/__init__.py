"""Batched Monte Carlo tree search, for any model that can say what an action leads to."""

from deadreckon.search.base import Found, Root, Step
from deadreckon.search.drawing import draw
from deadreckon.search.policies import gumbel, puct
from deadreckon.search.reuse import Subtrees

__all__ = ["Found", "Root", "Step", "Subtrees", "draw", "gumbel", "puct"]
