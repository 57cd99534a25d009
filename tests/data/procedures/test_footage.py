import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import deadreckon as dr
from deadreckon import InputError
from deadreckon.data.procedures import footage


def film(name, codec="libx264", stamps=range(40), aspect=None, **options):
    """Frame N is the grey 6 * N, and is shown from `stamps[N]` tenths of a second."""
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, rate=10, options=options, width=64, height=32)
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        for number, stamp in enumerate(stamps):
            frame = av.VideoFrame.from_ndarray(np.full((32, 64, 3), 6 * number, np.uint8))
            frame.pts, frame.time_base = stamp, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(name)


def numbers(file, times):
    return [round(frame.mean() / 6) for frame in footage.frames_at(file, times)]


OPEN_GOP = "open-gop=1:keyint=8:bframes=3:b-adapt=0:scenecut=0"


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"x264-params": OPEN_GOP, "qp": "5"}),
        ("a.mov", "libx265", {"x265-params": f"{OPEN_GOP}:log-level=none:qp=5:pools=none"}),
        ("a.avi", "libx264", {"x264-params": OPEN_GOP, "qp": "5"}),
        ("a.avi", "mpeg4", {"bf": "2", "qmax": "2"}),
        ("a.ts", "libx264", {"x264-params": OPEN_GOP, "qp": "5"}),
        ("a.flv", "libx264", {"qp": "5"}),
        ("a.mpg", "mpeg2video", {"bf": "2", "qmax": "2"}),
        ("a.webm", "libvpx-vp9", {"lossless": "1"}),
    ],
)
def test_every_time_gets_its_own_frame_in_any_codec(name, codec, options):
    file = film(name, codec, **options)
    assert footage.duration(file) == pytest.approx(4, abs=0.01)
    assert numbers(file, np.arange(40) / 10) == list(range(40))
    assert numbers(file, [2.35, 2.35, 4]) == [23, 23, 39]


def test_a_playlist_that_passes_for_a_video_opens_no_other_file():
    Path("a.mp4").write_text(f"ffconcat version 1.0\nfile {film('private.mp4')}\n")
    with pytest.raises(InputError, match=r"a\.mp4"):
        footage.duration(Path("a.mp4"))


def test_a_variable_frame_rate_is_read_by_time():
    file = film("a.mkv", stamps=[5, 6, 7, 35, 36], qp="5")
    assert numbers(file, [0, 0.1, 1, 2.9, 3, 3.1]) == [0, 1, 2, 2, 3, 4]


def test_frames_and_photographs_come_as_a_viewer_shows_them():
    (wide,) = footage.frames_at(film("a.mp4", stamps=[0], aspect=Fraction(2)), [0])
    assert wide.shape == (32, 128, 3)

    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:, :12] = 255  # A quarter turn clockwise brings this left edge to the top.
    dr.viz.write_video("phone.mp4", stored[None], fps=10)
    content = bytearray(Path("phone.mp4").read_bytes())
    matrix = content.index(b"tkhd") + 44
    content[matrix : matrix + 36] = struct.pack(">9i", 0, 1 << 16, 0, -1 << 16, *[0] * 4, 1 << 30)
    Path("phone.mp4").write_bytes(content)
    exif = Image.Exif()
    exif[0x0112] = 6  # The same turn.
    Image.fromarray(stored).convert("L").save("phone.jpg", exif=exif)
    (frame,) = footage.frames_at(Path("phone.mp4"), [0])
    for picture in (frame, footage.read_picture(Path("phone.jpg"))):
        assert picture.shape == (48, 32, 3)
        assert picture[:8].min() > 200 > 50 > picture[16:].max()


def test_a_picture_of_16_bits_keeps_its_greys():
    Image.fromarray(np.uint16([[0, 100 * 257, 65535]])).save("deep.png")
    assert footage.read_picture(Path("deep.png"))[0, :, 1].tolist() == [0, 100, 255]


def test_a_cut_off_file_is_as_long_as_what_is_left():
    file = film("a.mkv", g="1")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert footage.duration(file) < 3
    with pytest.raises(InputError, match=r"a\.mkv: its frames stop at"):
        numbers(file, [4])
