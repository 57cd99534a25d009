"""Jobs under srun and torchrun, and stop signals that have to wait."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import deadreckon as dr
from deadreckon.run.folder import checkpoint_steps
from deadreckon.runtime import launchers

from support.processes import free_port, ranks

ROOT = Path(__file__).parents[2]
STEP = {"SLURM_STEP_NUM_TASKS": "7", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (STEP | {"SLURM_STEP_TASKS_PER_NODE": "2(x3),1"}, (5, 7, 1, 2)),
        ({"SLURM_NTASKS": "7", "SLURM_PROCID": "0"}, (0, 1, 0, 1)),
        (STEP | {"RANK": "9", "WORLD_SIZE": "14"}, (9, 14, 0, 1)),
        (STEP | {"WORLD_SIZE": "1"}, (0, 1, 0, 1)),
        (STEP | {"SLURM_PTY_PORT": "1"}, (0, 1, 0, 1)),
    ],
    ids=["tasks", "batch script", "torchrun inside", "kept apart", "shell"],
)
def test_a_process_knows_its_place_under_slurm(variables, place, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    found = dr.ranks.rank(), dr.ranks.world_size(), dr.ranks.local_rank()
    assert (*found, launchers.local_world_size()) == place


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("gpu[07-09,12],cpu3", "gpu07"), ("a,b[1-2]", "a"), ("r[1,2]n[3-4]", "r1n3")],
)
def test_tasks_meet_on_the_first_host(hosts, first, monkeypatch):
    for name, value in (STEP | {"SLURM_STEP_NODELIST": hosts, "MASTER_PORT": "1"}).items():
        monkeypatch.setenv(name, value)
    assert launchers.meeting_point() == f"tcp://{first}:1"


COUNTS = """
import pathlib, sys, time, deadreckon as dr
with dr.Run("run") as run:
    run.restore()
    for step in run.steps(5, save_every=None):
        run.log(rank=dr.ranks.mean(dr.ranks.rank()))
        if step == 3:
            pathlib.Path(f"waiting-{dr.ranks.rank()}").touch()
            while not pathlib.Path("go").exists():
                time.sleep(0.01)
"""

SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
export SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@"
wait $!
"""


def wait_for_step_3(process):
    while len(list(Path().glob("waiting-*"))) < 2:
        assert process.poll() is None
        time.sleep(0.01)


@pytest.mark.slow
def test_the_sbatch_example_runs_one_job_of_tasks_that_saves_and_requeues_at_the_warning():
    Path("script.py").write_text(COUNTS)
    for name, text in {"srun": SRUN, "scontrol": '#!/bin/sh\necho "$@" > asked'}.items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    slurm = {"PATH": f"{Path.cwd()}:{os.defpath}", "SLURM_JOB_ID": "7"}
    command = "bash", ROOT / "examples/requeue.sbatch", sys.executable, "script.py"
    with subprocess.Popen(
        command, env=os.environ | slurm | {"MASTER_PORT": str(free_port())}
    ) as job:
        wait_for_step_3(job)
        for task in psutil.Process(job.pid).children()[0].children():
            task.send_signal(signal.SIGUSR1)
        Path("go").touch()
        assert job.wait(300) == 75
    assert (Path("asked").read_text(), checkpoint_steps(Path("run"))) == ("requeue 7\n", [3])
    assert [row["rank"] for row in dr.read_metrics("run")] == [0.5] * 3


@pytest.mark.slow
@pytest.mark.recent_torch
def test_the_manuals_torchrun_line_passes_on_sigusr1_and_waits_for_the_save():
    Path("script.py").write_text(COUNTS)
    page = (ROOT / "docs/distributed.md").read_text().replace("\\\n", "")
    _, *flags, _ = shlex.split(re.search("^torchrun .*--signals-to-handle.*", page, re.M)[0])
    command = sys.executable, "-m", "torch.distributed.run", "--master-port", str(free_port())
    # The line's own flag must win over this, which would kill the ranks at once.
    impatient = os.environ | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0"}
    with subprocess.Popen([*command, *flags, "script.py"], env=impatient) as torchrun:
        wait_for_step_3(torchrun)
        torchrun.send_signal(signal.SIGUSR1)
        time.sleep(1.5)
        Path("go").touch()
        torchrun.wait(300)
    assert checkpoint_steps(Path("run")) == [3]


def test_ranks_that_name_different_folders_are_refused():
    Path("script.py").write_text("import deadreckon as dr; dr.Run(f'seed-{dr.ranks.rank()}')")
    assert all("set WORLD_SIZE=1" in process.wait().err for process in ranks(2, "script.py"))


EVALUATES = """
import datetime, time, torch.distributed as dist, deadreckon as dr
dist.init_process_group("gloo")
with dr.Run("run") as run:
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=0.1))
    for _ in run.steps(1):
        time.sleep(0.5 * dr.ranks.is_main())
    dr.ranks.on_main(lambda: time.sleep(0.5))
"""


@pytest.mark.recent_torch
def test_ranks_outlast_an_evaluation_that_is_longer_than_the_jobs_timeout():
    Path("script.py").write_text(EVALUATES)
    for process in ranks(2, "script.py"):
        process.succeed()


HANGS = """
import logging, os, pathlib, time, gymnasium, deadreckon as dr
from deadreckon.run import signals
signals.PATIENCE_SECONDS = 0.2
logging.getLogger("deadreckon").addHandler(logging.FileHandler(f"log-{dr.ranks.rank()}"))
def hang(*_):
    pathlib.Path("hung").write_text(str(os.getpid()))
    time.sleep(300)
class Stuck:
    __len__, __getitem__ = lambda self: 9, hang
class StuckEnvironment(gymnasium.Wrapper):
    step = hang
with dr.Run("run") as run:
    for step in run.steps(5, save_every=1):
        if step == 3:
            WAIT
"""
WAITS = {
    "rank": "dr.ranks.mean(1) if dr.ranks.is_main() else hang()",
    "loader": "next(dr.Batches(Stuck(), 1, workers=1))",
    "environment": "dr.Envs(lambda: StuckEnvironment(gymnasium.make('CartPole-v1')), workers=1)"
    ".step([0])",
}


@pytest.mark.parametrize("hung", WAITS)
def test_sigterm_to_a_hung_run_says_what_it_waits_for_and_a_second_one_ends_it(hung):
    Path("script.py").write_text(HANGS.replace("WAIT", WAITS[hung]))
    main, *others = ranks(2 if hung == "rank" else 1, "script.py")
    assert main.wait_until(lambda: Path("hung").exists() and Path("hung").read_text())
    stuck = psutil.Process(int(Path("hung").read_text()))
    main.signal(signal.SIGTERM)
    assert main.wait_until(lambda: "waiting for step 3" in Path("log-0").read_text())
    assert main.signal(signal.SIGTERM).wait().status == 75
    assert WAITS[hung] in Path("log-0").read_text()
    assert checkpoint_steps(Path("run")) == [1, 2]
    for other in others:
        other.signal(signal.SIGKILL).wait()
    with contextlib.suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 60
        while stuck.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)
