"""Frames of video files, decoded on demand."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from deadreckon.data.demos.episodes import Demonstrations, Episode, Field, reading

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video import VideoStream

T = TypeVar("T")

SUFFIXES = (".mp4", ".mkv", ".webm", ".mov", ".avi")


@dataclass(frozen=True, slots=True)
class Frames:
    """A stretch of a video, with step N at `start + N / fps` seconds.

    The file is opened for each read, which costs a millisecond and leaves nothing for a fork.
    """

    file: Path
    field: Field
    fps: float
    start: float = 0.0

    def read(self, steps: np.ndarray) -> np.ndarray:
        from av.video.reformatter import VideoReformatter

        # PyAV's shared converter has threads, which a forked worker would wait on for ever.
        converter, (height, width, _) = VideoReformatter(), self.field.shape
        frames, done = np.empty((len(steps), height, width, 3), np.uint8), 0
        # Stored times are rounded, so a step takes the frame within half a period of it.
        earliest = self.start + (steps - 0.5) / self.fps
        with open_video(self.file) as (container, stream):
            origin, unit = stream.start_time or 0, float(_known(stream.time_base))
            if earliest[0] > 0:
                container.seek(origin + int((earliest[0] + 0.5 / self.fps) / unit), stream=stream)
            for frame in container.decode(stream):
                while (_known(frame.pts) - origin) * unit > earliest[done]:
                    picture = converter.reformat(frame, width, height, "rgb24", threads=1)
                    frames[done] = picture.to_ndarray()
                    done += 1
                    if done == len(steps):
                        return frames
        raise ValueError(f"the video ends before step {steps[done]}")


def frame_field(file: Path, episode: str, camera: str) -> Field:
    """The frames' true size, which metadata does not always give."""
    with reading(file, episode, camera), open_video(file) as (_, stream):
        return Field((stream.height, stream.width, 3), "uint8")


def read_videos(source: Path, paths: Sequence[Path]) -> Demonstrations:
    """Each file as an episode with one camera, "video", and no actions."""
    episodes = []
    for path in paths:
        with reading(path, path.name, "video"), open_video(path) as (container, stream):
            fps = float(_known(stream.average_rate or stream.guessed_rate))
            times = [packet.pts for packet in container.demux(stream) if packet.pts is not None]
            ticks = _known(max(times, default=None)) - (stream.start_time or 0)
            length = round(ticks * _known(stream.time_base) * fps) + 1
            field = Field((stream.height, stream.width, 3), "uint8")
        episodes.append(
            Episode(source, path.name, length, {"video": Frames(path, field, fps)}, fps=fps)
        )
    return Demonstrations("videos", episodes)


def _known(timing: T | None) -> T:
    if timing is None:
        raise ValueError("its frames have no timestamps")
    return timing


@contextlib.contextmanager
def open_video(path: Path) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    import av

    try:
        # From a file object and with no protocol allowed, so that a playlist can fetch nothing.
        with (
            path.open("rb") as file,
            av.open(file, "r", options={"protocol_whitelist": "none"}) as container,
        ):
            if not container.streams.video:
                raise ValueError("it has no video stream")
            if container.streams.video[0].codec_context is None:
                raise ValueError("its codec is unknown")
            container.streams.video[0].thread_count = 1
            yield container, container.streams.video[0]
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error
