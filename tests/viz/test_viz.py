from fractions import Fraction
from pathlib import Path

import av
import matplotlib.pyplot as plt
import numpy as np
import PIL.Image
import pytest
import torch

import deadreckon as dr
from deadreckon import viz


def test_a_grid_takes_unlike_clips_and_dims_those_that_have_finished():
    colour, grey, floats = (
        np.full((3, 5, 7, 3), 200, np.uint8),
        np.full((1, 5, 7), 100),
        torch.ones(2, 3, 3, 5),
    )
    grid = viz.video_grid([colour, grey, floats], columns=2, border=1)
    assert (grid.shape, grid.dtype) == ((3, 13, 17, 3), np.uint8)
    assert grid[:, 3, 4, 0].tolist() == [200, 200, 200]
    assert grid[:, 3, 12, 0].tolist() == [100, 50, 50]
    assert grid[:, 9, 4, 0].tolist() == [255, 255, 127]
    assert len(np.unique([grid[:, 6], grid[:, 0], grid[:, -1]])) == 1
    assert ((colour == 200).all(), (grey == 100).all(), (floats == 1).all()) == (True,) * 3


def test_an_odd_sized_clip_becomes_an_mp4_that_browsers_play_or_a_gif():
    clip = np.linspace(0, 1, 4)[:, None, None] * np.ones((4, 15, 21))
    viz.write_video("a.mp4", clip, fps=12.5)
    viz.write_video("a.gif", clip)
    with av.open("a.mp4") as file:
        stream = file.streams.video[0]
        assert (stream.name, stream.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 12.5)
        means = [frame.to_ndarray(format="rgb24").mean() for frame in file.decode()]
    assert means == pytest.approx([0, 85, 170, 255], abs=4)
    content = Path("a.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")  # So that it plays while it loads.
    assert PIL.Image.open("a.gif").n_frames == 4


@pytest.mark.parametrize(
    "fps", [np.float32(12.5), np.float16(12.5), Fraction(25, 2), torch.tensor(12.5), np.int8(12)]
)
def test_any_real_number_is_a_frame_rate(fps):
    clip = np.linspace(0, 1, 4)[:, None, None] * np.ones((4, 16, 16))
    viz.write_video("a.mp4", clip, fps)
    viz.write_video("a.gif", clip, fps)
    with av.open("a.mp4") as file:
        assert file.streams.video[0].average_rate == float(fps)
    assert PIL.Image.open("a.gif").info["duration"] == 80


@pytest.mark.parametrize("fps", [0, -1, np.nan, np.inf])
def test_a_rate_that_no_video_has_is_refused(fps):
    with pytest.raises(dr.InputError, match="frames a second"):
        viz.write_video("a.mp4", np.zeros((1, 2, 2)), fps)


def test_frames_of_unlike_sizes_are_centred_on_black_and_share_one_scale():
    wide, tall, dark = np.full((2, 6), 200.0), torch.full((3, 6, 2), 100.0), np.ones((2, 2, 4))
    expected = np.zeros((3, 6, 6, 3), np.uint8)
    expected[0, 2:4], expected[1, :, 2:4], expected[2, 2:4, 2:4] = 200, 100, 1
    np.testing.assert_array_equal(viz.video_grid([[wide, tall, dark]], border=0), expected)


def test_a_run_logs_a_video_whose_frames_vary_in_size():
    frames = [np.full((16 + 8 * n, 40 - 8 * n, 3), 255, np.uint8) for n in range(3)]
    with dr.Run("run") as run:
        run.log(clip=dr.Video(frames, fps=np.float32(10)))
    with av.open(str(next(Path("run/media").glob("*.mp4")))) as file:
        assert [(frame.height, frame.width) for frame in file.decode()] == [(32, 40)] * 3


@pytest.mark.parametrize(
    ("name", "frames"), [("a.avi", np.zeros((1, 2, 2))), ("a.mp4", []), ("a.mp4", np.zeros((2, 2)))]
)
def test_what_is_no_video_is_refused_and_leaves_no_file(name, frames):
    with pytest.raises(dr.InputError):
        viz.write_video(name, frames)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_diagnostics_plot_the_right_numbers_with_no_pyplot_state_or_files(device):
    odds = torch.tensor([[6.0, 3, 1], [1, 3, 6], [1, 3, 6], [2, 7, 1]], device=device)
    logits, labels = odds.requires_grad_().log(), torch.tensor([0, 2, 1, 2], device=device)

    def bars(figure):
        return [bar.get_height() for bar in figure.axes[0].patches]

    assert bars(viz.mean_softmax(logits)) == pytest.approx([0.25, 0.4, 0.35])
    assert bars(viz.argmax_histogram(logits)) == [1, 1, 2]
    assert viz.top_k_curve(logits, labels).axes[0].lines[0].get_ydata().tolist() == [0.5, 0.75, 1]
    counts = viz.argmax_agreement(logits, labels).axes[0].images[0].get_array()
    assert counts.tolist() == [[1, 0, 0], [0, 0, 1], [0, 1, 1]]
    assert not plt.get_fignums()
    assert not list(Path().iterdir())
