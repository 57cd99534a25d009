"""Videos of people following procedures: their steps, their features, and windows to plan over."""

from deadreckon.data.procedures.layouts import describe, read, recognises
from deadreckon.data.procedures.videos import Procedures, Step, Video
from deadreckon.data.procedures.windows import PlanWindows, plans_of, windows_of

__all__ = [
    "PlanWindows",
    "Procedures",
    "Step",
    "Video",
    "describe",
    "plans_of",
    "read",
    "recognises",
    "windows_of",
]
