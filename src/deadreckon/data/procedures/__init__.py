"""Videos of people following procedures: their steps, their features, and windows to plan over."""

from deadreckon.data.procedures.layouts import describe, read, recognises
from deadreckon.data.procedures.videos import LabelledVideo, Procedures, Segment
from deadreckon.data.procedures.windows import PlanWindows, plans_of, windows_of

__all__ = [
    "LabelledVideo",
    "PlanWindows",
    "Procedures",
    "Segment",
    "describe",
    "plans_of",
    "read",
    "recognises",
    "windows_of",
]
