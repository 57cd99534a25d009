import dataclasses
import json
import os
import signal
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from deadreckon import InputError
from deadreckon.data import demos
from deadreckon.data.demos.views import Blank

from support.processes import Process

both_formats = pytest.mark.parametrize("format", ["hdf5", "lerobot"])
JOINTS = {"state": ("hip", "knee"), "action": ("grip",)}
VIDEOS = "front", "odd"
PLAIN = {"state": np.ones((3, 2)), "action": np.ones((3, 1))}


def recording(number, length=5):
    """Every kind of field. The videos are smooth, and differ by 20 from one frame to the next."""
    random, steps = np.random.default_rng(number), np.arange(length)

    def video(height, width):
        ramp = np.add.outer(np.arange(height), np.arange(width))[..., None] * [1, 0, -1]
        return np.uint8(20 * steps[:, None, None, None] + 7 * number + ramp + [0, 40, 100])

    return {
        "state": random.normal(1000, 1, (length, 2)),
        "points": random.random((length, 4, 3), np.float32),
        "gear": steps % 3,
        "front": video(32, 48),
        "odd": video(33, 47),
        "grey": random.integers(256, size=(length, 17, 19, 1), dtype=np.uint8),
        "rgba": random.integers(256, size=(length, 16, 16, 4), dtype=np.uint8),
        "segments": random.integers(256, size=(length, 16, 16, 3), dtype=np.uint8),
        "depth": random.integers(2**16, size=(length, 16, 18, 1), dtype=np.uint16),
        "metres": random.random((length, 16, 18, 1), np.float32),
        "action": random.random((length, 1), np.float32),
        "reward": np.float32(steps / 2),
        "intervention": steps > 2,
        "timestamp": steps * 0.3,
        "instruction": ["öffne die Tür"] * 2 + [f"take cup {number}"] * (length - 2),
    }


def assert_same(found, given, name):
    assert found.shape == given.shape
    assert np.abs(found - given.astype(float)).max() <= (12 if name in VIDEOS else 0), name


def states(path):
    return [episode.read("state")[0, 0] for episode in demos.read(path)]


def numbered(numbers):
    return (PLAIN | {"state": np.full((3, 2), number)} for number in numbers)


@both_formats
def test_everything_is_read_back(format):
    given = [recording(0), recording(1, 3)]
    demos.write("set", given, format=format, fps=29.97, names=JOINTS)
    found = demos.read("set")
    assert found.notes == []
    for episode, arrays in zip(found, given, strict=True):
        assert (episode.instructions, episode.fps) == (arrays.pop("instruction"), 29.97)
        assert (episode.names, episode.splits) == (JOINTS, ())
        assert episode.fields == {k: (v.shape[1:], v.dtype.name) for k, v in arrays.items()}
        for name, values in arrays.items():
            assert_same(episode.read(name), values, name)


@both_formats
def test_episodes_keep_their_splits_names_and_extras(format):
    demos.write("old", [recording(0)] * 3, fps=10, names=JOINTS)
    parts, extras = [("train",), ("valid", "hard"), ("train",)], {"gear", "intervention"}
    given = [
        dataclasses.replace(episode, splits=splits, extras=frozenset(extras))
        for episode, splits in zip(demos.read("old"), parts, strict=True)
    ]
    demos.write("new", given, format=format)
    for old, new in zip(given, demos.read("new"), strict=True):
        assert (set(new.splits), new.extras - {"timestamp"}) == (set(old.splits), extras)
        assert (new.names, new.fps, new.instructions) == (JOINTS, 10, old.instructions)


@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_instructions_for_each_step_are_read_back_from_any_sequence(kind):
    texts = ["open", "open", "close"]
    demos.write("made.hdf5", [PLAIN | {"instruction": kind(texts)}])
    assert demos.read("made.hdf5")[0].instructions == texts


@both_formats
def test_memory_does_not_grow_with_an_episodes_video(format):
    camera = Blank(Path("camera"), demos.Field((480, 640, 3), "uint8"))
    demos.write("warm", [recording(0)], format=format, fps=30)
    tracemalloc.start()
    episode = demos.Episode(camera.file, "long", 200, {"top": camera}, fps=30)
    demos.write("set", [episode], format=format)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * camera.field.bytes
    assert not demos.read("set")[0].read("top", 199).any()


def test_statistics_cover_all_episodes_even_beyond_what_is_kept():
    given = np.random.default_rng(0).normal(1e6, [1, 5], (3, 15_000, 2))
    given[1] += 3
    demos.write("set", [{"state": each} for each in given], format="lerobot", fps=10)
    found, rows = json.loads(Path("set/meta/stats.json").read_text()), given.reshape(-1, 2)
    for name in "min", "max", "mean", "std":
        assert found["observation.state"][name] == pytest.approx(getattr(rows, name)(0), abs=1e-6)
    assert found["observation.state"]["q10"] == pytest.approx(np.quantile(rows, 0.1, 0), abs=0.2)
    assert found["observation.state"]["count"] == [45_000]


@both_formats
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (PLAIN | {"action": [0]}, "Episode 1 needs .* one length"),
        (PLAIN | {"action": [[0], [np.nan], [0]]}, "episode 1: the field 'action' is nan"),
        (PLAIN | {"action": [[0], [0, 0], [0]]}, "'action' is not an array of numbers"),
        (PLAIN | {"instruction": ["go"]}, "one for each of its 3 steps"),
        ({"state": PLAIN["state"]}, r"Episode 1 has \['state'\], and the first"),
        ("state", "a dict of arrays or an Episode"),
    ],
)
def test_a_bad_episode_is_named_and_the_earlier_ones_stay(format, bad, message):
    with pytest.raises(InputError, match=message):
        demos.write("set", [PLAIN, bad], format=format, fps=10)
    assert states("set") == [1]


@pytest.mark.parametrize("state", [np.ones((3, 4), int), np.full((3, 2), 0.5)])
def test_lerobot_refuses_a_field_that_changes_its_form(state):
    with pytest.raises(InputError, match=r"episode 1: the field 'state' is .* the first episode"):
        demos.write("set", [*numbered([1]), PLAIN | {"state": state}], format="lerobot", fps=10)


@pytest.mark.parametrize(
    ("episodes", "options", "message"),
    [
        ([], {}, "no steps"),
        ([PLAIN | {"reward": [np.inf] * 3}], {}, "is inf"),
        ([PLAIN | {"reward": [np.inf] * 3}], {"format": "hdf5"}, "is inf"),
        ([PLAIN], {"format": "lerobo"}, "Did you mean 'lerobot'"),
        ([PLAIN], {"fps": None}, "needs a frame rate"),
        ([PLAIN], {"names": {"stat": ["a", "b"]}}, "Did you mean 'state'"),
        ([PLAIN], {"names": {"state": ["a", "a"]}}, "a different name for each number"),
        ([PLAIN | {"a/../../../b": recording(0, 3)["front"]}], {}, "needs another name"),
    ],
)
def test_a_write_that_cannot_begin_leaves_nothing(episodes, options, message):
    with pytest.raises(InputError, match=message):
        demos.write("set", episodes, **{"format": "lerobot", "fps": 10} | options)
    assert list(Path().iterdir()) == []


@both_formats
def test_a_data_set_is_replaced_only_when_asked_and_only_by_a_whole_one(format, caplog):
    def interrupted():
        yield from numbered([5])
        raise KeyboardInterrupt

    demos.write("set", numbered([1, 2, 3]), format=format, fps=10)
    with pytest.raises(InputError, match=r"set exists.*overwrite=True"):
        demos.write("set", numbered([4]), format=format, fps=10)
    with pytest.raises(KeyboardInterrupt):
        demos.write("set", interrupted(), format=format, fps=10, overwrite=True)
    (kept,) = Path().glob(".set.*")
    assert (states("set"), states(kept)) == ([1, 2, 3], [5])
    assert kept.name in caplog.text
    demos.write("set", numbered([6]), format=format, fps=10, overwrite=True)
    assert (states("set"), set(Path().iterdir())) == ([6], {Path("set"), kept})


@both_formats
@pytest.mark.parametrize("own", ["work/data/notes.txt", "set/thesis.tex"])
def test_a_folder_with_other_files_is_never_overwritten(format, own):
    demos.write("set", [PLAIN], format="lerobot", fps=10)
    Path(own).parent.mkdir(parents=True, exist_ok=True)
    Path(own).write_text("mine")
    with pytest.raises(InputError, match=r"is a folder|no part of a LeRobot data set"):
        demos.write(Path(own).parts[0], [PLAIN], format=format, fps=10, overwrite=True)
    assert Path(own).read_text() == "mine"


KILLED = """
import dataclasses, os, signal, sys
from deadreckon.data import demos

class Fatal:
    def __init__(self, column):
        self.file, self.field = column.file, column.field

    def read(self, steps):
        os.kill(os.getpid(), signal.SIGKILL)

*whole, last = demos.read("source")
last = dataclasses.replace(last, columns={**last.columns, "odd": Fatal(last.columns["odd"])})
demos.write("set", [*whole, last], format=sys.argv[1], overwrite=sys.argv[2] == "True")
"""


@both_formats
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_kill_within_an_episode_leaves_the_earlier_ones(format, overwrite):
    demos.write("source", map(recording, range(4)), fps=10)
    Path("killed.py").write_text(KILLED)
    assert Process("killed.py", format, overwrite).wait().status == -signal.SIGKILL
    assert Path("set").exists() != overwrite
    found = demos.read(next(Path().glob(".set.*")) if overwrite else "set")
    assert (len(found), found.notes) == (3, [])
    found.check()
    assert_same(found[2].read("odd"), recording(2)["odd"], "odd")


def test_lerobot_itself_reads_what_is_written():
    if not (python := os.environ.get("DEADRECKON_TEST_LEROBOT")):
        pytest.skip("needs lerobot: set DEADRECKON_TEST_LEROBOT to a Python that has it")
    given = [recording(0), recording(1, 3)]
    demos.write("set", given, format="lerobot", fps=15, names=JOINTS)
    script = Path(__file__).with_name("lerobot_dump.py")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path("cache").absolute()), "PYTHONPATH": ""}
    subprocess.run([python, script, "set", "found"], env=os.environ | offline, check=True)
    frames, meta = np.load("found.npz"), json.loads(Path("found.json").read_text())
    assert frames["task"].tolist() == [text for each in given for text in each["instruction"]]
    assert frames["episode_index"].tolist() == [0] * 5 + [1] * 3
    assert meta["names"]["observation.state"] == ["hip", "knee"]
    assert meta["chunk"] == pytest.approx(given[1]["action"][[1, 2, 2], 0])
    keys = {"state": "observation.state", "points": "observation.points", "action": "action"}
    keys |= {"reward": "next.reward", "intervention": "intervention"}
    pictures = [*VIDEOS, "grey", "rgba", "segments", "depth", "metres"]
    for name, key in (keys | {name: f"observation.images.{name}" for name in pictures}).items():
        values, found = np.concatenate([each[name] for each in given]), frames[key]
        white, axes = 255 if values.dtype == np.uint8 else 1, (0, 1, 2) if name in pictures else 0
        if name in pictures:
            found = np.moveaxis(found, 1, -1) * white
        slack = 12 if name in VIDEOS else 1e-3
        assert np.abs(found.reshape(values.shape) - values.astype(float)).max() < slack, name
        for statistic in "mean", "std", "min", "max":
            expected = getattr(values / white, statistic)(axes)
            assert np.ravel(meta["stats"][key][statistic]) == pytest.approx(expected.ravel(), 1e-4)
    assert np.shape(meta["stats"]["observation.images.front"]["q99"]) == (3, 1, 1)
    assert "intervention" not in meta["policy_features"]
