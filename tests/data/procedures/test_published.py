import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from deadreckon import InputError
from deadreckon.agents.procedure.config import ProcedureConfig
from deadreckon.agents.procedure.recipes import PROCEDURE
from deadreckon.agents.procedure.splits import load_splits
from deadreckon.compat import upgrade_config
from deadreckon.data import procedures

ROWS = np.arange(10, dtype=np.float32)[:, None].repeat(4, axis=1)


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith(".npy"):
        np.save(path, content)
    else:
        Path(path).write_text(json.dumps(content) if path.endswith(".json") else content)


def crosstask(features="processed_data/7_{}.npy", content={"frames_features": ROWS}):  # noqa: B006
    put("crosstask_release/tasks_primary.txt", "7\nMake Tea\nurl\n3\nboil,pour,stir\n\n")
    put("crosstask_release/actions_one_hot.npy", {"7_1": 0, "7_2": 1, "7_3": 2})
    for split, video in [("train", "a"), ("test", "b")]:
        put(f"crosstask_release/{split}_list.json", [{"vid": video, "task": "7", "length": 3}])
        put(f"crosstask_release/annotations/7_{video}.csv", "1,1.5,2\n3,3,4\n2,5,6.2\n")
        put(features.format(video), content)
    return ["boil", "stir", "pour"], "Make Tea"


def crosstask_with_plain_features():
    return crosstask("crosstask_features/{}.npy", ROWS)


def coin():
    steps = [("11", [1.5, 2], "boil"), ("13", [3, 4], "stir"), ("12", [5, 6.2], "pour")]
    notes = [dict(zip(["id", "segment", "label"], step, strict=True)) for step in steps]
    for listing, video in [("coin_train_70.json", "a"), ("coin_test_30.json", "b")]:
        put(listing, [{video: {"recipe_type": 4, "class": "MakeTea", "annotation": notes}}])
        put(f"full_npy/MakeTea_4_{video}.npy", {"frames_features": ROWS})
    return ["boil", "stir", "pour"], "MakeTea"


def niv():
    steps = {"steps_ids": np.array([0, 2, 1]), "steps_starts": [1.5, 3, 5]}
    for listing, video in [("train70.json", "coffee_0001"), ("test30.json", "coffee_0002")]:
        put(listing, [{"feature": f"/elsewhere/processed_data/{video}.npy", "task_id": 1}])
        content = {"frames_features": ROWS, **steps, "steps_ends": np.array([2, 4, 6.2])}
        put(f"processed_data/{video}.npy", content)
    return ["step 0", "step 2", "step 1"], "coffee"


@pytest.mark.parametrize("layout", [crosstask, crosstask_with_plain_features, coin, niv])
def test_a_published_layout_gives_its_windows_names_and_split(layout):
    plan, task = layout()
    data = procedures.read(".")
    windows = procedures.windows_of(data, 3)
    assert [[data.actions[action] for action in row] for row in windows.plan] == [plan] * 2
    assert (data.tasks, [video.split for video in data.videos]) == ((task,), ["train", "test"])
    assert (windows.start[0, :, 0].tolist(), windows.goal[0, :, 0].tolist()) == (
        [1, 2, 3],
        [5, 6, 7],
    )


@pytest.mark.parametrize("layout", [crosstask, coin, niv])
def test_a_video_that_the_download_lacks_is_left_out_by_name(layout):
    layout()
    max(Path().glob("[pf]*/*.npy")).unlink()
    with pytest.warns(UserWarning, match=r"Left out 1 of .* 2 videos.*(b|0002)\.$"):
        assert procedures.describe(".")["videos"] == 1


@pytest.mark.parametrize(
    ("layout", "file", "content", "message"),
    [
        (crosstask, "crosstask_release/annotations/7_b.csv", "1,0,1\n9,2,3", "7_b.csv, row 2"),
        (crosstask, "crosstask_release/annotations/7_b.csv", "1,5,1", "row 1: the step ends"),
        (
            crosstask,
            "crosstask_release/test_list.json",
            [{"vid": "a", "task": 7}],
            "more than once",
        ),
        (coin, "coin_test_30.json", [{"b": {}}], "coin_test_30.json.*'recipe_type' is missing"),
        (niv, "processed_data/coffee_0002.npy", {}, "0002.npy.*'steps_ids' is missing"),
    ],
)
def test_a_damaged_file_is_named(layout, file, content, message):
    layout()
    put(file, content)
    with pytest.raises(InputError, match=message):
        procedures.read(".")


@pytest.mark.slow
def test_crosstask_gives_the_published_test_windows(public_data):
    with tarfile.open(public_data / "crosstask/crosstask_release.tar.gz") as archive:
        archive.extractall(filter="data")
    data = procedures.read("crosstask_release")
    assert (len(data.actions), len(data.tasks)) == (105, 18)
    tests = {video.name: video for video in data.videos if video.split == "test"}
    for horizon in (3, 4):
        published = json.loads((public_data / f"crosstask/test_plans_T{horizon}.json").read_text())
        assert len(tests) - len(published) == 8  # Videos that PDPP had no features for.
        assert {name: procedures.plans_of(tests[name], horizon) for name in published} == published


@pytest.mark.parametrize(("layout", "kept", "dropped"), [(crosstask, 6, 5), (coin, 7, 6)])
def test_a_video_whose_steps_overrun_is_dropped_as_pdpp_drops_it(layout, kept, dropped):
    """The last step is from 5 to 6.2. CrossTask goes by starts, and COIN by the last end."""
    layout()
    file = max(Path().glob("[pf]*/*.npy"))
    np.save(file, ROWS[:kept])
    assert procedures.windows_of(procedures.read("."), 3).video.tolist() == [0, 1]
    np.save(file, ROWS[:dropped])
    with pytest.warns(UserWarning, match=r"Left out 1 videos whose steps overrun.*b\.$"):
        assert procedures.windows_of(procedures.read("."), 3).video.tolist() == [0]
    earlier = PROCEDURE.restore(upgrade_config("procedure", {"data": "."}))  # It kept them.
    assert load_splits(earlier).test.start.shape == (1, 3, 4)


@pytest.mark.parametrize("layout", [crosstask, coin, niv])
def test_a_data_set_without_its_features_names_their_folder(layout, cli):
    layout()
    (folder,) = Path().glob("[pf]*")
    shutil.rmtree(folder)
    assert f"belong in {folder.resolve()}" in cli("train", "procedure", "--data", ".").err


def test_published_layouts_keep_the_published_three_rows():
    coin()
    assert load_splits(ProcedureConfig(data=".")).test.start.shape == (1, 3, 4)
