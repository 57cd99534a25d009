import json
import random
import sys
from pathlib import Path

import numpy as np
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import deadreckon as dr


def launch(tracker, stop=None):
    with dr.Run("run", config={"lr": 0.25}, seed=0, trackers=[tracker]) as run:
        run.restore()
        for step in run.steps(6, save_every=2):
            run.log(loss=step / 2, note="hello")
            if step == stop:
                return
        frames = np.arange(3 * 16 * 16).astype(np.uint8).reshape(3, 16, 16)
        run.log(clip=dr.Video(frames), picture=dr.Image(frames[0]), spread=dr.Histogram(frames))


def wandb_bytes():
    """What W&B would upload, for each offline folder."""
    return {path: path.read_bytes() for path in Path("run/wandb").glob("offline-run-*/*.wandb")}


def test_tensorboard_shows_each_step_once_after_a_resume():
    launch(dr.TensorBoard(), stop=3)
    launch(dr.TensorBoard())
    with dr.Run("run", trackers=dr.TensorBoard()) as run:
        run.log(test=0.9, step=2)
    events = EventAccumulator("run/tensorboard").Reload()
    assert [(e.step, e.value) for e in events.Scalars("loss")] == [(s, s / 2) for s in range(1, 7)]
    assert events.Images("clip")[0].encoded_image_string.startswith(b"GIF")
    assert events.Images("picture")[0].width == 16
    assert events.Histograms("spread")[0].histogram_value.num == 768


def test_wandb_keeps_one_id_for_each_job_type_across_resumes(caplog):
    launch(dr.WandB("tests", group="a-group"), stop=3)
    launch(dr.WandB("tests", group="a-group"))
    with dr.Run("run", trackers=[dr.WandB("tests", job_type="eval")]) as run:
        run.log(score=1.0, step=6)
    assert "goes on without" not in caplog.text
    ids = json.loads(Path("run/wandb.json").read_text())
    sent = wandb_bytes()
    assert {path.stem for path in sent} == {f"run-{ids['train']}", f"run-{ids['eval']}"}
    assert ids["train"] != ids["eval"]
    training = b"".join(content for path, content in sent.items() if ids["train"] in path.stem)
    for text in (b"a-group", b"0.25", b"loss", b"2.5", b"histogram", b"video-file", b"image-file"):
        assert text in training


def test_train_feeds_both_trackers(cli):
    flags = "--tensorboard", "--wandb.project", "tests", "--wandb.tags", "tag-a", "tag-b"
    assert cli("train", "muzero", "--smoke", "--dir", "run", *flags).status == 0
    assert EventAccumulator("run/tensorboard").Reload().Scalars("eval/score")
    [content] = wandb_bytes().values()
    assert all(text in content for text in (b"tag-b", b"loss/value", b"return_steps"))


def test_a_failing_tracker_neither_ends_the_run_nor_disturbs_its_streams(caplog):
    class Broken(dr.TensorBoard):
        def write(self, rows):
            random.random()
            raise ConnectionError("no route")

    launch(Broken())
    assert random.random() == random.Random(0).random()
    assert caplog.text.count("no route") == 1
    assert len(dr.read_metrics("run")) == 6


def test_a_missing_extra_is_reported_before_any_work(monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "wandb", None)
    ended = cli("train", "muzero", "--wandb.project", "tests")
    assert ended.status == 2
    assert "pip install '.[wandb]'" in ended.err
    assert not Path("runs").exists()


def test_wandb_takes_a_histogram_of_more_bins_than_it_allows(caplog):
    with dr.Run("run", trackers=dr.WandB("tests")) as run:
        run.log(spread=dr.Histogram(np.arange(3000), bins=1025), step=1)
        run.log(afterwards=1.0, step=2)
    assert "goes on without" not in caplog.text
    wandb.teardown()  # Until then, an older one keeps the end of its file in memory.
    assert all(text in b"".join(wandb_bytes().values()) for text in (b"histogram", b"afterwards"))
    assert len(json.loads(Path("run/media/spread-1.json").read_text())["counts"]) == 1025
