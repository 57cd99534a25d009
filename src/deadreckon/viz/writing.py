"""Image and video files."""

import math
from fractions import Fraction
from pathlib import Path
from typing import SupportsFloat

import numpy as np
import PIL.Image
from numpy.typing import ArrayLike

from deadreckon import files
from deadreckon.errors import InputError
from deadreckon.viz.frames import as_array, to_rgb


def write_image(path: files.PathLike, pixels: ArrayLike) -> None:
    """Write one picture, in the format that the suffix names."""
    kind = PIL.Image.registered_extensions().get(Path(path).suffix.lower())
    if kind is None:
        raise InputError(f"Cannot tell the image format of {path}. End it in .png or .jpg.")
    image = PIL.Image.fromarray(to_rgb(as_array(pixels)[None])[0])
    with files.replacing(path) as scratch:
        image.save(scratch, kind)


def check_video_path(path: files.PathLike) -> None:
    if Path(path).suffix.lower() not in (".mp4", ".gif"):
        raise InputError(f"Cannot write a video to {path}. End its name in .mp4 or .gif.")


def write_video(path: files.PathLike, frames: ArrayLike, fps: SupportsFloat = 30) -> None:
    """Write a clip as an H.264 MP4 that browsers play, or as a GIF, by the suffix."""
    check_video_path(path)
    if not 0 < (fps := float(fps)) < math.inf:
        raise InputError(f"A video needs a finite rate above 0 frames a second, not {fps}.")
    clip = to_rgb(frames)
    with files.replacing(path) as scratch:
        if Path(path).suffix.lower() == ".mp4":
            _write_mp4(scratch, clip, fps)
        else:
            first, *rest = (PIL.Image.fromarray(frame) for frame in clip)
            delay = max(20, round(1000 / fps))  # Browsers play anything faster at a crawl.
            first.save(scratch, "GIF", save_all=True, append_images=rest, duration=delay, loop=0)


def _write_mp4(path: Path, clip: np.ndarray, fps: float) -> None:
    import av

    # Browsers play only 4:2:0 colour, which needs even sizes.
    padding = (0, clip.shape[1] % 2), (0, clip.shape[2] % 2), (0, 0)
    with av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        rate = Fraction(fps).limit_denominator(1001)
        options = {"preset": "veryfast", "crf": "20", "threads": "1"}
        stream = container.add_stream("libx264", rate=rate, options=options)
        stream.height, stream.width = (size + size % 2 for size in clip.shape[1:3])
        stream.pix_fmt = "yuv420p"
        for frame in clip:
            even = np.ascontiguousarray(np.pad(frame, padding, mode="edge"))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, format="rgb24")))
        container.mux(stream.encode())
