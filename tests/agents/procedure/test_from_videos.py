"""From video files and a spreadsheet to a plan."""

import json
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import deadreckon as dr
from deadreckon.agents.procedure import extraction, progress
from deadreckon.cli import main
from deadreckon.data import procedures
from deadreckon.data.procedures import footage
from deadreckon.nn.vision import VisionEncoder

from support.backbones import tiny_backbone

EXAMPLE = Path(__file__).parents[3] / "examples" / "kitchen_videos.py"
TEA = "boil water", "add tea", "pour"


def write_kitchen(*arguments):
    with mock.patch.object(sys, "argv", ["", *map(str, arguments)]):
        script = runpy.run_path(str(EXAMPLE), run_name="__main__")
    lines = map(str.strip, script["__doc__"].replace("\\\n", "").splitlines())
    return [shlex.split(line)[1:] for line in lines if line.startswith("deadreckon")]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The example's videos and its first command, with a tiny encoder in a relative folder."""
    folder = tmp_path_factory.mktemp("videos")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("DEADRECKON_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
        train, _ = write_kitchen("kitchen", "--videos", 12)
        flags = f"--encoder {tiny_backbone('eye')} --smoke --steps 200 --save-every 200"
        assert main([*train, *flags.split(), "--conformal.level", "0.6"]) == 0
    return folder


@pytest.fixture
def run(home):
    return home / "runs/smoke/procedure/kitchen-T3/seed-0"


@pytest.fixture
def kitchen(home):
    return shutil.copytree(home / "kitchen", Path("kitchen"))


@pytest.mark.download
def test_the_example_goes_from_videos_to_a_plan_in_two_commands(cli):
    train, plan = write_kitchen("kitchen", "--videos", 10)
    assert cli(*train, "--smoke", "--dir", plan[1]).status == 0
    assert " > ".join(TEA) in cli(*plan).out.splitlines()[2]


@pytest.mark.slow
def test_the_policy_alone_plans_from_a_new_video_or_two_pictures(home, run, cli):
    video = home / "kitchen/new.mp4"
    shutil.copytree(run / "policy", "alone")
    frames = list(footage.frames_at(video, [1, 7]))
    for name, frame in zip(["start.png", "goal.png"], frames, strict=True):
        Image.fromarray(frame).save(name)
    timed = cli("plan", "alone", "--video", video, "--start", "0:00", "--goal", 8, "--json")
    shown = cli("plan", "alone", "--start", "start.png", "--goal", "goal.png", "--json")
    timed, shown = (json.loads(ended.out)["plans"][0] for ended in (timed, shown))
    assert tuple(timed["steps"]) == tuple(shown["steps"]) == TEA
    found = dr.load_policy("alone").plan(frames[0], Image.fromarray(frames[1]))
    assert found.plans[0].probability == shown["probability"]


def test_two_times_in_a_video_give_the_rows_that_training_took(home, run):
    with np.load(run / "calibration.npz") as held:
        video, start, goal = (held[key][1] for key in ("video", "start", "goal"))
    rows = dr.load_policy(run).observer.rows_at(home / "kitchen" / video, "0:03", 11)
    np.testing.assert_allclose(rows, [start, goal], atol=1e-5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--video new.mp4 --start 0 --goal 0:14", "new.mp4 is 12.0 s long"),
        ("--video new.mp4 --start 5 --goal 2", "comes before the start"),
        ("--video new.mp4 --start soon --goal 2", "the start is a time, not 'soon'"),
        ("--video steps.csv --start 0 --goal 2", "Cannot read the video steps.csv"),
        ("--video new.mp4 --example 1", "not with --example"),
        ("--start 0:03 --goal 0:08", "A time needs --video"),
        ("--start new.mp4 --goal new.mp4", "Give it as --video"),
        ("--start steps.csv --goal steps.csv", "not a picture"),
    ],
)
def test_a_bad_question_is_named(home, run, cli, monkeypatch, words, message):
    monkeypatch.chdir(home / "kitchen")
    ended = cli("plan", run, *words.split())
    assert (ended.status, message in ended.err) == (2, True), ended.err


def test_a_strangers_encoder_needs_consent_and_must_be_the_trained_one(home, run, cli):
    record = Path(shutil.copytree(run / "policy", "theirs"), "policy.json")
    other = str(Path(tiny_backbone("other", seed=1)).resolve())
    content = json.loads(record.read_text())
    content["config"]["encoder"] = other
    record.write_text(json.dumps(content))
    words = "plan", "theirs", "--video", home / "kitchen/new.mp4", "--start", 0, "--goal", 8
    assert f"asks to read {other!r}" in cli(*words).err
    assert "is not the encoder this planner was trained on" in cli(*words, "--trust").err


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.unlink(), "row 10 has no video file"),
        (lambda file: file.write_bytes(b"text"), "row 10: Cannot read the video"),
        (
            lambda file: dr.viz.write_video(file, np.zeros((7, 8, 8, 3), np.uint8), fps=1),
            "row 12: the step ends at 8 s, and day-02.mp4 is 7.0 s long",
        ),
    ],
)
def test_a_bad_video_names_its_row_before_any_is_encoded(home, kitchen, cli, spoil, message):
    spoil(kitchen / "day-02.mp4")
    train = "train", "procedure", "--data", kitchen, "--encoder", home / "eye"
    for ended in (cli(*train), cli("data", "info", kitchen)):
        assert (ended.status, message in ended.err) == (2, True), ended.err
        assert "Extracting" not in ended.err
    assert not Path("runs").exists()


def test_extraction_resumes_and_redoes_only_what_changed(kitchen, capsys, monkeypatch):
    monkeypatch.setenv("DEADRECKON_CACHE", "cache")
    monkeypatch.setattr(progress, "_FIRST", 0)
    encoder = VisionEncoder(tiny_backbone("eye"))

    def extract(encoder, rate=1):
        data = extraction.with_features(procedures.read(kitchen, rate=rate), encoder, rate)
        return np.stack([*data.features()]), capsys.readouterr().err

    def stop_at_the_fourth_video(*_):
        if len(list(Path("cache").rglob("*.npz"))) == 3:
            raise KeyboardInterrupt

    with encoder.register_forward_hook(stop_at_the_fourth_video), pytest.raises(KeyboardInterrupt):
        extract(encoder)
    rows, said = extract(encoder)
    assert "from 9 of 12 videos" in said
    assert "frame 1/117" in said
    assert extract(encoder)[1] == ""
    next(Path("cache").rglob("*.npz")).write_bytes(b"damaged")
    again, said = extract(encoder)
    assert ("from 1 of 12" in said, np.array_equal(rows, again)) == (True, True)
    shutil.copy(kitchen / "day-00.mp4", kitchen / "day-01.mp4")
    changed, _ = extract(encoder)
    np.testing.assert_array_equal(changed[1], rows[0])
    np.testing.assert_allclose(extract(encoder, rate=2)[0][:, ::2], changed, atol=1e-5)
    assert "from 12 of 12" in extract(VisionEncoder(tiny_backbone("eye", seed=1)))[1]
