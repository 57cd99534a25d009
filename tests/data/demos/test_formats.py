import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from deadreckon import InputError, viz
from deadreckon.data import demos

from support.demonstrations import SAMPLES, libero, robomimic, sample

TASKS = ["open the drawer", "stack the cups", "open the drawer"]
EPISODE_1 = "lerobot-2.1/data/chunk-000/episode_000001.parquet"
VIDEO_1 = "lerobot-2.1/videos/chunk-000/observation.images.front/episode_000001.mp4"


def greys(frames):
    return frames.mean(axis=(1, 2, 3))


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def cut(path):
    Path(path).write_bytes(Path(path).read_bytes()[: Path(path).stat().st_size // 2])


@pytest.mark.parametrize(
    ("name", "kind", "cameras"),
    [
        ("lerobot-2.1", "LeRobot 2.1", ["front", "wrist"]),
        ("lerobot-3.0", "LeRobot 3.0", ["front", "wrist"]),
        ("minari", "Minari", ["front"]),
    ],
)
def test_what_a_formats_own_writer_stored_is_read_back(name, kind, cameras):
    found = demos.read(SAMPLES / name)
    assert (found.format, found.cameras, found.notes) == (kind, cameras, [])
    assert [len(episode) for episode in found] == [5, 7, 6]
    assert [episode.instruction for episode in found] == TASKS
    for number, episode in enumerate(found):
        steps = range(len(episode))
        assert episode.read("state").tolist() == [[number, step] for step in steps]
        assert episode.read("action").tolist() == [[step, -number] for step in steps]
        for camera in cameras:
            for wanted in [*([step] for step in steps), list(steps), [4, 0, 4, 2]]:
                frames = episode.read(camera, wanted)
                assert frames.shape == (len(wanted), 32, 48, 3)
                assert greys(frames) == pytest.approx(80 * number + 10 * np.array(wanted), abs=4)


def test_a_published_lerobot_data_set_matches_its_files(public_data):
    import av

    root = public_data / "lerobot_gr1"
    found = demos.read(root)
    assert (found.format, len(found), found.steps) == ("LeRobot 2.0", 5, 2096)
    assert found.cameras == ["ego_view"]
    (note,) = found.notes
    assert "'observation.images.egoview' for any episode" in note
    assert found[1].instruction.startswith("pick the sweet potato")
    table = pq.read_table(root / "data/chunk-000/episode_000001.parquet")
    assert found[1].read("action").tolist() == table["action"].to_pylist()
    with av.open(root / "videos/chunk-000/observation.images.ego_view/episode_000001.mp4") as file:
        frames = list(file.decode(video=0))
    for step in 0, 249, 250, 251, 469:
        assert (found[1].read("ego_view", step) == frames[step].to_ndarray(format="rgb24")).all()


def test_robomimic_demos_come_in_numeric_order_with_their_splits():
    path = robomimic("lift.hdf5", lengths=[3] * 11, first=1)
    with h5py.File(path, "a") as file:
        file["mask/valid"] = np.array([b"demo_10"])
    found = demos.read(path)
    assert [episode.read("state", 0)[0] for episode in found] == list(range(1, 12))
    assert [episode.name for episode in found if episode.splits == ("valid",)] == ["demo_10"]
    assert set(found.fields) == {"state", "front", "action", "reward"}


def test_libero_frames_are_upright_and_paired_with_the_action_that_followed():
    found = demos.read(libero("task.hdf5", '"open the drawer"'))
    episode = found[0]
    assert (found.format, episode.instruction, len(episode)) == ("LIBERO", "open the drawer", 3)
    assert episode.read("state")[:, 1].tolist() == [0, 1, 2]
    assert episode.read("action")[:, 0].tolist() == [1, 2, 3]
    assert episode.read("front")[:, -1, 0, 0].tolist() == [0, 1, 2]


def test_a_raw_robosuite_file_offers_its_simulator_states():
    with h5py.File(robomimic("raw.hdf5"), "a") as file:
        for demo in file["data"].values():
            del demo["obs"]
    assert demos.read("raw.hdf5").fields["states"].shape == (9,)


def test_a_folder_is_read_whole_and_says_what_was_not_downloaded(caplog):
    Path("suite").mkdir()
    libero("suite/a.hdf5", "first")
    libero("suite/B.HDF5", "second")
    Path("suite/c.hdf5").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("suite/._a.hdf5").write_bytes(b"\0\5\26\7")
    found = demos.read("suite")
    assert {episode.instruction for episode in found} == {"first", "second"}
    assert "not downloaded: c.hdf5" in caplog.text


def test_plain_videos_are_episodes_without_actions_at_their_own_rates():
    clip = np.arange(0, 200, 20, dtype=np.uint8)[:, None, None, None] + np.zeros((20, 30, 3), "u1")
    viz.write_video("clips/a.mp4", clip, fps=30000 / 1001)
    viz.write_video("clips/b.mp4", clip[:4], fps=5)
    a, b = demos.read("clips")
    assert (len(a), len(b), b.fps, list(a.fields)) == (10, 4, 5, ["video"])
    for step in range(10):
        assert a.read("video", step).mean() == pytest.approx(20 * step, abs=4)


def test_wrong_totals_are_noted_and_change_nothing():
    edit_json(sample("lerobot-3.0") / "meta/info.json", total_episodes=50, total_frames=1)
    edit_json(sample("minari") / "sample-v0/data/metadata.json", total_steps=1)
    for name in "lerobot-3.0", "minari":
        found = demos.read(name)
        assert (len(found), found.steps) == (3, 18)
        assert "claims 1 " in found.notes[-1]
    with h5py.File(robomimic("lift.hdf5"), "a") as file:
        file["data"].attrs["total"] = 99
    assert "claims 99 steps, and 15 are there" in demos.read("lift.hdf5").notes[0]


def test_a_partial_download_loads_what_is_there():
    sample("lerobot-2.1")
    Path(EPISODE_1).unlink()
    Path(VIDEO_1.replace("01.mp4", "00.mp4")).unlink()
    found = demos.read("lerobot-2.1")
    assert [episode.name for episode in found] == ["0", "2"]
    assert [episode.name for episode in found.having("front")] == ["2"]
    assert "lacks the data of these episodes: 1." in found.notes[-2]
    assert "no video of 'observation.images.front' for episodes 0." in found.notes[-1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_metadata_reads_however_it_was_saved(encoding):
    edit_json(sample("lerobot-2.1") / "meta/info.json", chunks_size=1000.0)
    for path in Path("lerobot-2.1").glob("meta/*"):
        path.write_text(path.read_text() + "\n\n", encoding=encoding, newline="\r\n")
    assert [episode.instruction for episode in demos.read("lerobot-2.1")] == TASKS


@pytest.mark.parametrize(
    "file", [EPISODE_1, VIDEO_1, "minari/sample-v0/data/main_data.hdf5", "own/lift.hdf5"]
)
def test_a_truncated_file_is_named(file):
    sample("lerobot-2.1"), sample("minari"), Path("own").mkdir(), robomimic("own/lift.hdf5")
    cut(file)
    with pytest.raises(InputError, match=file):
        demos.read(file.partition("/")[0]).check()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("actions", None, "'action' is missing"),
        ("obs/state", None, "'state' is missing"),
        ("obs/state", np.zeros((5, 2)), "'state' has 5 rows, and 'action' calls for 6"),
        ("actions", [[0, 0]] * 4 + [[0, np.nan]] * 2, "'action' is nan at step 4"),
    ],
)
def test_a_fault_in_hdf5_names_the_file_episode_and_field(key, value, message):
    with h5py.File(robomimic("lift.hdf5"), "a") as file:
        del file["data/demo_1"][key]
        if value is not None:
            file["data/demo_1"][key] = value
    with pytest.raises(InputError, match=f"lift.hdf5, episode demo_1: the field {message}"):
        demos.read("lift.hdf5").check()


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (None, "is missing"),
        ([[0.0, 0]] * 6 + [[np.inf, 0]], "is inf at step 6"),
        ([[0.0, 0]] * 6 + [[0.0]], "cannot be read: its rows have unequal lengths"),
        ([[0.0, 0]] * 6 + [None], "cannot be read: a row is empty"),
        ([[0.0, 0, 0]] * 7, r"cannot be read: a step has shape \(3,\)"),
    ],
)
def test_a_fault_in_parquet_names_the_file_episode_and_field(actions, message):
    sample("lerobot-2.1")
    table = pq.read_table(EPISODE_1).drop_columns("action")
    pq.write_table(
        table.append_column("action", pa.array(actions)) if actions else table, EPISODE_1
    )
    with pytest.raises(InputError, match=f"{EPISODE_1}, episode 1: the field 'action' {message}"):
        demos.read("lerobot-2.1").check()


def test_a_video_shorter_than_its_episode_is_named():
    sample("lerobot-2.1")
    shutil.copy(VIDEO_1.replace("01.mp4", "00.mp4"), VIDEO_1)
    with pytest.raises(InputError, match=f"{VIDEO_1}, episode 1: .*'front'.* ends before step 6"):
        demos.read("lerobot-2.1").check()


def test_what_is_no_data_set_is_refused():
    Path("notes.txt").write_text("hello")
    h5py.File("other.hdf5", "w").close()
    edit_json(sample("lerobot-2.1") / "meta/info.json", codebase_version="v1.6")
    for path, message in [
        ("absent", "does not exist"),
        ("notes.txt", "holds no demonstrations"),
        ("other.hdf5", "no data/demo_N groups"),
        ("lerobot-2.1", "is LeRobot v1.6"),
    ]:
        with pytest.raises(InputError, match=message):
            demos.read(path)


def test_reading_changes_no_file():
    sample("lerobot-3.0"), sample("minari"), Path("own").mkdir(), robomimic("own/lift.hdf5")

    def stamps():
        return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}

    before, found = stamps(), demos.read(".")
    found.check()
    assert len(found) == 9
    assert stamps() == before
