"""The public import path of `deadreckon.config.recipe`."""

from deadreckon.config.recipe import Recipe, lazy

__all__ = ["Recipe", "lazy"]
