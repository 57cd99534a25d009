"""Scripts with one loop for each epoch, which resume exactly or say why not."""

import contextlib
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
        run.save()
        state["rate"] *= 0.5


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


@pytest.mark.parametrize("crash", [2, 5, 7, 9, 14])
def test_the_code_between_epochs_counts_once_with_no_warning(crash):
    launch(decaying, crash=crash)
    assert launch(decaying) == (launch(decaying, "whole")[0], [])


def test_a_finished_run_that_saves_each_epoch_is_extended_exactly():
    launch(decaying, epochs=2)
    assert launch(decaying) == (launch(decaying, "whole")[0], [])


@pytest.mark.parametrize(
    ("script", "crash", "reason"),
    [
        (patient, 11, "ended before it reached"),
        (skipping, 5, "skipped the code after"),
        (skipping, 13, "skipped the code after"),
        (skipping_after_a_save, 5, "skipped the code after"),
        (saving_the_best, 5, "was not called again"),
        (shuffling, 4, "random numbers"),
        (shuffling, 11, "random numbers"),
    ],
)
def test_a_resume_that_differs_says_why_and_names_the_exact_form(script, crash, reason):
    launch(script, crash=crash)
    state, [said] = launch(script)
    assert state != launch(script, "whole")[0]
    assert reason in said
    assert "one loop" in said


def test_a_phase_by_hand_after_a_loop_is_called_inexact():
    def script(run, state, train, last):
        train(4)
        state["rate"] *= 0.5
        for step in range(run.step + 1, last):
            run.save(step)

    assert launch(script, last=7)[1] == []
    assert "between the loop and save(step)" in launch(script, last=9)[1][0]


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
    assert "one loop" in caught.value.__notes__[0]


def test_a_change_after_restore_stands_though_finished_loops_follow():
    def script(run, state, train, rate, epochs):
        state["rate"] = rate
        for epoch in range(epochs):
            train(4 * epoch + 4)

    launch(script, rate=1, epochs=2)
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
    state, [said] = launch(script, x=2)
    assert state == read_part(Path("run"), "state") == first | {"x": 2}
    assert (dr.read_metrics("run")[-1]["test"], "ran again" in said) == (2, True)
