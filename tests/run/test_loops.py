"""The ways in which a loop ends, and the code around it."""

import collections
import contextlib
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import deadreckon as dr
from deadreckon.run.checkpoints import read_part
from deadreckon.run.folder import checkpoint_steps

from support.random_scripts import Bar

RUN = Path("run")


def bar(steps):
    """Wraps the steps in a generator, as a progress bar does."""
    yield from steps


def in_a_for_statement(run, body):
    for step in run.steps(9, save_every=None):
        if body(step):
            break


def behind_a_bar(run, body):
    for step in bar(run.steps(9, save_every=None)):
        with contextlib.nullcontext():
            if body(step):
                break


def held_by_a_variable(run, body):
    run.held = Bar(run.steps(9, save_every=None))
    for step in run.held:
        if body(step):
            break


def hidden_by_a_variable(run, body):
    run.held = enumerate(run.steps(9, save_every=None))
    for _, step in run.held:
        if body(step):
            break


SEEN = in_a_for_statement, behind_a_bar, held_by_a_variable
each_seen_loop = pytest.mark.parametrize("loop", SEEN)
each_loop = pytest.mark.parametrize("loop", [*SEEN, hidden_by_a_variable])


@each_loop
def test_a_break_keeps_its_training(loop):
    with dr.Run(RUN) as run:
        run.restore(done=(done := []))
        loop(run, lambda step: done.append(step) or step == 3)
    assert (read_part(RUN, "done"), checkpoint_steps(RUN)) == ([1, 2, 3], [3])


@each_seen_loop
@pytest.mark.parametrize("asks", [True, False])
def test_the_next_launch_goes_on_from_a_break_and_says_if_its_step_is_in_doubt(loop, asks):
    for last in (3, 5):
        with warnings.catch_warnings(action="ignore"), dr.Run(RUN) as run:
            run.restore(done=(done := []))

            def body(step, done=done, last=last, run=run):
                done.append(step)
                return step == last and not (asks and run.save())

            loop(run, body)
            done.append("after")
    assert done == [1, 2, 3, 4, 5, "after"]
    assert ["after a break" in reason for reason in run.inexact] == [True] * (not asks)


@each_seen_loop
@pytest.mark.parametrize("go_on", [dr.Run.save, lambda run: run.log(score=1)])
def test_a_break_survives_a_later_error_once_the_script_has_gone_on(loop, go_on):
    with contextlib.suppress(ZeroDivisionError), dr.Run(RUN) as run:
        loop(run, lambda step: step == 3)
        go_on(run)
        run.log(score=1 / 0)
    assert checkpoint_steps(RUN) == [3]


@each_loop
def test_a_save_asked_for_in_a_step_that_then_raises_is_not_made(loop):
    with contextlib.suppress(ZeroDivisionError), dr.Run(RUN) as run:
        loop(run, lambda step: step == 3 and not run.save() and 1 / 0)
    assert not any(RUN.glob("checkpoints/*"))


@each_seen_loop
def test_a_save_after_a_step_raised_does_not_count_that_step_and_says_so(loop):
    with dr.Run(RUN) as run:
        try:
            loop(run, lambda step: step == 3 and 1 / 0)
        except ZeroDivisionError:
            with pytest.warns(dr.InexactResumeWarning, match="step 3 raised"):
                run.save()
    with dr.Run(RUN) as run:
        run.restore()
        assert list(run.steps(4)) == [3, 4]
        assert "step 3 raised" in run.inexact[0]


def test_a_save_after_a_step_raised_leaves_an_exact_checkpoint_of_the_step_before():
    done = []
    with contextlib.suppress(OSError), dr.Run(RUN) as run:
        run.restore(done=done)
        try:
            for step in run.steps(9, save_every=2):
                done.append(step)
                if step == 3:
                    raise OSError
        finally:
            run.save(step)
    assert (read_part(RUN, "done"), checkpoint_steps(RUN), run.inexact) == ([1, 2], [2], [])


@each_loop
def test_a_loop_that_is_run_again_in_a_notebook_repeats_the_step_that_raised(loop, monkeypatch):
    with dr.Run(RUN) as run:
        with pytest.raises(ZeroDivisionError) as caught:
            loop(run, lambda step: 1 / (step - 5) > 0)
        monkeypatch.setattr(sys, "last_value", caught.value, raising=False)
        with pytest.warns(dr.InexactResumeWarning, match="step 5 raised"):
            assert list(run.steps(6)) == [5, 6]


def test_an_error_that_is_handled_inside_a_step_does_not_end_the_loop():
    with dr.Run(RUN) as run:
        for step in run.steps(4):
            try:
                run.log(x=1 / (step - 2))
            except ZeroDivisionError:
                run.save()
    assert (checkpoint_steps(RUN), run.inexact) == ([2, 4], [])


def test_a_zip_that_runs_out_ends_its_last_step_as_usual():
    with dr.Run(RUN) as run:
        for _ in range(3):
            for _, step in zip(range(2), run.steps(6, save_every=2), strict=False):
                run.log(x=step)
    assert checkpoint_steps(RUN) == [2, 4, 6]
    assert [row["x"] for row in dr.read_metrics(RUN)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("zipped", "reason"),
    [
        (lambda steps, batches: zip(steps, batches, strict=False), None),
        (lambda steps, batches: zip(batches, steps, strict=False), "put run.steps() first"),
        (lambda steps, _: zip(DataLoader(range(9)), steps, strict=False), "in dr.Cycle"),
    ],
    ids=["steps first", "batches first", "a plain loader"],
)
@pytest.mark.filterwarnings("ignore::deadreckon.InexactResumeWarning")
def test_batches_in_a_zip_resume_exactly_or_say_why_not(zipped, reason):
    for total in (2, 5):
        with dr.Run(RUN) as run:
            batches, seen = dr.Batches(torch.arange(9), 1, shuffle=False), []
            run.restore(batches=batches, seen=seen)
            for pair in zipped(run.steps(total), batches):
                seen += [each.item() for each in pair if torch.is_tensor(each)]
    assert (seen == [0, 1, 2, 3, 4]) == (reason is None)
    assert [reason in each for each in run.inexact] == [True] * (reason is not None)


def test_a_step_whose_batch_could_not_be_loaded_is_not_saved():
    loader = (1 / (4 - number) for number in range(1, 9))
    with contextlib.suppress(ZeroDivisionError), dr.Run(RUN) as run:
        for _ in zip(run.steps(8, save_every=2), loader, strict=False):
            pass
    assert checkpoint_steps(RUN) == [2]


def test_a_save_that_fails_at_a_break_is_raised():
    def train():
        with dr.Run(RUN) as run:
            run.restore(state=(state := {}))
            for _ in run.steps(9):
                state["odd"] = print
                run.save()
                break

    with pytest.raises(dr.InputError, match=r"state\.odd"):
        train()


def test_a_run_that_stopped_early_trains_no_further_when_it_is_launched_again(caplog):
    taken = []
    for total in (9, 9, 20):
        with dr.Run(RUN) as run:
            run.restore()
            for step in run.steps(total, log_every=5):
                taken.append(step)
                run.log(x=step)
                if step == 3:
                    run.stop_early()
            assert run.stopped_early
    assert (taken, checkpoint_steps(RUN)) == ([1, 2, 3], [3])
    assert dr.read_metrics(RUN) == [{"step": 3, "x": 2}]
    assert "stopped early, at step 3" in caplog.text


def test_a_resume_passes_over_a_phase_that_was_left_by_break():
    def launch(crash=None):
        with contextlib.suppress(ZeroDivisionError), dr.Run(RUN) as run:
            run.restore(phases=(phases := []))
            for step in run.steps(100):
                phases.append(1)
                if step == 2:
                    break
            for step in run.steps(6, save_every=2):
                phases.append(2 if step != crash else 1 / 0)
        return phases

    launch(crash=5)
    assert launch() == [1, 1, 2, 2, 2, 2]


def test_work_that_was_saved_after_the_loop_is_not_done_twice_by_a_resume():
    for _ in range(3):
        with contextlib.suppress(ZeroDivisionError), dr.Run(RUN) as run:
            run.restore(scale=(scale := torch.ones(1)))
            list(run.steps(2))
            scale *= 2
            run.save()
            run.log(score=1 / 0)
        assert scale == read_part(RUN, "scale") == 2


@pytest.mark.filterwarnings("ignore::deadreckon.InexactResumeWarning")
@pytest.mark.parametrize(("first", "scale", "reasons"), [(2, 2, 0), (1, 3, 1)])
def test_setup_after_restore_counts_once_but_a_new_change_stands(first, scale, reasons):
    for total, factor in [(2, first), (4, 3 if first == 1 else first)]:
        with dr.Run(RUN) as run:
            run.restore(scale=(now := torch.ones(1)))
            now *= factor
            list(run.steps(total))
    assert now == scale
    assert ["the loop changed 'scale'" in each for each in run.inexact] == [True] * reasons


def test_the_same_total_twice_says_why_nothing_runs():
    with dr.Run(RUN) as run:
        list(run.steps(2))
        with pytest.warns(UserWarning, match="counts from the start of the run"):
            assert list(run.steps(2)) == []


def test_a_loop_inside_frozen_thaws_after_a_resume_too():
    for total in (2, 4):
        with dr.Run(RUN) as run:
            run.restore(model=(model := nn.Linear(1, 1)))
            with dr.frozen(model):
                assert not any(model.weight.requires_grad for _ in run.steps(total))
            assert model.weight.requires_grad


def test_a_loop_runs_on_another_thread():
    with dr.Run(RUN) as run:
        thread = threading.Thread(target=list, args=[run.steps(3)])
        thread.start()
        thread.join()
    assert checkpoint_steps(RUN) == [3]


def test_a_run_that_this_process_has_open_says_so():
    with dr.Run(RUN), pytest.raises(dr.InputError, match="already open in this process"):
        dr.Run(RUN.absolute())
    dr.Run(RUN).close()


def test_a_save_before_the_loops_does_not_disturb_a_resume():
    def launch(folder, crash=None):
        with contextlib.suppress(ZeroDivisionError), dr.Run(folder, seed=0) as run:
            run.restore(state=(state := {"epochs": 0, "draws": []}))
            run.log(before=torch.rand(1))
            run.save()
            for epoch in range(3):
                for step in run.steps(3 * epoch + 3, save_every=1):
                    state["draws"].append(torch.rand(1).item() / (step != crash))
                state["epochs"] += 1
        return state

    launch("broken", crash=5)
    assert launch("broken") == launch("whole")


def test_rows_that_another_script_logs_and_saves_are_kept():
    with dr.Run(RUN) as run:
        list(run.steps(2))
    with dr.Run(RUN) as run:
        run.restore()
        run.log(test=0.5)
        run.flush()
        run.save()
    with dr.Run(RUN) as run:
        run.restore()
        list(run.steps(3))
    assert dr.read_metrics(RUN) == [{"step": 2, "test": 0.5}]


def test_a_loop_that_was_left_by_break_is_not_passed_over_for_ever():
    for total in (10, 20, 10):
        with dr.Run(RUN) as run:
            run.restore()
            for step in run.steps(total):
                if step % 3 == 0:
                    run.save()
                    break
    assert checkpoint_steps(RUN) == [3, 6, 9]


@pytest.mark.filterwarnings("ignore::deadreckon.InexactResumeWarning")
@each_loop
def test_a_change_after_a_break_counts_once_or_is_called_inexact(loop):
    for _ in range(2):
        with dr.Run(RUN) as run:
            run.restore(state=(state := {"x": 0}))
            loop(run, lambda step: step == 3 and not run.stop_early())
            state["x"] += 1
    hidden = loop is hidden_by_a_variable
    assert (state["x"], ["ran again" in x for x in run.inexact]) == (1 + hidden, [True] * hidden)


def test_a_loader_with_workers_is_never_called_exact():
    class Stateful(DataLoader):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    with dr.Run(RUN) as run:
        run.restore(loader=Stateful(range(9), num_workers=1))
        list(run.steps(1))
    with dr.Run(RUN) as run, pytest.warns(dr.InexactResumeWarning, match="workers of 'loader'"):
        run.restore(loader=Stateful(range(9), num_workers=1))


def test_a_defaultdict_that_was_replaced_keeps_its_factory():
    def counts():
        return collections.defaultdict(lambda: collections.defaultdict(int))

    for total in (2, 3):
        with dr.Run(RUN) as run:
            run.restore(state=(state := {"counts": counts()}))
            for step in run.steps(total):
                if step == 1:
                    state["counts"] = counts()
                state["counts"]["all"][step] += 1
                state["counts"][step][0] += 1
    assert state["counts"]["all"] == {1: 1, 2: 1, 3: 1}
