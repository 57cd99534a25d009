import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import deadreckon as dr
from deadreckon.run.folder import checkpoint_steps

from support.processes import Process

RUN = Path("run")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_steps_count_from_one_and_skip_what_is_done():
    for total, expected in [(3, [1, 2, 3]), (3, []), (5, [4, 5])]:
        with dr.Run(RUN) as run:
            run.restore()
            assert list(run.steps(total)) == expected


def test_a_stride_that_passes_a_multiple_is_due():
    with dr.Run(RUN, keep=None) as run:
        for step in run.steps(20, stride=3, save_every=10, log_every=5):
            run.log(x=step)
    assert checkpoint_steps(RUN) == [12, 21]
    assert [row["step"] for row in dr.read_metrics(RUN)] == [6, 12, 15, 21]


def test_nothing_is_saved_after_an_exception():
    def crash():
        with dr.Run(RUN) as run:
            for step in run.steps(9, save_every=2):
                run.log(x=1 / (4 - step))

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(ZeroDivisionError):
        crash()
    assert checkpoint_steps(RUN) == [2]
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_save_asked_for_inside_a_step_waits_for_its_end():
    state = {"n": 0}
    with contextlib.suppress(InterruptedError), dr.Run(RUN) as run:
        run.restore(state=state)
        for step in run.steps(9):
            if step == 3:
                raise InterruptedError
            run.save()
            state["n"] = step
    with dr.Run(RUN) as run:
        assert run.restore(state=state) == state["n"] == 2


def test_a_save_asked_for_before_a_break_is_made():
    with dr.Run(RUN) as run:
        for step in run.steps(9):
            if step == 3:
                run.save()
                break
    assert checkpoint_steps(RUN) == [3]


def test_a_loop_that_would_resume_without_restore_is_refused_and_cuts_nothing():
    with contextlib.suppress(ZeroDivisionError), dr.Run(RUN) as run:
        for step in run.steps(9, save_every=2):
            run.log(x=1 / (4 - step))
    with dr.Run(RUN) as run, pytest.raises(dr.InputError, match=r"restore\(\) was not called"):
        run.steps(9)
    assert len(dr.read_metrics(RUN)) == 3


@pytest.mark.filterwarnings("error")
def test_parameters_in_a_list_and_peeks_at_batches_and_two_loops_resume_exactly():
    def launch(folder, die_at=None):
        with contextlib.suppress(InterruptedError), dr.Run(folder, seed=0) as run:
            weights = [torch.zeros(1, requires_grad=True)]
            optimizer, batches = torch.optim.Adam(weights), dr.Batches(torch.arange(9.0), 2)
            run.restore(weights=weights, optimizer=optimizer, batches=batches)
            for total in (4, 12):
                next(batches), torch.rand(1)
                for step in run.steps(total, save_every=2):
                    (weights[0] - next(batches) * torch.rand(1)).square().sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    if step == die_at:
                        raise InterruptedError
        return weights[0].item()

    *_, resumed = [launch("broken", die_at) for die_at in (3, 5, 9, None)]
    assert resumed == launch("whole")


def test_a_finished_run_without_checkpoints_does_not_start_over():
    dr.Run(RUN).close()
    (RUN / "summary.json").write_text("{}")
    with dr.Run(RUN) as run, pytest.raises(dr.InputError, match="checkpoints are gone"):
        run.restore()


def test_draws_and_logs_around_the_loop_do_not_count_twice():
    def launch(folder, die_at=None):
        with contextlib.suppress(InterruptedError), dr.Run(folder, seed=1) as run:
            run.log(parameters=7)
            run.restore()
            run.log(first=torch.rand(1))
            for step in run.steps(9, save_every=2, log_every=3):
                if step == die_at:
                    raise InterruptedError
                run.log(x=torch.rand(1))
            run.log(last=torch.rand(1))

    launch("whole")
    for die_at in (2, 6, None, None):
        launch("broken", die_at)
    for name in ("metrics.jsonl", "metrics.csv"):
        assert Path("broken", name).read_bytes() == Path("whole", name).read_bytes()


def test_a_changed_setting_is_refused_with_the_difference_and_nothing_is_touched():
    dr.Run(RUN, config={"optim": {"lr": 0.1}, "log": {"every": 1}}, seed=0).close()
    before = contents(RUN)
    with pytest.raises(dr.InputError, match=r"optim\.lr was 0\.1 and is now 0\.2"):
        dr.Run(RUN, config={"optim": {"lr": 0.2}, "log": {"every": 1}})
    with pytest.raises(dr.InputError, match="seed was 0 and is now 1"):
        dr.Run(RUN, seed=1)
    assert contents(RUN) == before
    dr.Run(RUN, config={"optim": {"lr": 0.1}, "log": {"every": 5}}, may_change=["log"]).close()
    assert dr.read_config(RUN)["log"] == {"every": 5}


def test_a_folder_that_holds_something_else_is_left_alone():
    RUN.mkdir()
    (RUN / "config.json").write_text("{}")
    with pytest.raises(dr.InputError, match="holds other files"):
        dr.Run(RUN)
    assert contents(RUN) == {RUN / "config.json": b"{}"}


def test_launches_at_the_same_moment_get_different_numbered_folders():
    gate = threading.Barrier(16)
    with ThreadPoolExecutor(16) as pool:
        folders = list(pool.map(lambda _: (gate.wait(), dr.numbered_folder("a/run"))[1], range(16)))
    assert {folder.name for folder in folders} == {"run", *(f"run-{n}" for n in range(2, 17))}


def test_a_changed_condition_continues_and_says_that_it_is_inexact():
    with dr.Run(RUN) as run:
        list(run.steps(2))
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        with dr.Run(RUN) as run:
            with pytest.warns(dr.InexactResumeWarning, match="threads was") as warned:
                run.restore()
            assert warned[0].filename == __file__
            assert list(run.steps(3)) == [3]
        with dr.Run(RUN) as run:
            run.restore()
            assert "at step 2, threads" in run.inexact[0]
    finally:
        torch.set_num_threads(threads)


KERNELS = """
import sys, torch, deadreckon as dr
with dr.Run("run", seed=0) as run:
    run.restore(weight=(weight := torch.randn(64, 64)))
    print(hash(tuple((weight @ weight).flatten().tolist())), run.inexact)
    list(run.steps(1))
"""


@pytest.mark.slow
def test_other_math_kernels_make_a_resume_inexact():
    def launch(**variables):
        command = [sys.executable, "-c", KERNELS]
        return subprocess.check_output(command, env=os.environ | variables, text=True).split(" ", 1)

    (product, _), (other, reasons) = launch(), launch(MKL_CBWR="COMPATIBLE")
    if product == other:
        pytest.skip("needs MKL, on a processor where MKL_CBWR changes a product")
    assert "math kernels" in reasons


def test_provenance_has_the_command_and_versions_but_no_secret(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "hunter2")
    secrets = ["--hf-token", "hunter2", "api_key=hunter2", "--data=s3://me:hunter2@bucket"]
    monkeypatch.setattr(sys, "argv", ["train.py", "--max-tokens", "5", *secrets])
    Path("a").touch()
    for words in ("init -q", "add a", "-c user.name=t -c user.email=t@t.test commit -qm a"):
        subprocess.run(["git", *words.split()], check=True)
    Path("a").write_text("changed")
    dr.Run(RUN).close()
    text = (RUN / "provenance.json").read_text()
    [launch] = json.loads(text)["launches"]
    assert "hunter2" not in text
    assert launch["command"][:3] == ["train.py", "--max-tokens", "5"]
    assert launch["conditions"]["torch"] == torch.__version__
    assert (len(launch["git"]["commit"]), launch["git"]["dirty"]) == (40, True)


WAITS = """
import os, pathlib, sys, time, deadreckon as dr
def wait():
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
with dr.Run("run") as run:
    if "fork" in sys.argv and os.fork() == 0:
        wait()
        os._exit(0)
    for step in run.steps(5, save_every=None):
        if step == 3:
            pathlib.Path("waiting").touch()
            wait()
        run.log(x=step)
"""


@pytest.fixture
def waiting(tmp_path):
    """Starts a process that is held inside its third step until the file "go" appears."""

    def start(*words):
        Path("script.py").write_text(WAITS)
        process = Process("script.py", *words)
        assert process.wait_until(Path("waiting").exists)
        return process

    yield start
    (tmp_path / "go").touch()


def test_a_second_process_is_refused_but_a_dead_one_and_its_workers_are_no_obstacle(waiting):
    holder = waiting("fork")
    with pytest.raises(dr.InputError, match="locked"):
        dr.Run(RUN)
    holder.signal(signal.SIGKILL).wait()
    with dr.Run(RUN) as run:
        assert run.restore() == 0


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_finishes_the_step_saves_and_exits_75(waiting, name):
    process = waiting().signal(getattr(signal, name))
    Path("go").touch()
    assert process.wait().status == 75
    assert checkpoint_steps(RUN) == [3]
    assert [row["x"] for row in dr.read_metrics(RUN)] == [1, 2, 3]


def test_a_second_ctrl_c_stops_at_once_without_saving(waiting):
    process = waiting()
    process.wait_until(lambda: not process.signal(signal.SIGINT))
    assert process.wait().status != 0
    assert checkpoint_steps(RUN) == []
