"""Reading video: the frames at given times, upright, with as few others decoded as possible.

Times are seconds from the video's first frame.
"""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.container import InputContainer
    from av.video import VideoStream

_FAR = 30  # Seconds. Across a longer gap, a seek is cheaper than reading the packets in between.


class MissingFrame(ValueError):
    """No frame came out of the decoder at a time that was asked for."""


@contextlib.contextmanager
def open_video(
    path: Path, header_only: bool = False
) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    """`header_only` saves the decoding with which FFmpeg probes a file, for a third of the cost."""
    import av

    # From a file object and with no protocol allowed, so that a playlist can fetch nothing.
    # As one of `options`, that would crash PyAV 15 on a file whose header lists no streams.
    alone, options = {"protocol_whitelist": "none"}, {"skip_frame": "all"} if header_only else {}
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", options=options, container_options=alone) as container,
        ):
            if not container.streams.video:
                raise ValueError("it has no video stream")
            if container.streams.video[0].codec_context is None:
                raise ValueError("its codec is unknown")
            container.streams.video[0].thread_count = 1
            yield container, container.streams.video[0]
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error


class Decoder:
    """Frames at rising times. It passes over every group of pictures that holds none of them.

    With `skips=False` it decodes every frame from the first, which any codec can do.
    """

    _newest: float  # The latest time among the packets read.
    _drained: bool

    def __init__(
        self, container: "InputContainer", stream: "VideoStream", skips: bool = True
    ) -> None:
        self._container, self._stream = container, stream
        if stream.time_base is None:
            raise ValueError("its frames have no timestamps")
        self._tick = float(stream.time_base)
        # AVI stamps packets in the order of decoding. With B-frames that is not the order of
        # showing, and only counting from the first frame tells which is which.
        self._is_avi = container.format.name == "avi"
        self._origin = 0 if self._is_avi else stream.start_time or 0
        self._next_pts = self._origin
        self._counts = self._is_avi and bool(stream.codec_context.has_b_frames)
        self._skips = skips and not self._counts
        self._restart(self._demux())

    def __iter__(self) -> Iterator["VideoFrame"]:
        """Every frame from here on. One without a timestamp follows the one before."""
        while self._decoded or self._decode_next():
            if self._decoded:
                frame = self._decoded.popleft()
                frame.pts = self._next_pts if frame.pts is None else frame.pts
                self._next_pts = frame.pts + frame.duration
                yield frame

    def timeline(self) -> np.ndarray:
        """The time of every frame, in the order of showing. It reads the file without decoding."""
        return np.sort([self.time(packet) for packet in self._shown()])

    def duration(self) -> float:
        """From the packets, because a header may lack it or outlive a cut-off file."""
        stamped = (packet for packet in self._shown() if packet.pts is not None)
        if not (spans := [(self.time(packet), self.end(packet)) for packet in stamped]):
            raise ValueError("it has no frames with timestamps")
        return max(spans)[1] - min(spans)[0]

    def time(self, stamped: "Packet | VideoFrame") -> float:
        if stamped.pts is None:
            raise ValueError("its frames have no timestamps")
        return (stamped.pts - self._origin) * self._tick

    def end(self, stamped: "Packet | VideoFrame") -> float:
        return self.time(stamped) + (stamped.duration or 0) * self._tick

    def frames(self, times: np.ndarray, slack: float) -> Iterator["VideoFrame"]:
        """The frame within `slack` of each time."""
        previous = 0.0
        for number, time in enumerate(times.tolist()):
            if self._skips and time - previous > (_FAR if number else slack):
                self._seek(time + slack)
            if self._skips:
                self._read_ahead(time - slack, time + slack)
            while not self._decoded or self.time(self._decoded[0]) < time - slack:
                if self._decoded:
                    self._decoded.popleft()
                elif not self._decode_next():
                    raise MissingFrame("ends before")
            if self.time(self._decoded[0]) > time + slack:
                raise MissingFrame("has no frame for")
            previous = time
            yield self._decoded[0]

    def first(self) -> "VideoFrame":
        if (frame := next(iter(self), None)) is None:
            raise ValueError("none of its frames can be decoded")
        return frame

    def _seek(self, latest: float) -> None:
        """Go to a key frame that is shown by `latest`.

        Containers seek by the time of decoding. In an open group of pictures that can give a key
        frame which is shown after the frame wanted, so this backs off until it is early enough.
        """
        back = 0.0
        while True:
            target = max(0, round((latest - back) / self._tick))
            self._container.seek(self._origin + target, stream=self._stream)
            packets = self._demux()
            head = list(itertools.islice(packets, 1))
            if not target or (head and self._opens_by(head[0], latest)):
                return self._restart(itertools.chain(head, packets))
            back = 2 * back + 0.1

    def _read_ahead(self, earliest: float, latest: float) -> None:
        """Queue packets as far as the frame wanted, and drop those before its key frame."""
        while self._newest < earliest and (packet := next(self._packets, None)) is not None:
            if self._queued and self._opens_by(packet, latest):
                self._queued.clear()
                self._decoded.clear()
                self._stream.codec_context.flush_buffers()
            self._queued.append(packet)
            self._newest = max(self._newest, self.time(packet))

    def _decode_next(self) -> bool:
        """Feed the decoder one packet, or drain it after the last. False once that is done."""
        if self._drained:
            return False
        packet = self._queued.popleft() if self._queued else next(self._packets, None)
        self._drained = packet is None
        if packet is not None:
            self._newest = max(self._newest, self.time(packet))
            if self._counts:
                self._stamps.append(packet.pts)
        for frame in self._stream.codec_context.decode(packet):
            if self._counts and self._stamps:
                frame.pts = self._stamps.popleft()
            self._decoded.append(frame)
        return True

    def _restart(self, packets: Iterator["Packet"]) -> None:
        self._packets, self._newest, self._drained = packets, -math.inf, False
        self._queued: deque[Packet] = deque()
        self._decoded: deque[VideoFrame] = deque()
        self._stamps: deque[int | None] = deque()

    def _demux(self) -> Iterator["Packet"]:
        for packet in self._container.demux(self._stream):
            if self._is_avi:
                packet.pts = packet.dts
            if packet.size:
                yield packet

    def _opens_by(self, packet: "Packet", latest: float) -> bool:
        return packet.is_keyframe and self.time(packet) <= latest

    def _shown(self) -> Iterator["Packet"]:
        return (packet for packet in self._packets if not packet.is_discard)


class Converter:
    """The frames of one video as arrays: RGB bytes, or a depth video's 16-bit codes."""

    def __init__(self, is_depth: bool = False) -> None:
        import av
        from av.video.reformatter import VideoReformatter

        self._is_depth = is_depth
        self._turn: _Turn | None = None
        # PyAV's shared converter has threads, which a forked worker would wait on for ever.
        self._reformatter = VideoReformatter()
        self._options = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}

    def size(self, frame: "VideoFrame", aspect: float = 1.0) -> tuple[int, int]:
        """The upright height and width, if a stored pixel is `aspect` times as wide as high."""
        size = frame.height, round(frame.width * aspect)
        return size[::-1] if self._turn_of(frame).transposes else size

    def __call__(self, frame: "VideoFrame", size: Sequence[int]) -> np.ndarray:
        """[H, W, C], where `size` begins with the upright height and width."""
        transposes, down, across = self._turn_of(frame)
        height, width = size[1::-1] if transposes else size[:2]
        if not self._is_depth:
            rgb = self._reformatter.reformat(frame, width, height, "rgb24", **self._options)
            picture = rgb.to_ndarray()
        elif is_deep(frame) and (frame.height, frame.width) == (height, width):
            order = ">" if frame.format.is_big_endian else "<"
            # The first plane as it is, since any conversion would rescale the codes.
            codes = np.frombuffer(bytes(frame.planes[0]), order + "u2")
            picture = codes.reshape(height, -1, 1)[:, :width]
        else:
            raise ValueError(f"it is not a depth video of {width} by {height}, as the first is")
        return (picture.swapaxes(0, 1) if transposes else picture)[::down, ::across]

    def _turn_of(self, frame: "VideoFrame") -> "_Turn":
        self._turn = self._turn or _Turn.of(frame)
        return self._turn


class _Turn(NamedTuple):
    """The rotation or mirroring that a video's display matrix asks for, as a phone's does."""

    transposes: bool = False
    down: int = 1  # -1 reverses the rows, after any transposing.
    across: int = 1

    @classmethod
    def of(cls, frame: "VideoFrame") -> "_Turn":
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls()
        (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()
        transposes = abs(b) > abs(a)
        down, across = (b, c) if transposes else (d, a)
        return cls(transposes, -1 if down < 0 else 1, -1 if across < 0 else 1)


def is_deep(frame: "VideoFrame") -> bool:
    """Whether its first plane has over 8 bits, as that of a depth video does."""
    return not frame.format.is_rgb and 8 < frame.format.components[0].bits <= 16
