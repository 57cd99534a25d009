"""Video files as the columns of episodes, decoded on demand."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deadreckon.data.decoding import Converter, Decoder, MissingFrame, is_deep, open_video
from deadreckon.data.demos import limits
from deadreckon.data.demos.episodes import Demonstrations, Episode, Field, fault, reading

SUFFIXES = (".mp4", ".m4v", ".mkv", ".webm", ".mov", ".avi")

_EXACT = 1e-6  # Seconds, for times that were taken from the file itself.


@dataclass(frozen=True, slots=True, eq=False)
class Frames:
    """A stretch of a video, with step N at `times[N]` or else at `start + N / fps` seconds.

    The file is opened for each read, which leaves nothing for a fork. A uint16 field holds a
    depth video's codes.
    """

    file: Path
    field: Field
    fps: float
    start: float = 0.0
    times: np.ndarray | None = None

    def read(self, steps: np.ndarray) -> np.ndarray:
        try:
            return self._decode(steps, skips=True)
        except MissingFrame:  # Some files mark frames as key frames that need earlier ones.
            return self._decode(steps, skips=False)

    def _decode(self, steps: np.ndarray, skips: bool) -> np.ndarray:
        # Stored times are rounded, so an even step takes the frame within half a period of it.
        times, slack = self.start + steps / self.fps, 0.5 / self.fps
        if self.times is not None:
            if (beyond := steps[steps >= len(self.times)]).size:
                raise ValueError(f"the video ends before step {beyond[0]}")
            times, slack = self.times[steps], _EXACT
        pictures, done = np.empty((len(steps), *self.field.shape), self.field.dtype), 0
        convert = Converter(is_depth=self.field.dtype != "uint8")
        with open_video(self.file) as (container, stream):
            try:
                for frame in Decoder(container, stream, skips).frames(times, slack):
                    pictures[done] = convert(frame, self.field.shape)
                    done += 1
            except MissingFrame as error:
                raise MissingFrame(f"the video {error} step {steps[done]}") from None
        return pictures


def frame_field(file: Path, episode: str, camera: str, is_depth: bool = False) -> Field:
    """The frames' true form, which metadata does not always give.

    Grey of over 8 bits is depth, and so is the brightness of such colour if `is_depth` says so.
    """
    with reading(file, episode, camera), open_video(file) as (container, stream):
        frame = Decoder(container, stream).first()
        size = Converter().size(frame)
        if is_deep(frame) and (is_depth or len(frame.format.components) == 1):
            return Field((*size, 1), "uint16")
        return Field((*size, 3), "uint8")


def timeline(file: Path) -> np.ndarray:
    """The time of every frame. It reads the whole file."""
    with open_video(file) as (container, stream):
        return Decoder(container, stream).timeline()


def even_count(file: Path, fps: float) -> int | None:
    """How many frames there are, if the header alone shows that they come evenly at `fps`."""
    with open_video(file, header_only=True) as (container, stream):
        count, rate = stream.frames, stream.average_rate
        # AVI's header also counts the frames that a recorder dropped.
        if container.format.name == "avi" or not (count and rate and rate == stream.base_rate):
            return None
        seconds = count / rate, (stream.duration or 0) * (stream.time_base or 0)
        return count if all(abs(each * fps - count) < 0.25 for each in seconds) else None


def on_show(stamps: np.ndarray, times: np.ndarray, fps: float) -> np.ndarray:
    """For each time the nearest stamp or, with none in half a period, the one still on show."""
    before = np.maximum(np.searchsorted(stamps, times, side="right") - 1, 0)
    earlier, later = stamps[before], stamps[np.minimum(before + 1, len(stamps) - 1)]
    return np.where(later - times < np.minimum(times - earlier, 0.5 / fps), later, earlier)


def read_videos(source: Path, paths: Sequence[Path]) -> Demonstrations:
    """Each file as an episode with one camera, "video", and no actions."""
    return Demonstrations("videos", [_episode(source, path) for path in paths])


def _episode(source: Path, path: Path) -> Episode:
    field = frame_field(path, path.name, "video")
    with reading(path, path.name, "video"), open_video(path) as (container, stream):
        fps = limits.frame_rate(stream.average_rate or stream.guessed_rate)
        stamps = Decoder(container, stream).timeline()
        if not (fps and len(stamps)):
            raise ValueError("its frames have no timestamps")
    length = round((stamps[-1] - stamps[0]) * fps) + 1
    if length > limits.MOST_STEPS:
        raise fault(path, path.name, "video", f"claims {length} steps: too large")
    if length != len(stamps):  # Steps are even in time, so a stall repeats a frame.
        stamps = on_show(stamps, stamps[0] + np.arange(length) / fps, fps)
    frames = Frames(path, field, fps, times=stamps)
    return Episode(source, path.name, length, {"video": frames}, fps=fps)
