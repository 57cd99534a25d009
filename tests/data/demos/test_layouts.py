"""The same demonstration, stored in the different ways that people store one."""

import json
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import zarr

import deadreckon as dr
from deadreckon.data import demos
from deadreckon.data.demos.views import at_rate

from support.demonstrations import lerobot, robomimic, sample

RGB = np.random.default_rng(0).integers(256, size=(4, 16, 20, 3), dtype=np.uint8)
STEPS = np.arange(4.0)[:, None]


def one_demo(attributes=None, **arrays):
    Path("demo.hdf5").unlink(missing_ok=True)
    with h5py.File("demo.hdf5", "w") as file:
        for key, values in arrays.items():
            file[f"data/demo_0/{key.replace('__', '/')}"] = values
        file["data"].attrs.update(attributes or {})
    return demos.read("demo.hdf5")


def replay_buffer(path="push.zarr", ends=(1, 4), zarr_format=2, **arrays):
    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    root["meta/episode_ends"] = np.array(ends)
    for key, values in ({"img": np.float32(RGB), "action": STEPS + 1} | arrays).items():
        root.create_array(f"data/{key}", data=values, chunks=(2, *values.shape[1:]))
    return Path(path)


@pytest.mark.parametrize(
    ("stored", "pictures"),
    [
        (RGB.transpose(0, 3, 1, 2), RGB),
        (RGB[..., 0], RGB[..., :1]),
        (RGB[:, None, :, :, 0], RGB[..., :1]),
        (RGB / 255, RGB),
        (np.float32(RGB).transpose(0, 3, 1, 2), RGB),
    ],
)
@pytest.mark.parametrize("convention", ["opencv", "opengl"])
def test_a_camera_comes_upright_as_bytes_with_its_channels_last(stored, pictures, convention):
    attributes = {"macros_image_convention": convention}
    found = one_demo(attributes, actions=STEPS, obs__wrist_image=stored)
    assert found.cameras == ["wrist_image"]
    upright = pictures[:, ::-1] if convention == "opengl" else pictures
    assert np.array_equal(found[0].read("wrist_image"), upright)


def test_measurements_in_the_shape_of_a_picture_are_left_as_they_are():
    arrays = {"obs__camera_points": RGB / 255, "obs__rgb": RGB / 128 - 1, "obs__a": RGB / 255}
    assert one_demo(actions=STEPS, **arrays).cameras == []


def test_a_float_camera_that_outgrows_its_range_is_named():
    frames = RGB / 255
    frames[1] *= 255
    with pytest.raises(dr.InputError, match="'rgb' cannot be read: its pixels run from 0 to 255"):
        one_demo(actions=STEPS, obs__rgb=frames)[0].read("rgb")


def test_the_observation_after_the_last_action_is_the_final_one():
    found = one_demo(actions=STEPS[:3], obs__place=STEPS)
    assert found[0].read("place").tolist() == [[0], [1], [2]]
    assert found[0].read_final("place").tolist() == [3]
    with pytest.raises(dr.InputError, match="'place' has 4 rows, and 'action' calls for 3"):
        one_demo(actions=STEPS[:3], obs__place=STEPS, obs__other=STEPS[:3])


def test_an_action_in_parts_is_joined_in_the_order_stored():
    arm, claw = np.hstack([STEPS, -STEPS]), np.array([0, 1, 1, 0])
    columns = {"observation.state": STEPS, "action.wrist": arm, "action.claw": claw}
    found = demos.read(lerobot("set", [columns]))
    assert "joined as action.wrist, action.claw." in found.notes[0]
    for episode in found[0], one_demo(obs__state=STEPS, actions__arm=arm, actions__claw=claw)[0]:
        assert list(episode.fields) == ["state", "action"]
        assert episode.read("action", [3, 1]).tolist() == [[3, -3, 0], [1, -1, 1]]


def test_an_instruction_may_change_within_an_episode():
    texts = ["open", "open", "reach in", "open"]
    lerobot("set", [{"state": STEPS, "task_index": [0, 0, 1, 0]}], tasks=["open", "reach in"])
    demos.write("own.hdf5", [{"state": STEPS, "instruction": texts}], fps=10)
    for (episode,) in map(demos.read, ["set", "own.hdf5"]):
        assert (episode.instruction, episode.instructions) == ("open", texts)
        assert at_rate(episode, 5).instructions == ["open", "reach in"]
    with h5py.File(sample("minari") / "sample-v0/data/main_data.hdf5", "a") as file:
        (said,) = (each for each in file["episode_0/observations"].values() if each.dtype == "O")
        said[3:] = "shut it"
    assert demos.read("minari")[0].instructions == ["open the drawer"] * 3 + ["shut it"] * 2


@pytest.mark.parametrize("options", [{"mode": "r"}, {"mode": "a"}, {"mode": "r", "locking": False}])
def test_a_file_that_the_user_has_open_is_read_and_stays_open(options):
    with h5py.File(robomimic("lift.hdf5"), **options) as theirs:
        assert demos.read("lift.hdf5")[1].read("state", 2).tolist() == [1, 2]
        assert theirs["data/demo_1/obs/state"][2].tolist() == [1, 2]


def test_the_user_can_open_a_file_that_is_being_read():
    episode = demos.read(robomimic("lift.hdf5"))[0]
    ours = episode.read("action")
    with h5py.File("lift.hdf5") as theirs:
        assert np.array_equal(theirs["data/demo_0/actions"], ours)


@pytest.mark.parametrize("to", ["unit", "range"])
def test_every_number_is_scaled_in_its_own_units_unless_it_stands_still(to):
    state = np.random.default_rng(0).normal(size=(99, 4)) * [800, 1e-4, 1e-9, 1e-4] + [0, 0, 0, 500]
    normaliser = demos.Normaliser([4]).fit(one_demo(obs__state=state), "state", to)
    deviation = normaliser(torch.tensor(state)).std(0)
    assert deviation[:2].min() > 0.3
    assert deviation[2:].max() < 0.01


@pytest.mark.parametrize("way", [2, 3, "zip", "inside"])
def test_zarr_is_cut_into_episodes(way):
    path = replay_buffer("in/push.zarr", zarr_format=3 if way == 3 else 2)
    if way == "zip":
        path = shutil.make_archive("push.zarr", "zip", path)
    found = demos.read("in" if way == "inside" else path)
    assert (found.format, found.notes, [*map(len, found)]) == ("zarr", [], [1, 3])
    assert np.array_equal(found[1].read("img", [2, 0]), RGB[[3, 1]])
    assert found[1].read("action").tolist() == [[2], [3], [4]]


@pytest.mark.parametrize(
    "names",
    [[["x", "y"]], {"motors": ["x", "y"]}, {"arm": [["x"]], "claw": ["y"]}, {"y": 1, "x": 0}],
)
def test_lerobot_joint_names_are_found_however_they_are_nested(names):
    columns = {key: np.ones((3, 2)) for key in ("observation.state", "action.arm", "action.claw")}
    described = lerobot("set", [columns]) / "meta/info.json"
    info = json.loads(described.read_text())
    for key, listed in zip(columns, [names, names, ["open", "turn"]], strict=True):
        info["features"][key]["names"] = listed
    described.write_text(json.dumps(info))
    expected = {"state": ("x", "y"), "action": ("x", "y", "open", "turn")}
    assert demos.read("set")[0].names == expected


@pytest.mark.parametrize(
    ("ranges", "splits"),
    [({"train": "0:1"}, [(), ()]), ({"train": "0:1", "test": "1:2"}, [("train",), ("test",)])],
)
def test_lerobot_splits_count_only_where_there_are_several(ranges, splits):
    described = lerobot("set", [{"state": np.ones((3, 2))}] * 2) / "meta/info.json"
    described.write_text(json.dumps(json.loads(described.read_text()) | {"splits": ranges}))
    assert [episode.splits for episode in demos.read("set")] == splits


def test_zarr_loads_in_a_worker_after_the_parent_has_read_it():
    windows = demos.Windows(demos.read(replay_buffer()), {"img": [0]}, memory=0)
    windows[0]
    batches = dr.Batches(pickle.loads(pickle.dumps(windows)), 4, shuffle=False, workers=1)
    assert np.array_equal(next(batches).values["img"][:, 0], RGB)
    batches.close()


def test_damaged_zarr_is_named():
    with pytest.raises(dr.InputError, match="'action' has 4 rows, and meta/episode_ends has 5"):
        demos.read(replay_buffer(ends=(1, 5)))
    with pytest.raises(dr.InputError, match="whole numbers that rise"):
        demos.read(replay_buffer(ends=(5, 4)))
    (replay_buffer() / "data/action/0.0").write_bytes(b"cut")
    with pytest.raises(dr.InputError, match="episode 0: the field 'action' cannot be read"):
        demos.read("push.zarr").check()
    root = zarr.open_group(replay_buffer())
    root.create_array("meta/episode_ends", data=np.array([1, 4]), chunks=(1,), overwrite=True)
    Path("push.zarr/meta/episode_ends/0").unlink()
    with pytest.raises(dr.InputError, match="episode_ends has lost a chunk"):
        demos.read("push.zarr")


@pytest.mark.parametrize("way", [2, 3, "zip"])
def test_a_lost_zarr_chunk_is_refused_only_where_it_is_read(way):
    path = replay_buffer(zarr_format=3 if way == 3 else 2)
    (path / "data/action" / ("c/1/0" if way == 3 else "1.0")).unlink()
    found = demos.read(shutil.make_archive("push.zarr", "zip", path) if way == "zip" else path)
    assert "has lost chunks of action" in found.notes[0]
    assert np.array_equal(found[0].read("action"), STEPS[:1] + 1)
    assert np.array_equal(found[1].read("img"), RGB[1:])
    with pytest.raises(dr.InputError, match=r"episode 1: .* chunk data/action/(c/)?1.0 is missing"):
        found[1].read("action", 0)


def test_zarr_chunks_that_were_left_out_for_being_zero_are_read():
    paused, flat = np.ones((40, 2)), np.ones((40, 2))
    paused[5:22], flat[:, 1] = 0, 0
    arrays = {"action": paused, "state": flat, "reward": np.zeros(40), "success": np.eye(40)[9]}
    root = zarr.open_group("push.zarr", mode="w")
    root["meta/episode_ends"] = np.array([40])
    for key, values in arrays.items():
        stored = root.create_array(f"data/{key}", data=values, chunks=(10, 1)[: values.ndim])
        assert stored.nchunks_initialized < stored.nchunks
    (episode,) = demos.read("push.zarr")
    assert all(np.array_equal(episode.read(key), values) for key, values in arrays.items())


@pytest.mark.parametrize(
    "change", [{"filters": [{"id": "pickle"}]}, {"compressor": {"id": "pickle"}}]
)
def test_zarr_that_asks_to_be_unpickled_is_refused(change):
    described = replay_buffer() / "data/action/.zarray"
    described.write_text(json.dumps(json.loads(described.read_text()) | change))
    with pytest.raises(dr.InputError, match=r"push\.zarr .*pickle"):
        demos.read("push.zarr")


def test_the_published_push_t_demonstrations_match_their_arrays(public_data):
    found = demos.read(public_data / "pusht")
    assert (len(found), found.steps, found.cameras, found.notes) == (206, 25_650, ["img"], [])
    arrays = zarr.open_group(found[-1].source, mode="r")["data"]
    assert np.array_equal(found[-1].read("action"), arrays["action"][-len(found[-1]) :])
    assert np.array_equal(found[-1].read("img", -1), arrays["img"][-1])
