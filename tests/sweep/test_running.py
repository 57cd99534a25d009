import json
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from deadreckon.run.folder import checkpoint_steps
from deadreckon.sweep import cluster

from support.processes import deadreckon

TOY = "support.toy_agent:TOY"
SWEEP = "sweep", TOY, "--dir", "out"
RESULTS = "metrics.jsonl", "summary.json", "policy/weights.safetensors"


def is_midway(folder):
    journal = Path(folder, "metrics.jsonl")
    return journal.exists() and journal.stat().st_size > 0


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def all_end(processes):
    deadline = time.monotonic() + 60
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(is_alive, processes))


def caught_midway(folder, *flags):
    """A sweep whose run in `folder` is under way, and every process below that sweep."""
    Path("slow").touch()
    sweep = deadreckon(*SWEEP, *flags)
    assert sweep.wait_until(lambda: is_midway(folder)), sweep.wait()
    return sweep, psutil.Process(sweep.pid).children(recursive=True)


def assert_as_if_unbroken(cli, seed):
    assert cli("train", TOY, "--seed", seed, "--dir", f"whole-{seed}").status == 0
    for name in RESULTS:
        unbroken = Path(f"whole-{seed}", name).read_bytes()
        assert Path(f"out/seed-{seed}", name).read_bytes() == unbroken, name


def launches(folder):
    return len(json.loads(Path(folder, "provenance.json").read_text())["launches"])


@pytest.mark.slow
def test_a_killed_sweep_leaves_no_process_and_when_repeated_ends_like_an_unbroken_one(cli):
    flags = "--seeds", 0, 1, "--jobs", 1
    sweep, below = caught_midway("out/seed-1", *flags)
    sweep.signal(signal.SIGKILL).wait()
    assert below
    assert all_end(below)
    assert checkpoint_steps(Path("out/seed-1"))[-1] < 1000

    Path("slow").unlink()
    ended = cli(*SWEEP, *flags)
    assert ended.status == 0
    assert "1 finished, 1 to do" in ended.out
    assert [launches(f"out/seed-{seed}") for seed in (0, 1)] == [1, 2]
    for seed in (0, 1):
        assert_as_if_unbroken(cli, seed)
    assert "2 finished, 0 to do" in cli(*SWEEP, *flags, "--keep", 1).out

    refused = cli(*SWEEP, "--seeds", 3, 0, "--rate", 2)
    assert refused.status == 2
    assert "rate was 0.1 and is now 2.0" in refused.err
    assert not Path("out/seed-3").exists()


@pytest.mark.slow
def test_ctrl_c_saves_every_running_run_starts_no_other_and_leaves_no_process():
    sweep, _ = caught_midway("out/seed-1", "--seeds", 1, 2, 3, "--jobs", 2)
    assert sweep.wait_until(lambda: is_midway("out/seed-2"))
    below = psutil.Process(sweep.pid).children(recursive=True)
    ended = sweep.signal(signal.SIGINT).wait()
    assert ended.status == 75
    assert len(below) == 2
    assert not any(map(is_alive, below))
    assert all(checkpoint_steps(Path(f"out/seed-{seed}")) for seed in (1, 2))
    assert not Path("out/seed-3").exists()
    assert "3 left to do" in ended.out


def test_a_second_ctrl_c_ends_a_run_that_does_not_answer():
    Path("slow").touch()
    sweep = deadreckon(*SWEEP, "--seeds", 1)
    assert sweep.wait_until(lambda: Path("out/seed-1/.sweep.lock").exists())
    [training] = psutil.Process(sweep.pid).children()
    training.suspend()
    while sweep.signal(signal.SIGINT).alive and is_alive(training):
        time.sleep(0.2)
    assert sweep.wait().status in (75, -signal.SIGINT)
    assert not is_alive(training)


@pytest.mark.slow
def test_a_failed_run_stops_no_other_and_shows_in_the_exit_status(cli):
    for setting in (Path("out/fails=True"), Path("out/fails=False")):
        setting.mkdir(parents=True)
        (setting / "seed-5").write_text("in the way")
    ended = cli(*SWEEP, "--seeds", 5, 0, "--grid", "fails=true,false", "--jobs", 1)
    assert ended.status == 1
    assert "1 finished, 3 failed" in ended.out
    assert "The toy was told to fail." in ended.out
    assert "Cannot start" in ended.out
    assert "The toy was told to fail." in Path("out/fails=True/seed-0.log").read_text()
    assert Path("out/fails=False/seed-0/summary.json").exists()


@pytest.mark.slow
def test_a_pre_empted_cluster_job_saves_requeues_and_ends_like_an_unbroken_one(cli):
    pytest.importorskip("submitit")
    sweep, below = caught_midway("out/seed-1", "--seeds", 1, "--cluster", "local")
    [task] = [process for process in below if "submitit.core._submit" in process.cmdline()]
    task.send_signal(signal.SIGUSR2)
    assert sweep.wait_until(lambda: checkpoint_steps(Path("out/seed-1")))
    Path("slow").unlink()
    assert "1 finished" in sweep.succeed().out
    assert launches("out/seed-1") == 2
    assert "Resuming" in Path("out/seed-1.log").read_text()
    assert all_end(below)
    assert_as_if_unbroken(cli, 1)


@pytest.mark.slow
def test_ctrl_c_cancels_cluster_jobs_once_they_have_saved():
    pytest.importorskip("submitit")
    sweep, below = caught_midway("out/seed-1", "--seeds", 1, "--cluster", "local")
    assert sweep.signal(signal.SIGINT).wait().status == 75
    assert checkpoint_steps(Path("out/seed-1"))
    assert all_end(below)


def test_slurm_gets_one_array_with_the_resources_asked_for(cli, monkeypatch):
    pytest.importorskip("submitit")
    Path("bin").mkdir()
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    slurm = *SWEEP, "--seeds", 0, 1, 2, "--cluster", "slurm", "--detach"
    assert "srun" in cli(*slurm).err

    monkeypatch.setenv("PATH", os.pathsep.join([str(Path("bin").absolute()), os.defpath]))
    for name, script in {"srun": "", "sbatch": 'cp "$1" script; echo Submitted job 77'}.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    resources = "partition=gpu", "mem_gb=1.5", "gpus_per_node=1"
    ended = cli(*slurm, "--jobs", 2, "--threads", 4, "--resources", *resources)
    assert ended.status == 0
    assert "77_0, 77_1, 77_2" in ended.out
    wanted = "array=0-2%2 partition=gpu mem=1536MB gpus-per-node=1 cpus-per-task=4 time=240"
    lines = Path("script").read_text().splitlines()
    assert {f"#SBATCH --{flag}" for flag in wanted.split()} <= set(lines)


@pytest.mark.parametrize(("state", "ended"), [("SUSPENDED", False), ("NODE_FAIL", True)])
def test_a_suspended_slurm_job_has_not_ended(state, ended, monkeypatch):
    submitit = pytest.importorskip("submitit")
    Path("sacct").write_text(f"#!/bin/sh\necho 'JobID|State|NodeList'; echo '77|{state}|a'\n")
    Path("sacct").chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path.cwd()), os.defpath]))
    monkeypatch.setattr(submitit.SlurmJob, "watcher", submitit.slurm.slurm.SlurmInfoWatcher())
    handle = submitit.SlurmJob("jobs", "77")
    assert (handle.state, cluster._has_ended(handle)) == (state, ended)
