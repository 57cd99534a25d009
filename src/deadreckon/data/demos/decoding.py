"""Finding the frames at given times in an open video, while decoding as few others as possible.

Times are seconds from the video's first frame.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.container import InputContainer
    from av.video import VideoStream

_FAR = 30  # Seconds. Across a longer gap, a seek is cheaper than reading the packets in between.


class MissingFrame(ValueError):
    """No frame came out of the decoder at a time that was asked for."""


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
        self._counts = self._is_avi and bool(stream.codec_context.has_b_frames)
        self._skips = skips and not self._counts
        self._restart(self._demux())

    def timeline(self) -> np.ndarray:
        """The time of every frame, in the order of showing. It reads the file without decoding."""
        shown = (packet for packet in self._packets if not packet.is_discard)
        return np.sort([self._time(packet) for packet in shown])

    def frames(self, times: np.ndarray, slack: float) -> Iterator["VideoFrame"]:
        """The frame within `slack` of each time."""
        previous = 0.0
        for number, time in enumerate(times.tolist()):
            if self._skips and time - previous > (_FAR if number else slack):
                self._seek(time + slack)
            if self._skips:
                self._read_ahead(time - slack, time + slack)
            while not self._decoded or self._time(self._decoded[0]) < time - slack:
                if self._decoded:
                    self._decoded.popleft()
                elif not self._decode_next():
                    raise MissingFrame("ends before")
            if self._time(self._decoded[0]) > time + slack:
                raise MissingFrame("has no frame for")
            previous = time
            yield self._decoded[0]

    def first(self) -> "VideoFrame":
        while not self._decoded:
            if not self._decode_next():
                raise ValueError("none of its frames can be decoded")
        return self._decoded[0]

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
            self._newest = max(self._newest, self._time(packet))

    def _decode_next(self) -> bool:
        """Feed the decoder one packet, or drain it after the last. False once that is done."""
        if self._drained:
            return False
        packet = self._queued.popleft() if self._queued else next(self._packets, None)
        self._drained = packet is None
        if packet is not None:
            self._newest = max(self._newest, self._time(packet))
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
        return packet.is_keyframe and self._time(packet) <= latest

    def _time(self, stamped: "Packet | VideoFrame") -> float:
        if stamped.pts is None:
            raise ValueError("its frames have no timestamps")
        return (stamped.pts - self._origin) * self._tick
