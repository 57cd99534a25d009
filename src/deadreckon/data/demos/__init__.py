"""Demonstrations in the formats that people have, behind one lazy interface.

demos = read("libero_spatial/")
windows = Windows(demos, {"agentview_rgb": [-1, 0], "action": range(8)})
batches = Batches(windows, batch_size=64, workers=4)
"""

from deadreckon.data.demos.episodes import Demonstrations, Episode, Field
from deadreckon.data.demos.formats import read
from deadreckon.data.demos.normalising import Normaliser
from deadreckon.data.demos.windows import Window, Windows, resize
from deadreckon.data.demos.writing import write

__all__ = [
    "Demonstrations",
    "Episode",
    "Field",
    "Normaliser",
    "Window",
    "Windows",
    "read",
    "resize",
    "write",
]
