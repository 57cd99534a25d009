import contextlib
import csv
import json
import math
import tempfile
import time
import weakref
from pathlib import Path

import av
import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import deadreckon as dr
from deadreckon.run import rows as open_rows
from deadreckon.run.folder import checkpoint_steps
from deadreckon.run.journal import Journal, read_rows
from deadreckon.run.table import CsvTable

from support.equal import assert_same


def table():
    with Path("run/metrics.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_csv_gains_a_column_that_appears_later():
    with dr.Run("run") as run:
        for step in run.steps(2, save_every=1):
            run.log({"loss": 0.5} if step == 1 else {"loss": 0.25, "eval": {"score": 3}})
    assert table() == [
        {"step": "1", "loss": "0.5", "eval/score": ""},
        {"step": "2", "loss": "0.25", "eval/score": "3"},
    ]


def test_text_reads_back_whole_and_stays_text_in_a_spreadsheet():
    values = {"note": 'a, "b"\r\nc é', "=name": "=1+1", "at": "@x", "negative": -1.5}
    with dr.Run("run") as run:
        run.log(values, step=1)
    assert dr.read_metrics("run") == [{"step": 1, **values}]
    assert table() == [
        {"step": "1", "note": values["note"], "'=name": "'=1+1", "at": "'@x", "negative": "-1.5"}
    ]


def test_scalars_of_every_kind_keep_their_precision_and_the_journal_stays_strict_json():
    loss = torch.tensor([0.1], dtype=torch.float64, requires_grad=True) * 3
    values = {"loss": loss, "np": np.float32(0.1), "flag": np.bool_(True), "nan": math.nan}
    values |= {"inf": -math.inf, "half": torch.tensor(1.5, dtype=torch.bfloat16), "step": 4}
    alive = weakref.ref(loss)
    with dr.Run("run") as run:
        run.log(values)
        assert (len(values), values["loss"] is loss) == (7, True)
        del loss, values
        assert alive() is None
    json.loads(Path("run/metrics.jsonl").read_text(), parse_constant=pytest.fail)
    expected = {"step": 4, "loss": 0.1 * 3, "np": float(np.float32(0.1)), "flag": True}
    expected |= {"nan": math.nan, "inf": -math.inf, "half": 1.5}
    assert_same(dr.read_metrics("run"), [expected])


@pytest.mark.gpu
def test_logging_a_gpu_tensor_does_not_wait_for_the_gpu(real_gpu):
    real_gpu("waiting")
    loss = torch.ones((), device="cuda")
    with dr.Run("run") as run:
        torch.cuda.set_sync_debug_mode("error")
        run.log(loss=loss)
        torch.cuda.set_sync_debug_mode("default")
        loss += 1
    assert dr.read_metrics("run") == [{"step": 0, "loss": 1.0}]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(open_rows, "_is_at_hand", lambda tensor: False)


def test_tensors_that_are_read_late_give_the_rows_of_those_read_at_once(request):
    def launch(folder):
        loss = torch.zeros(1)
        with dr.Run(folder) as run:
            for step in run.steps(9, log_every=4, save_every=6):
                loss += 0.1
                run.log(loss=loss if step % 3 else 1e9, count=torch.tensor(step), word="a")
            run.log(score=loss, step=9)
            run.log(score=loss * 2, step=9)
        return Path(folder, "metrics.jsonl").read_text()

    at_once = launch("cpu")
    request.getfixturevalue("as_on_a_gpu")
    assert launch("gpu") == at_once


@pytest.mark.parametrize("late", [False, True])
def test_no_save_passes_a_value_that_is_not_finite(request, late):
    def launch():
        with dr.Run("run", check_finite=True) as run:
            for step in run.steps(9, save_every=3):
                run.log(score=math.nan, step=step)
                run.log(loss=1 / torch.tensor(step - 5.0))

    if late:
        request.getfixturevalue("as_on_a_gpu")
    with pytest.raises(dr.RunError, match="loss was inf at step 5"):
        launch()
    assert checkpoint_steps(Path("run")) == [3]


def test_a_row_holds_the_mean_since_the_last_and_an_explicit_step_forces_one():
    with dr.Run("run") as run:
        for step in run.steps(7, log_every=4):
            run.log(x=step, phase=f"p{step}")
            if step == 6:
                run.log(score=9, step=step)
    assert dr.read_metrics("run") == [
        {"step": 4, "x": 2.5, "phase": "p4"},
        {"step": 6, "x": 5.5, "phase": "p6", "score": 9},
        {"step": 7, "x": 7, "phase": "p7"},
    ]


def test_reopening_keeps_earlier_rows_and_doubles_none():
    for steps in ([1, 2], [1, 2, 3]):
        with dr.Run("run") as run:
            for step in steps:
                run.log(x=step, step=step)
    assert [row["x"] for row in read_rows(Path("run/metrics.jsonl"))] == [1, 2, 3]
    with dr.Run("run") as run:
        run.log(x=20, test=0.5, step=2)
    assert [(row["x"], row["test"]) for row in table()] == [("1", ""), ("20", "0.5"), ("3", "")]


def test_outside_the_loop_values_replace_and_are_never_averaged():
    for value in (1.0, 2.0, 1.0):
        with dr.Run("run") as run:
            run.log(a=9.0, step=1)
            run.log(a=value, step=1)
            run.flush()
            assert dr.read_metrics("run") == [{"step": 1, "a": value}]
    with dr.Run("run") as run:
        run.log(b=1.0)
        with pytest.raises(dr.InputError, match="logged twice"):
            run.log(b=2.0)


def test_rows_that_a_resume_cuts_for_good_are_set_aside():
    with dr.Run("run") as run:
        list(run.steps(2))
    with dr.Run("run") as run:
        run.log(test=0.9, step=2)
    with dr.Run("run") as run:
        run.restore()
    assert list(read_rows(Path("run/metrics.cut.jsonl"))) == [{"step": 2, "test": 0.9}]
    with dr.Run("run") as run:
        run.restore()
        run.log(test=0.9, step=2)
    assert not Path("run/metrics.cut.jsonl").exists()


def test_a_loggers_rows_are_set_aside_when_training_starts_in_its_folder():
    with dr.Run("run") as run:
        run.log(loss=0.9, step=2)
    with dr.Run("run") as run:
        for step in run.steps(2):
            run.log(loss=step)
    assert list(read_rows(Path("run/metrics.cut.jsonl"))) == [{"step": 2, "loss": 0.9}]


def test_a_value_logged_between_loops_stays_at_its_own_step():
    with dr.Run("run") as run:
        for total in (2, 4):
            for _ in run.steps(total, log_every=2):
                run.log(loss=1.0)
            run.log(score=total)
    assert dr.read_metrics("run") == [{"step": n, "loss": 1, "score": n} for n in (2, 4)]


@pytest.mark.parametrize(("value", "hint"), [(torch.zeros(3), "Histogram"), ([1, 2], "list")])
def test_a_value_that_is_no_scalar_is_refused_by_name(value, hint):
    with dr.Run("run") as run, pytest.raises(dr.InputError, match=f"'odd'.*{hint}"):
        run.log(odd=value)


def test_media_become_files_and_no_columns():
    with dr.Run("run") as run:
        media = {
            "../eval/clip": dr.Video(dr.viz.video_grid([torch.rand(4, 3, 9, 9)] * 2)),
            "picture": dr.Image(torch.rand(3, 8, 10, requires_grad=True)),
            "weights": dr.Histogram(torch.tensor([0, 1, 1, math.nan]), bins=2),
            "plot": dr.viz.mean_softmax(torch.randn(5, 3)),
        }
        run.log(media, loss=1.0, step=5)
    assert table() == [{"step": "5", "loss": "1.0"}]
    with av.open("run/media/eval-clip-5.mp4") as video:
        assert len(list(video.decode())) == 4
    assert PIL.Image.open("run/media/picture-5.png").size == (10, 8)
    assert PIL.Image.open("run/media/plot-5.png").format == "PNG"
    histogram = json.loads(Path("run/media/weights-5.json").read_text())
    assert (histogram["counts"], histogram["non_finite"]) == ([1, 2], 1)


values = st.floats() | st.integers() | st.text().filter(lambda t: t not in ("NaN", "Infinity"))
names = st.text(max_size=3)


@given(st.lists(st.dictionaries(names, values, max_size=3), min_size=1, max_size=6), st.data())
def test_a_journal_torn_at_any_byte_keeps_exactly_its_whole_rows(logged, data):
    rows = [{"step": step, **row} for step, row in enumerate(logged)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "journal")
        journal = Journal(path)
        journal.append(rows)
        journal.close()
        kept = path.read_bytes()[: data.draw(st.integers(0, path.stat().st_size))]
        path.write_bytes(kept)
        journal = Journal(path)
        journal.append([{"step": 99}])
        journal.close()
        assert_same(list(read_rows(path)), [*rows[: kept.count(b"\n")], {"step": 99}])


@settings(max_examples=15)
@given(st.integers(1, 7), st.integers(2, 7), st.lists(st.integers(1, 15), max_size=3))
def test_stopping_anywhere_leaves_the_journal_of_an_unbroken_run(log_every, save_every, stops):
    def launch(folder, stop=None):
        with dr.Run(folder) as run:
            run.restore()
            for step in run.steps(15, log_every=log_every, save_every=save_every):
                run.log({"x": step / 7, f"sometimes-{step % 4}": step})
                if step == stop:
                    run.save()
                    break
        return [Path(folder, name).read_bytes() for name in ("metrics.jsonl", "metrics.csv")]

    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as broken:
        for stop in stops:
            launch(broken, stop)
        assert launch(broken) == launch(whole)


@pytest.mark.parametrize("values", [[0.1 + 0.2, 0.3], [1e20, 1e20], [0, 5e-324], [-7.0]])
def test_a_histogram_of_values_that_are_all_but_equal_counts_them(values):
    histogram = dr.Histogram(values)
    assert histogram.counts.sum() == len(values)
    assert (np.diff(histogram.edges) > 0).all()


def test_a_resume_cuts_the_table_back_without_rewriting_it(monkeypatch):
    def launch(folder, total, crash=None):
        with contextlib.suppress(InterruptedError), dr.Run(folder) as run:
            run.restore()
            for last in (4, total):
                for step in run.steps(last, save_every=3):
                    run.log(loss=1 / step, note="a\n,b")
                    if step == crash:
                        raise InterruptedError
                run.log(loss=0.0, step=run.step)
            run.log(test=total, step=run.step)
        return Path(folder, "metrics.csv").read_bytes()

    whole = launch("whole", 12)
    launch("run", 8)
    monkeypatch.setattr(CsvTable, "rebuild", pytest.fail)
    launch("run", 12, crash=11)
    assert launch("run", 12) == whole


@pytest.mark.parametrize("harm", [lambda text: text[:9], lambda text: text.replace(",", ";")])
def test_a_table_that_someone_has_changed_is_made_again(harm):
    for total in (3, 5):
        with dr.Run("run") as run:
            run.restore()
            for step in run.steps(total):
                run.log(x=step)
        rows, path = table(), Path("run/metrics.csv")
        path.write_text(harm(path.read_text()))
    assert rows == [{"step": str(n), "x": str(n)} for n in range(1, 6)]


def test_a_table_that_is_slow_to_rewrite_waits_while_new_names_keep_coming(monkeypatch):
    clock, rebuild, rebuilds = [0.0], CsvTable.rebuild, []

    def slowly(table):
        clock[0] += 2
        rebuilds.append(rebuild(table))

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(CsvTable, "rebuild", slowly)
    with dr.Run("run") as run:
        for step in run.steps(100, save_every=None):
            clock[0] += 0.5
            run.log({f"task{step}": step})
    assert len(rebuilds) <= 3
    with Path("run/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row[f"task{row['step']}"] for row in rows] == [str(n) for n in range(1, 101)]
