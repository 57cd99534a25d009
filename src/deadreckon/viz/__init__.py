"""Videos, images and diagnostic plots. Nothing here touches pyplot's global state."""

from deadreckon.viz.diagnostics import (
    argmax_agreement,
    argmax_histogram,
    mean_softmax,
    top_k_curve,
)
from deadreckon.viz.frames import video_grid
from deadreckon.viz.writing import write_image, write_video

__all__ = [
    "argmax_agreement",
    "argmax_histogram",
    "mean_softmax",
    "top_k_curve",
    "video_grid",
    "write_image",
    "write_video",
]
