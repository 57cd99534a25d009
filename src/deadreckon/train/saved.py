"""The public import path of `deadreckon.policy.saved`."""

from deadreckon.policy.saved import SavedPolicy

__all__ = ["SavedPolicy"]
