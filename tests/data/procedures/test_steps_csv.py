import random
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from deadreckon import InputError
from deadreckon.data import procedures

CLEAN = """\
video,task,action,start,end,split
a,tea,boil,0,2.5,train
a,tea,pour,2.5,4.2,train
a,tea,stir,4.9,7,train
a,tea,purée,10.5,12,train
b,soup,boil,0,0.5,test
b,soup,stir,1,1,test
"""
HEADER, *BODY = CLEAN.splitlines()


def write(text=CLEAN, encoding="utf-8", **features):
    """Each feature row holds its own number."""
    Path("steps.csv").write_bytes(text.encode(encoding))
    rows = np.arange(12.0)[:, None].repeat(2, axis=1)
    np.savez("features.npz", **{"a": rows, "b": rows, **features})
    return "."


def content(path, **options):
    data = procedures.read(path, **options)
    videos = [(v.name, v.task, v.split, [step[:3] for step in v.steps]) for v in data.videos]
    return data.actions, data.tasks, videos, [rows.tolist() for rows in data.features()]


def test_windows_follow_the_published_protocol():
    windows = procedures.windows_of(procedures.read(write()), 3)
    assert windows.plan.tolist() == [[0, 1, 3], [1, 3, 2], [0, 0, 3]]  # The last is padded.
    assert windows.start[..., 0].tolist() == [[0, 1, 2], [2, 3, 4], [0, 1, 2]]
    assert windows.goal[..., 0].tolist() == [[5, 6, 7], [9, 10, 11], [0, 1, 2]]
    assert (windows.video.tolist(), windows.task.tolist()) == ([0, 0, 1], [1, 1, 0])


def test_a_start_that_overruns_moves_back_and_a_tiny_video_repeats_its_row():
    windows = procedures.windows_of(procedures.read(write(b=np.full((1, 2), 5))), 1)
    assert windows.start[3:5, :, 0].tolist() == [[9, 10, 11], [5, 5, 5]]


def test_describe_counts_what_is_there():
    assert not procedures.recognises(".")
    assert procedures.recognises(write())
    facts = procedures.describe("steps.csv")
    counts = [facts[key] for key in ("videos", "steps", "actions", "tasks", "feature_width")]
    assert (counts, facts["splits"]) == ([2, 6, 4, 2, 2], {"test": 1, "train": 1})


SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": re.sub(r"(\d+)\.(\d)", r'"\1,\2"', CLEAN),
    "a title": "Steps, by video; checked\n\n" + CLEAN,
    "a delimiter line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,\n"),
    "header case and spacing": CLEAN.replace(HEADER, " Video , TASK,Action ,Start,End, Split"),
    "unsorted": "\n".join([HEADER, *random.Random(0).sample(BODY, len(BODY))]),
    "two files joined": "\n".join([HEADER, *BODY[:4], HEADER, *BODY[4:]]),
    "some extensions": CLEAN.replace("a,tea,pour", "a.MP4,tea,pour").replace("b,", "b.npy,"),
    "more columns": "".join(f"x,{line},\r\n" for line in CLEAN.splitlines()),
    "spaces and case in cells": CLEAN.replace(",", " , ").replace("test", "Test"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(form):
    assert content(write(SAVED[form])) == content(write())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_the_encoding_does_not_matter(encoding):
    assert content(write(encoding=encoding)) == content(write())


@pytest.mark.parametrize(
    ("encoding", "actions"),
    [
        ("cp1251", "варить налить подать"),
        ("cp1250", "míchat nalít vařit"),
        ("cp1252", "gießen rühren würzen"),
        ("cp932", "注ぐ 混ぜる 煮る"),
        ("gbk", "倒入 搅拌 煮沸"),
    ],
)
def test_a_windows_code_page_is_read_rightly(encoding, actions):
    rows = [f"a,{action},{n},{n + 1}" for n, action in enumerate(actions.split())]
    text = "\r\n".join(["video,action,start,end", *rows])
    assert procedures.read(write(text, encoding)).actions == tuple(actions.split())


def test_features_may_be_loose_files():
    expected = content(write())
    Path("features").mkdir()
    with np.load("features.npz") as archive:
        for name, rows in archive.items():
            np.save(f"features/{name}.npy", rows)
    Path("features.npz").unlink()
    assert content(".") == expected


def test_task_and_split_are_optional_and_a_rate_turns_seconds_into_rows():
    data = procedures.read(write("video,action,start,end\na,Boil,0,0.1\nb,boil,0,0.1"), rate=30)
    assert (len(data.tasks), len(data.actions), data.videos[0].split) == (1, 1, None)
    assert data.videos[0].steps[0].end == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("b,soup", "c,soup", "row 6 has no features in features.npz. Unknown video 'c'"),
        ("4.9,7", "7,4.9", "row 4: the step ends before it starts"),
        ("4.9,7", "-1,7", "row 4: times must be finite and not negative"),
        ("4.9,7", "soon,7", "row 4: the start is 'soon'"),
        ("4.9,7", "4,9,7", "row 4 has 7 cells"),
        ("4.9,7", '"4,9",7', "Use one decimal mark"),
        ("stir,4.9", ",4.9", "row 4: the action is empty"),
        ("7,train", "7,test", "row 4: video 'a' has another split"),
        ("7,train", "7,trian", "row 4: Unknown split 'trian'"),
        (",test", ",", "row 6: the split is empty"),
        ("action", "verb", "no column named 'action'"),
        ("split", "end", "two columns are named 'end'"),
        ("\n".join(BODY), "", "a header and no rows"),
        (CLEAN, "", "no column named 'video'"),
        (CLEAN, "video;action;start;end\na;boil;1;1,250", "could mean 1250 or 1.25"),
        (CLEAN, "video;action;start;end\na;boil;1;1.250", "could mean 1.25 or 1250"),
    ],
)
def test_a_bad_row_is_named(old, new, message):
    with pytest.raises(InputError, match=message):
        procedures.describe(write(CLEAN.replace(old, new)))


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (np.zeros((12, 3)), "width 3, and 'a' of width 2"),
        (np.zeros(12), r"shape \(12,\)"),
        (np.full((12, 2), np.nan), "NaN"),
        (np.zeros((0, 2)), "empty"),
        (np.array([["x"]]), "not an array of numbers"),
    ],
)
def test_bad_features_name_their_row(features, message):
    with pytest.raises(InputError, match=f"row 6: video 'b'.*{message}"):
        procedures.describe(write(b=features))


def test_a_repeated_row_counts_once_with_a_warning():
    with pytest.warns(UserWarning, match="row 8 repeats"):
        assert content(write(CLEAN + BODY[0])) == content(write())


def test_times_far_past_the_features_are_refused_and_a_few_rows_are_not():
    with pytest.raises(InputError, match=r"row 2.*ends at feature row 25.*--rate"):
        procedures.windows_of(procedures.read(write(), rate=10), 2)
    assert len(procedures.windows_of(procedures.read(write(a=np.ones((8, 2)))), 2)) == 4


def test_times_that_leave_most_rows_unused_suggest_a_rate():
    with pytest.warns(UserWarning, match="second half.*give the rate"):
        procedures.windows_of(procedures.read(write(a=np.ones((360, 2)))), 2)


def test_context_adds_rows_on_both_sides_and_repeats_those_at_the_edge():
    windows = procedures.windows_of(procedures.read(write()), 3, context=2)
    assert windows.start[:2, :, 0].tolist() == [[0, 0, 0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5, 6]]
    assert windows.goal[:2, :, 0].tolist() == [[3, 4, 5, 6, 7, 8, 9], [7, 8, 9, 10, 11, 11, 11]]


@pytest.mark.parametrize(
    ("cell", "seconds"),
    [("0:03", 3), ("00:01:02.5", 62.5), ('"1:02,500"', 62.5), ("75:00", 4500), ("1:00:00", 3600)],
)
def test_clock_times_are_seconds(cell, seconds):
    data = procedures.read(write(f"video,action,start,end\na,boil,0.5,{cell}"), rate=2)
    assert data.videos[0].steps[0][1:3] == (1, 2 * seconds)


@pytest.mark.parametrize("cell", ["1:75", "0:00:03:12", "12:03:00 AM", "1:", "-0:03", "1:60:00"])
def test_a_clock_time_that_could_be_misread_is_refused(cell):
    with pytest.raises(InputError, match=r"row 2: the end is .* Write a time as"):
        procedures.read(write(f"video,action,start,end\na,boil,0,{cell}"))


@pytest.mark.parametrize(
    ("cell", "found"),
    [
        ("one", "one.MOV"),
        ("one.mov", "one.MOV"),
        ("take.2", "videos/take.2.mp4"),
        (r"videos\take.2.mp4", "videos/take.2.mp4"),
        ("two.avi", "two.avi"),
        ("two", "row 2: 'two' could mean two.avi or two.mp4"),
        ("one.mp4", "row 2 has no video file"),
    ],
)
def test_a_video_file_is_found_with_or_without_its_extension(cell, found):
    Path("videos").mkdir()
    for name in ("one.MOV", "videos/take.2.mp4", "two.avi", "two.mp4"):
        Path(name).touch()
    Path("steps.csv").write_text(f"video,action,start,end\n{cell},boil,0,1")
    if found.startswith("row"):
        with pytest.raises(InputError, match=found):
            procedures.read(".")
    else:
        assert procedures.read(".").videos[0].file == Path(found)


def test_features_come_before_videos_unless_those_are_asked_for():
    for name in ("a.mp4", "b.mp4"):
        Path(name).touch()
    assert [procedures.read(write(), raw=raw).videos[0].file for raw in (False, True)] == [
        None,
        Path("a.mp4"),
    ]


def test_a_sheet_alone_says_where_videos_and_features_belong():
    Path("steps.csv").write_text(CLEAN)
    with pytest.raises(InputError, match=r"row 2.*Videos belong there, or features in features"):
        procedures.read(".")


def test_features_may_be_matlab_files_of_either_format():
    expected = content(write())
    rows = np.load("features.npz")["a"]
    Path("features.npz").unlink()
    Path("features").mkdir()
    savemat("features/a.mat", {"X": rows, "labels": np.arange(12), "fps": 30, "by": "me"})
    with h5py.File("features/b.mat", "w", userblock_size=512) as file:
        file["features"], file["scores"] = rows.T, np.eye(12)
    with Path("features/b.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    assert content(".") == expected
    savemat("features/a.mat", {"X": rows, "S": rows})
    with pytest.raises(InputError, match=r"row 2.*Name the right matrix 'features'"):
        content(".")
    Path("features/a.mat").write_text("damaged")
    with pytest.raises(InputError, match=r"row 2.*not MATLAB's"):
        content(".")
