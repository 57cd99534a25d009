"""Scripts with one loop for each epoch, which resume exactly or say why not."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch

import deadreckon as dr
from deadreckon.run.checkpoints import read_part

pytestmark = pytest.mark.filterwarnings("ignore::deadreckon.InexactResumeWarning")


def launch(script, folder="run", crash=None, **options):
    """Runs `script(run, state, train)`, in which `train(total)` is a loop."""
    with contextlib.suppress(InterruptedError), dr.Run(folder, seed=0) as run:
        run.restore(state=(state := {"rate": 1.0, "sum": 0.0, "epoch": 0, "recent": []}))

        def train(total, scale=1):
            for step in run.steps(total, save_every=3):
                if step == crash:
                    raise InterruptedError
                state["sum"] += state["rate"] * scale
                state["recent"].append(step)

        script(run, state, train, **options)
    return state, run.inexact


def decaying(run, state, train, epochs=4):
    for epoch in range(epochs):
        state["epoch"] = epoch
        train(4 * epoch + 4)
        state["rate"] *= 0.5
        run.log({f"noise{epoch}": torch.rand(1)})
        run.save()


def patient(run, state, train):
    for epoch in range(4):
        train(4 * epoch + 4)
        if state["sum"] > 8:
            break


def skipping(run, state, train):
    for epoch in range(run.step // 4, 4):
        train(4 * epoch + 4)
        state["rate"] *= 0.5


def skipping_after_a_save(run, state, train):
    for epoch in range(run.step // 4, 4):
        train(4 * epoch + 4)
        state["rate"] *= 0.5
        run.save()


def relative(run, state, train):
    train(4)
    train(run.step + 4)


def saving_the_best(run, state, train):
    for epoch in range(4):
        train(4 * epoch + 4)
        if state["sum"] > state["epoch"]:
            state["epoch"] = state["sum"]
            run.save()
        state["rate"] *= 0.5


def shuffling(run, state, train):
    for epoch in range(4):
        train(4 * epoch + 4, torch.rand(1).item())


def stopping(run, state, train):
    for epoch in range(4):
        train(4 * epoch + 4)
        if run.stopped_early:
            break
        state["rate"] *= 0.5
        if state["sum"] > 6.5:
            run.stop_early()


def counting(run, state, train):
    for epoch in range(4):
        state["epoch"] += 1
        train(4 * epoch + 4)


@pytest.mark.parametrize("crash", [2, 5, 7, 9, 14])
@pytest.mark.parametrize("script", [decaying, saving_the_best, shuffling, stopping, counting])
def test_the_code_between_epochs_counts_once_with_no_warning(script, crash):
    launch(script, crash=crash)
    assert launch(script) == launch(script) == (launch(script, "whole")[0], [])


def test_a_finished_run_that_saves_each_epoch_is_extended_exactly():
    launch(decaying, epochs=2)
    assert launch(decaying) == (launch(decaying, "whole")[0], [])


@pytest.mark.parametrize(
    ("script", "crash", "reason"),
    [
        (patient, 11, "ended before it reached"),
        (skipping, 5, "skipped the code after"),
        (skipping, 13, "skipped the code after"),
        (relative, 7, "total has changed"),
    ],
)
def test_a_resume_that_differs_says_why(script, crash, reason):
    launch(script, crash=crash)
    state, [said] = launch(script)
    assert state != launch(script, "whole")[0]
    assert reason in said


def test_a_script_that_skips_finished_epochs_and_saves_after_each_is_exact():
    launch(skipping_after_a_save, crash=5)
    assert launch(skipping_after_a_save) == (launch(skipping_after_a_save, "whole")[0], [])


def test_a_script_that_would_miss_the_code_after_its_last_loop_is_refused(monkeypatch):
    def interrupted(run, state, train):
        skipping(run, state, train)
        raise InterruptedError

    launch(interrupted)
    with pytest.raises(dr.InputError, match="called no loop"):
        launch(skipping)
    monkeypatch.setattr(sys, "argv", ["evaluate.py"])
    assert launch(lambda *_: None)[1] == []


def test_a_phase_by_hand_after_a_loop_is_called_inexact():
    def script(run, state, train, last):
        train(4)
        state["rate"] *= 0.5
        for step in range(run.step + 1, last):
            run.save(step)

    assert launch(script, last=7)[1] == []
    assert "ran again" in launch(script, last=9)[1][0]


def test_a_longer_last_phase_is_exact():
    def script(run, state, train, total):
        train(4)
        train(total)

    launch(script, total=8)
    assert launch(script, total=12) == (launch(script, "whole", total=12)[0], [])


def test_an_error_between_finished_loops_explains_itself():
    def script(run, state, train):
        for epoch in range(4):
            train(4 * epoch + 4)
            run.log(mean=sum(state["recent"]) / len(state["recent"]), step=run.step)
            state["recent"].clear()

    launch(script, crash=11)
    with pytest.raises(ZeroDivisionError) as caught:
        launch(script)
    assert "inside its last step" in caught.value.__notes__[0]


def test_a_change_after_restore_stands_though_finished_loops_follow():
    def script(run, state, train, rate, epochs):
        state["rate"] = rate
        for epoch in range(epochs):
            train(4 * epoch + 4)

    launch(script, rate=1.0, epochs=2)
    state, [said] = launch(script, rate=10, epochs=3)
    assert (state["sum"], "changed 'state'" in said) == (48, True)


@pytest.mark.parametrize("epochs", [lambda run, state, train: train(16), decaying])
def test_a_finished_script_saves_new_work_after_its_last_loop(epochs):
    def script(run, state, train, x):
        epochs(run, state, train)
        state["x"] = x
        run.log(test=x, step=run.step)
        run.save()

    first, _ = launch(script, x=1)
    assert launch(script, x=1) == (first, [])
    state, said = launch(script, x=2)
    assert state == read_part(Path("run"), "state") == first | {"x": 2}
    assert (dr.read_metrics("run")[-1]["test"], said) == (2, [])


def test_a_resume_leaves_the_models_and_media_of_finished_epochs_alone():
    def script(run, state, train):
        for epoch in range(3):
            train(4 * epoch + 4)
            dr.save_model(f"epoch{epoch}", torch.nn.Identity(), extras=state["sum"])
            run.log(sums=dr.Histogram([state["sum"]]), step=4 * epoch + 4)

    launch(script, crash=11)
    first = Path("run/media/sums-4.json").read_text()
    launch(script)
    assert [dr.load_model(f"epoch{epoch}").extras for epoch in range(3)] == [4, 8, 12]
    assert Path("run/media/sums-4.json").read_text() == first
