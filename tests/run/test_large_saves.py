"""Saves under a limit on memory, and in the background."""

import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.run import checkpoints
from deadreckon.run.folder import checkpoint_steps

from support.processes import Process

RUN = Path("run")

CAPPED = """
import resource, sys, numpy, psutil, torch, deadreckon as dr
numpy.ones((300, 300)) @ numpy.ones((300, 300))  # OpenBLAS would wait for ever for its buffer.
def allow(megabytes):
    limit = psutil.Process().memory_info().vms + megabytes * 10**6
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
with dr.Run("run", background_saves="background" in sys.argv) as run:
    model = torch.nn.Linear(3000, 4000)  # 48 MB
    model.weight.data = model.weight.data.T.contiguous().T
    ema, later = dr.EMA(model), {}
    allow(80 if "grow" in sys.argv else 30)
    done = run.restore(model=model, ema=ema, later=later)
    print(done, model.weight[-1, -1].item(), ema.model.weight[-1, -1].item())
    torch.nn.init.constant_(model.weight, 2), torch.nn.init.constant_(ema.model.weight, 3)
    if "grow" in sys.argv:
        later["moments"] = torch.ones(12 * 10**6)
    run.save(done + 1)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_saving_and_restoring_need_little_memory_and_a_lack_of_it_is_not_called_damage():
    Path("script.py").write_text(CAPPED)
    Process("script.py").succeed()
    assert Process("script.py").succeed().out.split() == ["1", "2.0", "3.0"]
    assert (
        "MemoryError: Ran out of memory while saving"
        in Process("script.py", "background").wait().err
    )
    Process("script.py", "grow").succeed()
    last = Process("script.py").wait().err.splitlines()[-1]
    assert last.startswith(
        "MemoryError: Ran out of memory while restoring the checkpoint of step 3"
    )
    assert sorted(path.name for path in RUN.glob("checkpoints/*")) == ["1", "2", "3"]


@pytest.fixture
def gate(monkeypatch):
    """Holds every write of a checkpoint until it is set."""
    event, put = threading.Event(), checkpoints._put
    monkeypatch.setattr(checkpoints, "_put", lambda *given: event.wait(60) and put(*given))
    return event


def test_a_background_save_holds_the_state_of_its_own_step_while_training_goes_on(gate):
    def add(step):
        seen = np.full((1, 2), step, np.float32)
        replay.add(seen, [0], [0], seen + 1, [False], [False])

    with dr.Run(RUN, background_saves=True) as run:
        counter, replay = torch.zeros(1), dr.Replay(16)
        run.restore(counter=counter, replay=replay)
        for step in run.steps(60, save_every=None):
            counter += 1
            add(step)  # It overwrites all the rows that were to be saved.
            if step == 20:
                run.save()
            if step == 60:
                assert checkpoint_steps(RUN) == []
                gate.set()
        assert checkpoint_steps(RUN) == [20, 60]
    assert checkpoints.read_part(RUN, "counter", 20) == 20
    replay.load_state_dict(checkpoints.read_part(RUN, "replay", 20))
    assert replay.observations(np.array(replay.rows))[:, 0].tolist() == list(range(6, 22))


def test_a_background_save_that_fails_is_raised(monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    run = dr.Run(RUN, background_saves=True)
    run.restore()
    run.save(1)
    run._state.checkpoints.wait()
    monkeypatch.setattr(checkpoints, "_put", full)
    run.save(2)
    with pytest.raises(OSError, match="No space"):
        run.close()
    assert [path.name for path in RUN.glob("checkpoints/*")] == ["1"]
    dr.Run(RUN).close()


DIES_IN_THE_BACKGROUND = """
import os, sys, threading, torch, deadreckon as dr
left, main = int(sys.argv[1]), threading.get_ident()
def die(event, arguments):
    global left
    if event in ("open", "os.rename", "os.rmdir") and threading.get_ident() != main:
        left -= 1
        if left == 0:
            os.kill(os.getpid(), 9)
with dr.Run(sys.argv[2], keep=1, background_saves=True) as run:
    counter = torch.zeros(1)
    print(run.restore(counter=counter), flush=True)
    for step in run.steps(30, save_every=10):
        counter += 1
        run.log(counter=counter)
        if step == 15:
            run._state.checkpoints.wait()
            sys.addaudithook(die)
"""


@pytest.mark.slow
def test_a_kill_at_any_stage_of_a_background_save_loses_nothing_that_was_committed():
    Path("script.py").write_text(DIES_IN_THE_BACKGROUND)
    starts = []
    for operation in range(1, 100, 2):
        assert Process("script.py", operation, operation).wait().status == -signal.SIGKILL
        starts.append(int(Process("script.py", 0, operation).succeed().out))
        assert [row["counter"] for row in dr.read_metrics(str(operation))] == list(range(1, 31))
        if starts[-3:] == [20] * 3:
            break
    assert (set(starts), starts) == ({10, 20}, sorted(starts))
