"""Data sets that are damaged, oddly saved or misleading: they load, or an error names them."""

import io
import json
import os
import random
import shutil
from pathlib import Path

import av
import h5py
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from deadreckon import InputError
from deadreckon.data import demos

from support.demonstrations import libero, robomimic, sample

ROUNDS = int(os.environ.get("DEADRECKON_FUZZ_ROUNDS", "15"))
EPISODE = "lerobot-2.1/data/chunk-000/episode_000000.parquet"
LISTED = "lerobot-3.0/meta/episodes/chunk-000/file-000.parquet"
MINARI = "minari/sample-v0/data/main_data.hdf5"
ODD = [None, True, -1, 0, 0.5, 2**62, 1e300, float("nan"), "", "x", "\0", [], [[1]], {"a": 1}]


def loads_or_is_named(folder):
    try:
        found = demos.read(folder, warn=False)
        found.check()
    except InputError as error:
        message = str(error)
    else:
        assert all(isinstance(episode.instruction, str | None) for episode in found)
        json.dumps([episode.fps for episode in found], allow_nan=False)
        return
    assert folder in message


def copy_of(file):
    """Make the data set that `file` belongs to, and return its folder."""
    folder = file.partition("/")[0]
    if folder != "own":
        return str(sample(folder))
    Path(folder).mkdir()
    with h5py.File(libero(file, "lift it"), "a") as made:
        made["mask/train"] = np.array([b"demo_0"])
    return folder


def mutated(value, rng):
    """`value` with one part, at any depth, replaced or removed."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(ODD)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = mutated(value[key], rng)
    if rng.random() < 0.1:
        del value[key]
    return value


def set_info(folder, **changes):
    path = Path(folder, "meta/info.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def set_column(path, name, values):
    table = pq.read_table(path)
    pq.write_table(table.drop_columns(name).append_column(name, pa.array(values)), path)


@pytest.mark.parametrize(
    "file",
    [
        "lerobot-2.1/meta/info.json",
        "lerobot-2.1/meta/episodes.jsonl",
        "lerobot-2.1/meta/tasks.jsonl",
        "lerobot-3.0/meta/info.json",
        "minari/sample-v0/data/metadata.json",
    ],
)
def test_odd_values_in_json(file):
    folder, rng, text = copy_of(file), random.Random(0), Path(file).read_text()
    rows = [json.loads(line) for line in (text.splitlines() if file.endswith("l") else [text])]
    for _ in range(ROUNDS):
        Path(file).write_text("\n".join(json.dumps(mutated(row, rng)) for row in rows))
        loads_or_is_named(folder)


@pytest.mark.parametrize("file", [EPISODE, LISTED, "lerobot-3.0/meta/tasks.parquet"])
def test_odd_columns_in_parquet(file):
    folder, rng, table = copy_of(file), random.Random(0), pq.read_table(file)
    for _ in range(ROUNDS):
        pq.write_table(table, file)
        name = rng.choice([name for name in table.column_names if "stats/" not in name])
        set_column(file, name, [rng.choice(ODD)] * len(table))
        loads_or_is_named(folder)


@pytest.mark.parametrize("file", [MINARI, "own/lift.hdf5"])
def test_odd_members_and_attributes_in_hdf5(file):
    folder, rng, whole = copy_of(file), random.Random(0), Path(file).read_bytes()
    odd = [1, "x", "[]", np.nan, [1, 2], np.zeros((0, 2)), [b"a"] * 4, h5py.Empty("f")]
    odd += ['{"env_kwargs": 1}', '{"env_kwargs": {"control_freq": []}}', "[" * 9999]
    links = [h5py.SoftLink("/"), h5py.SoftLink("/absent"), np.dtype("f4")]
    for _ in range(2 * ROUNDS):
        Path(file).unlink()
        Path(file).write_bytes(whole)
        with h5py.File(file, "a") as opened:
            opened.visit((names := []).append)
            if "data" in opened and rng.random() < 0.4:
                opened["data"].attrs[rng.choice(["total", "fps", "env_args"])] = rng.choice(odd)
            else:
                del opened[name := rng.choice(names)]
                opened[name] = rng.choice(odd + links)
        loads_or_is_named(folder)


@pytest.mark.parametrize("file", [EPISODE, LISTED, MINARI, "own/lift.hdf5"])
def test_changed_bytes(file):
    folder, rng, whole = copy_of(file), random.Random(0), Path(file).read_bytes()
    places = [place for place, byte in enumerate(whole) if byte]
    for _ in range(ROUNDS):
        content = bytearray(whole)
        for place in rng.sample(places, 2):
            content[place] ^= 1 << rng.randrange(8)
        Path(file).unlink()
        Path(file).write_bytes(content)
        loads_or_is_named(folder)


@pytest.mark.parametrize(
    "template",
    ["../a.mp4", "videos/../../a.mp4", "..\\a.mp4", "HERE/a.mp4", "{video_key.upper}", "{0:999d}"],
)
def test_a_video_path_cannot_leave_the_folder_or_do_more_than_name_a_file(template):
    folder = sample("lerobot-2.1")
    shutil.copy(next(folder.rglob("*.mp4")), "a.mp4")
    set_info(folder, video_path=template.replace("HERE", str(Path.cwd())))
    with pytest.raises(InputError, match=r"info\.json has an unusable video_path"):
        demos.read(folder)


def test_a_cameras_name_cannot_leave_the_folder():
    set_info(sample("lerobot-2.1"), features={"../../..": {"dtype": "video"}})
    with pytest.raises(InputError, match="outside the data set's folder"):
        demos.read("lerobot-2.1")


@pytest.mark.parametrize("name", ["lerobot-2.1", "lerobot-3.0", "minari"])
def test_files_may_be_links_into_a_download_cache(name):
    for number, path in enumerate([path for path in sample(name).rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(f"blob-{number}").absolute())
    for path in list(Path(name).glob("data/chunk-000")):
        path.symlink_to(path.rename("chunk").absolute())
    found = demos.read(name)
    found.check()
    assert (found.steps, found.notes, found.cameras[0]) == (18, [], "front")


@pytest.mark.parametrize("key", ["data/demo_0/actions", "data/demo_0/obs/state", "mask/train"])
@pytest.mark.parametrize("way", ["link", "soft link", "storage", "virtual"])
def test_hdf5_cannot_point_into_another_file(way, key):
    robomimic("other.hdf5")
    link = h5py.ExternalLink("other.hdf5", "data/demo_0/actions")
    with h5py.File(robomimic("lift.hdf5"), "a") as file:
        file.pop(key, None)
        if way == "link":
            file[key] = link
        elif way == "soft link":
            file["aside"], file[key] = link, h5py.SoftLink("/aside")
        elif way == "storage":
            file.create_dataset(key, (4, 2), "u1", external=[("other.hdf5", 0, 8)])
        else:
            layout = h5py.VirtualLayout((4, 2), "f8")
            layout[:] = h5py.VirtualSource(link.filename, link.path, (4, 2))
            file.create_virtual_dataset(key, layout)
    with pytest.raises(InputError, match=r"lift\.hdf5 keeps .* in another file"):
        demos.read("lift.hdf5")


@pytest.mark.parametrize("shape", [(10**12, 2), (4, 10**6, 10**6), (15_000_000,)])
def test_an_array_cannot_claim_more_than_memory_holds(shape):
    with h5py.File("huge.hdf5", "w") as file:
        file.create_dataset("data/demo_0/obs/state", shape, "u1", chunks=True)
    with pytest.raises(InputError, match=r"huge\.hdf5.* too (small|large)"):
        demos.read("huge.hdf5")


def test_a_group_that_contains_itself_is_refused():
    with h5py.File(robomimic("lift.hdf5"), "a") as file:
        group = file["data/demo_0/obs"]
        group["a"] = group["b"] = group
    with pytest.raises(InputError, match="contains itself"):
        demos.read("lift.hdf5")


def test_a_small_parquet_file_cannot_unpack_to_millions_of_rows():
    pytest.importorskip("pyarrow", "23", "an older one cannot write so large a page")
    sample("lerobot-2.1")
    rows = pa.table({"episode_index": np.zeros(4_000_000, "i1")})
    pq.write_table(rows, EPISODE, row_group_size=len(rows), max_rows_per_page=len(rows))
    with pytest.raises(InputError, match=f"{EPISODE} claims far more values"):
        demos.read("lerobot-2.1")


def test_an_image_that_another_program_would_draw_is_refused():
    sample("lerobot-2.1")
    PIL.Image.new("RGB", (48, 32)).save(content := io.BytesIO(), "EPS")
    set_column(EPISODE, "observation.images.wrist", [{"bytes": content.getvalue()}] * 5)
    with pytest.raises(InputError, match="an image is none of PNG"):
        demos.read("lerobot-2.1")


@pytest.mark.parametrize(
    ("rows", "message"), [([0, 2, 1, 3, 4], "is out of order"), ([0, 1, 4], "skips frames")]
)
def test_rows_that_do_not_follow_their_video_are_refused(rows, message):
    sample("lerobot-2.1")
    pq.write_table(pq.read_table(EPISODE).take(rows), EPISODE)
    with pytest.raises(InputError, match=f"episode 0: the field 'frame_index' {message}"):
        demos.read("lerobot-2.1")


def test_an_episode_without_its_first_rows_keeps_in_step_with_its_video():
    sample("lerobot-2.1")
    pq.write_table(pq.read_table(EPISODE).slice(2), EPISODE)
    frames = demos.read("lerobot-2.1")[0].read("front")
    assert frames.mean(axis=(1, 2, 3)) == pytest.approx([20, 30, 40], abs=4)


def test_a_second_copy_of_an_episode_is_refused():
    sample("lerobot-2.1")
    shutil.copy(EPISODE, EPISODE.replace(".parquet", " (1).parquet"))
    with pytest.raises(InputError, match=r"episode 0: .* already has rows in"):
        demos.read("lerobot-2.1")


def test_a_video_without_timestamps_is_refused_by_name():
    video = next(sample("lerobot-2.1").rglob("episode_000000.mp4"))
    with av.open(str(video), "w", format="h264") as bare:
        stream = bare.add_stream("libx264", width=32, height=32)
        for _ in range(9):
            bare.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        bare.mux(stream.encode())
    with pytest.raises(InputError, match=r"episode_000000\.mp4.* no timestamps"):
        demos.read(video)
    with pytest.raises(InputError, match=r"episode_000000\.mp4.* no timestamps"):
        demos.read("lerobot-2.1")[0].read("front")


def test_a_video_with_no_start_time_is_not_read_from_its_beginning():
    sample("lerobot-3.0")
    set_column(LISTED, "videos/observation.images.front/from_timestamp", [0.0, None, 0.4])
    with pytest.raises(InputError, match=r"episode 1: .* no usable time"):
        demos.read("lerobot-3.0")


@pytest.mark.parametrize(
    ("actions", "message"),
    [([[0, 0]] * 5, "int64 in earlier episodes"), ([[0, 0]] * 4 + [[0, None]], "an empty place")],
)
def test_actions_are_never_rounded_to_fit(actions, message):
    sample("lerobot-2.1")
    set_column(EPISODE, "action", actions)
    with pytest.raises(InputError, match=message):
        demos.read("lerobot-2.1").check()


def test_task_text_is_found_elsewhere_or_noted_as_missing():
    meta = sample("lerobot-2.1") / "meta"
    (meta / "tasks.jsonl").write_text("version https://git-lfs.github.com/spec/v1\n")
    (meta / "episodes.jsonl").write_text('{"episode_index": 1, "tasks": "stack the cups "}')
    found = demos.read("lerobot-2.1")
    assert [episode.instruction for episode in found] == [None, "stack the cups", None]
    assert "no task text for these episodes: 0, 2." in found.notes[0]


def test_a_folder_loads_every_data_set_that_is_there_and_no_preview():
    shutil.copy(next(sample("lerobot-2.1").rglob("*.mp4")), sample("minari") / "preview.mp4")
    sample("lerobot-3.0"), robomimic("lift.hdf5")
    shutil.rmtree("lerobot-2.1/data")
    Path(MINARI).unlink()
    found = demos.read(".")
    assert (found.format, len(found)) == ("robomimic, LeRobot 3.0", 6)
    assert ["downloaded" in note for note in found.notes] == [True, True]
