import sys

import numpy as np
import pytest

import deadreckon as dr
from deadreckon.envs.making import make_env

from support.rollouts import roll, same, saved


@pytest.mark.filterwarnings("error::deadreckon.InexactResumeWarning")
@pytest.mark.parametrize(
    ("name", "module", "count", "steps"),
    [("BipedalWalker-v3", "Box2D", 4, 60), ("MinAtar/Breakout-v1", "minatar", 80, 4)],
)
def test_earlier_episodes_leave_no_trace_where_the_simulator_would_keep_one(
    name, module, count, steps
):
    pytest.importorskip(module)
    with dr.Envs(name, count) as original, dr.Envs(name, count) as restored:
        for seed in range(4):
            roll(original, steps, seed)
        restored.load_state_dict(saved(original))
        assert same(roll(restored, 10), roll(original, 10))


def test_atari_gives_small_grey_frames_four_at_a_step():
    pytest.importorskip("ale_py")
    with make_env("ALE/Pong-v5") as env:
        frame, before = env.reset(seed=0)
        *_, after = env.step(0)
    assert (frame.shape, frame.dtype) == ((84, 84), np.uint8)
    assert after["episode_frame_number"] - before["episode_frame_number"] == 4


@pytest.mark.parametrize("module", ["ale_py", "cv2"])
def test_atari_without_its_extra_names_it(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(dr.InputError, match=r"pip install '\.\[atari\]'"):
        make_env("ALE/Pong-v5")
