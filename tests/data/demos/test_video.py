"""Every step shows its own frame, however the video was encoded and whenever it was recorded."""

import os
import struct
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from deadreckon import InputError, viz
from deadreckon.data import decoding, demos
from deadreckon.data.demos import video

from support.demonstrations import encode, lerobot, sample

WALL = np.random.default_rng(1).integers(0, 255, (16, 40, 3), np.uint8).repeat(4, 0).repeat(4, 1)
PAN = [WALL[:, 2 * step : 2 * step + 64] for step in range(30)]
STALLED = [0, 0.1, 0.2, 0.6, 0.7, 0.8]
EVEN = np.arange(6) / 10


def greys(count):
    return [np.full((32, 32, 3), 20 * number, np.uint8) for number in range(count)]


def numbers(frames):
    return (frames.mean((1, 2, 3)) / 20).round().tolist()


@pytest.mark.parametrize(
    ("file", "codec", "options"),
    [
        ("a.mp4", "libx265", {"g": "2"}),
        ("a.mp4", "libx265", {"g": "8", "x265": "open-gop=1:b-adapt=0:bframes=3"}),
        ("a.mkv", "libx265", {"g": "8", "x265": "open-gop=1:b-adapt=0:bframes=3"}),
        ("a.mp4", "libx264", {"x264-params": "open-gop=1:keyint=7:b-adapt=0"}),
        ("a.mp4", "libx264", {"x264-params": "intra-refresh=1:keyint=7"}),
        ("a.mov", "mpeg2video", {"g": "6", "bf": "2"}),
        ("a.webm", "libvpx-vp9", {"g": "7", "cpu-used": "8"}),
        ("a.avi", "libx264", {"g": "7"}),
        ("a.avi", "libx264", {"g": "7", "bf": "0"}),
        ("a.avi", "mpeg4", {"g": "6", "bf": "2"}),
        ("a.avi", "mpeg4", {"g": "6"}),
    ],
)
def test_any_steps_give_the_frames_that_decoding_from_the_start_does(
    file, codec, options, monkeypatch
):
    with av.open(str(encode(file, PAN, codec, **options))) as opened:
        truth = np.stack([frame.to_ndarray(format="rgb24") for frame in opened.decode(video=0)])
    (episode,) = demos.read(file)
    assert len(episode) == len(truth) == len(PAN)
    rng = np.random.default_rng(0)
    for steps in [*range(len(PAN)), slice(None), *rng.integers(len(PAN), size=(6, 4))]:
        assert np.array_equal(episode.read("video", steps), truth[steps]), steps
    monkeypatch.setattr(decoding, "_FAR", 0.3)  # So that it seeks between the steps of one read.
    assert np.array_equal(episode.read("video", [1, 7, 15, 29]), truth[[1, 7, 15, 29]])


def test_groups_of_pictures_without_a_wanted_frame_are_not_decoded(monkeypatch):
    (episode,) = demos.read(encode("a.mp4", PAN, "libx265", g="2"))
    fed, feed = [], decoding.Decoder._decode_next
    monkeypatch.setattr(decoding.Decoder, "_decode_next", lambda self: fed.append(1) or feed(self))
    episode.read("video", [3, 27])
    assert len(fed) < 15


@pytest.mark.parametrize(
    ("rows", "times", "shown", "note"),
    [
        (STALLED, STALLED, [0, 1, 2, 3, 4, 5], None),
        (STALLED, np.arange(9) / 10, [0, 1, 2, 6, 7, 8], None),
        (EVEN, np.arange(12) / 20, [0, 2, 4, 6, 8, 10], None),
        (EVEN + 0.3, np.arange(9) / 10, [3, 4, 5, 6, 7, 8], None),
        (EVEN + 1.7e9, np.arange(7) / 10, [0, 1, 2, 3, 4, 5], None),
        (EVEN + 0.1, EVEN, [0, 1, 2, 3, 4, 5], None),
        (EVEN * 0, np.arange(7) / 10, [0, 1, 2, 3, 4, 5], None),
        (STALLED, EVEN, [0, 1, 2, 3, 4, 5], "paired in order"),
        (EVEN, STALLED, [0, 1, 2, 3, 4, 5], "paired in order"),
        (EVEN, EVEN / 3, [0, 1, 2, 3, 4, 5], "paired in order"),
        (EVEN, EVEN[:5], [0, 1, 2, 3, 4, 4], "ends one frame early"),
        (EVEN, [0, 0.1, 0.4, 0.5], [0, 1, 1, 1, 2, 3], "lacks frames"),
    ],
)
def test_rows_find_their_frames_by_their_timestamps(rows, times, shown, note):
    lerobot("set", [{"action": EVEN, "timestamp": rows}], {"front": {}})
    encode("set/front-0.mp4", greys(len(times)), times=times, bf="0")
    found = demos.read("set")
    assert numbers(found[0].read("front")) == shown
    assert numbers(found[0].read("front", [4])) == shown[4:5]
    assert [note in each for each in found.notes] == [True] * bool(note)


def test_an_episode_one_frame_short_does_not_show_the_next_one_in_a_shared_file():
    listed = sample("lerobot-3.0") / "meta/episodes/chunk-000/file-000.parquet"
    table, key = pq.read_table(listed), "videos/observation.images.front/to_timestamp"
    ends = table[key].to_numpy() - [1 / demos.read("lerobot-3.0")[0].fps, 0, 0]
    pq.write_table(table.drop_columns(key).append_column(key, pa.array(ends)), listed)
    found = demos.read("lerobot-3.0")
    assert found[0].read("front").mean((1, 2, 3)) == pytest.approx([0, 10, 20, 30, 30], abs=4)
    assert "episodes 0: the video of 'observation.images.front' ends one" in found.notes[0]


def test_a_plain_video_that_stalls_holds_its_frame_and_never_shows_a_later_one():
    times = [*np.arange(6) / 10, *np.arange(12, 18) / 10]
    (episode,) = demos.read(encode("a.mkv", greys(12), times=times))
    assert numbers(episode.read("video")) == [*range(6), *[5] * 6, *range(6, 12)]


@pytest.mark.parametrize(
    ("matrix", "as_shown"),
    [
        ((0, 1, -1, 0), lambda frame: np.rot90(frame, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda frame: np.rot90(frame, 2)),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_frames_are_turned_as_a_player_shows_them(matrix, as_shown):
    lerobot("set", [{"action": [0, 1]}], {"front": {}})
    path = encode("set/front-0.mp4", [WALL[:32, :48]] * 2)
    stored, content = demos.read(path)[0].read("video", 1), bytearray(path.read_bytes())
    a, b, c, d = (each << 16 for each in matrix)
    at = content.index(b"tkhd") + 44
    content[at : at + 36] = struct.pack(">9i", a, b, 0, c, d, 0, 0, 0, 1 << 30)
    path.write_bytes(content)
    assert np.array_equal(demos.read(path)[0].read("video", 1), as_shown(stored))
    assert np.array_equal(demos.read("set")[0].read("front", 1), as_shown(stored))


@pytest.mark.parametrize(
    ("pixels", "info"), [("gray12le", {}), ("yuv420p10le", {"video.is_depth_map": True})]
)
def test_a_depth_video_keeps_every_code(pixels, info):
    codes, frames = np.random.default_rng(0).integers(1024, size=(3, 64, 72, 1)), []
    for picture in codes:
        frames.append(frame := av.VideoFrame(72, 64, pixels))
        for plane in frame.planes:
            plane.update(bytes(plane.buffer_size))
        np.frombuffer(frame.planes[0], "<u2").reshape(64, -1, 1)[:, :72] = picture
    lerobot("set", [{"action": [0, 1, 2]}], {"range": info})
    encode("set/range-0.mp4", frames, "libx265", pixels=pixels, x265="lossless=1")
    found = demos.read("set")
    assert (found.fields["range"], found.cameras) == (((64, 72, 1), "uint16"), [])
    assert np.array_equal(found[0].read("range"), codes)


class TestDiskCache:
    @pytest.fixture(autouse=True)
    def _own_cache(self, monkeypatch):
        monkeypatch.setenv("DEADRECKON_CACHE", "cache")

    def load(self, path, disk=10**6):
        offsets = {"video": [-1, 0, 2]}
        windows = demos.Windows(demos.read(path), offsets, image_size=(16, 16), memory=0, disk=disk)
        return windows[np.arange(len(windows))].values["video"]

    def kept(self):
        return sorted(Path("cache/frames").glob("*"))

    def test_it_gives_the_same_frames_and_decodes_them_once(self, monkeypatch):
        monkeypatch.setattr("deadreckon.data.demos.frame_cache._BLOCK_STEPS", 8)
        plain = self.load(encode("a.mp4", PAN), disk=0)
        assert not self.kept()
        assert np.array_equal(self.load("a.mp4"), plain)
        os.truncate(self.kept()[0], 100)
        assert np.array_equal(self.load("a.mp4"), plain)
        monkeypatch.setattr(video.Frames, "read", None)
        assert np.array_equal(self.load("a.mp4"), plain)

    def test_a_rewritten_video_is_decoded_again_and_old_frames_make_room(self):
        size = 6 * 16 * 16 * 3
        self.load(encode("a.mp4", greys(6)), size)
        assert numbers(self.load(encode("a.mp4", greys(6)[::-1]), size)[:, 1]) == [5, 4, 3, 2, 1, 0]
        self.load(encode("b.mp4", greys(7)), size)
        assert [path.stat().st_size for path in self.kept()] == [size]

    def test_a_cache_that_cannot_be_written_is_done_without(self, caplog):
        Path("cache").write_text("")
        assert numbers(self.load(encode("a.mp4", greys(3)))[:, 1]) == [0, 1, 2]
        assert "Cannot keep decoded frames" in caplog.text


def test_a_video_that_is_cut_off_after_its_header_is_named():
    lerobot("set", [{"action": np.zeros(len(PAN))}], {"front": {}})
    viz.write_video("set/front-0.mp4", np.stack(PAN), fps=10)  # Its header comes first.
    os.truncate("set/front-0.mp4", Path("set/front-0.mp4").stat().st_size - 300)
    with pytest.raises(InputError, match=r"front-0\.mp4, episode 0: the field 'front'"):
        demos.read("set").check()
