import io
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

import deadreckon as dr
from deadreckon.run.folder import checkpoint_steps

from support.processes import Process, free_port, ranks

EXAMPLES = Path(__file__).parents[1] / "examples"


def reaches(folder, step):
    return lambda: max(checkpoint_steps(Path(folder)), default=0) >= step


def assert_same_runs(a, b):
    for name in ("model.safetensors", "metrics.jsonl"):
        assert Path(a, name).read_bytes() == Path(b, name).read_bytes(), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "kills", "metric", "learned"),
    [("supervised", (25, 150), "accuracy", 0.97), ("own_agent", (2000, 9000), "success", 0.25)],
)
def test_a_users_loop_learns_and_resumes_exactly_after_sigkill(example, kills, metric, learned):
    script = EXAMPLES / f"{example}.py"
    Process(script, "--dir", "whole").succeed()
    assert dr.read_metrics("whole")[-1][metric] > learned
    for step in kills:
        process = Process(script, "--dir", "killed")
        process.wait_until(reaches("killed", step))
        assert process.signal(signal.SIGKILL).wait().status == -signal.SIGKILL
    Process(script, "--dir", "killed").succeed()
    assert_same_runs("whole", "killed")


@pytest.mark.slow
def test_sigterm_to_the_whole_group_spares_the_loaders_workers_until_it_has_saved():
    command = sys.executable, EXAMPLES / "supervised.py", "--dir", "run", "--steps", "1000000"
    with subprocess.Popen(command, start_new_session=True) as process:
        while not checkpoint_steps(Path("run")) and process.poll() is None:
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(timeout=300) == 75


@pytest.mark.slow
def test_two_ranks_resume_exactly_after_one_is_killed_or_asked_to_stop():
    script = EXAMPLES / "distributed.py"
    meeting = "--master-addr", "127.0.0.1", "--master-port", str(free_port())
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *meeting
    subprocess.run([*torchrun, script, "--dir", "whole"], check=True, timeout=300)
    assert dr.read_metrics("whole")[-1]["loss"] < 0.15

    first, second = ranks(2, script, "--dir", "killed")
    second.wait_until(reaches("killed", 25))  # Mid-epoch, with half a gradient accumulated.
    assert second.signal(signal.SIGKILL).wait().status == -signal.SIGKILL
    assert first.wait().status != 0

    first, second = ranks(2, script, "--dir", "killed")
    second.wait_until(reaches("killed", 125))
    assert (second.signal(signal.SIGTERM).wait().status, first.wait().status) == (75, 75)

    for process in ranks(2, script, "--dir", "killed"):
        process.succeed()
    assert_same_runs("whole", "killed")


@pytest.mark.slow
@pytest.mark.recent_torch
def test_two_fsdp_ranks_resume_exactly_after_one_is_killed():
    script = EXAMPLES / "sharded.py"
    for process in ranks(2, script, "--dir", "whole", "--steps", 100):
        process.succeed()
    assert dr.read_metrics("whole")[-1]["loss"] < 0.3

    first, second = ranks(2, script, "--dir", "killed", "--steps", 100)
    second.wait_until(reaches("killed", 25))  # With half a gradient accumulated.
    assert second.signal(signal.SIGKILL).wait().status == -signal.SIGKILL
    assert first.wait().status != 0
    for process in ranks(2, script, "--dir", "killed", "--steps", 100):
        process.succeed()
    assert_same_runs("whole", "killed")


@pytest.mark.slow
def test_epochs_over_a_loader_stop_early_and_resume_exactly_after_sigterm_to_the_group():
    script = EXAMPLES / "epochs.py"
    Process(script, "--dir", "whole").succeed()
    assert dr.read_metrics("whole")[-1]["step"] < 50 * 32
    with subprocess.Popen([sys.executable, script, "--dir", "run"], start_new_session=True) as job:
        while not reaches("run", 50)() and job.poll() is None:
            time.sleep(0.01)
        os.killpg(job.pid, signal.SIGTERM)
        assert job.wait(timeout=300) == 75
    for _ in range(2):
        Process(script, "--dir", "run").succeed()
    assert_same_runs("whole", "run")


@pytest.mark.slow
def test_a_run_continues_at_another_world_size_and_says_that_it_is_inexact():
    script = EXAMPLES / "distributed.py"
    alone = Process(script, "--dir", "run")
    alone.wait_until(reaches("run", 25))
    assert alone.signal(signal.SIGTERM).wait().status == 75

    first, second = ranks(2, script, "--dir", "run")
    first.wait_until(reaches("run", 150))
    assert "inexact: world size was 1 and is now 2" in first.signal(signal.SIGTERM).wait().err
    assert second.wait().status == 75

    assert "world size was 2 and is now 1" in Process(script, "--dir", "run").succeed().err
    assert [row["step"] for row in dr.read_metrics("run")] == list(range(10, 301, 10))


@pytest.mark.slow
def test_a_hydra_config_is_stored_resolved():
    command = [sys.executable, EXAMPLES / "hydra_config.py", "optimizer.lr=0.05"]
    subprocess.run(command, check=True, timeout=300)
    [folder] = Path("runs/hydra").iterdir()
    config = dr.read_config(folder)
    assert (config["optimizer"]["lr"], config["save_every"]) == (0.05, 100)
    assert dr.read_metrics(folder)[-1]["loss"] < 1e-3


@pytest.mark.slow
def test_a_new_agent_gets_the_command_line_and_learns(cli, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    flags = "--dir", "run", "--no-video", "--eval-every", 0
    assert cli("train", "new_agent:SOFT_Q", "--steps", 10_000, *flags).status == 0
    assert json.loads(cli("eval", "run", "--json").out)["score"] > 66  # Three times random play.


@pytest.mark.slow
def test_the_main_job_on_a_users_problem_is_killed_resumes_exactly_and_loads_its_best_policy():
    script, run = EXAMPLES / "own_problem.py", Path("runs/muzero/Coins/seed-0")
    assert len(script.read_text().splitlines()) < 25
    printed = Process(script).succeed().out.splitlines()[-1]
    assert float(printed.split()[0]) > -2.6  # The fewest coins average 2.3, and random play 5.
    whole = run.rename("whole")
    for step in (1_000, 3_000):
        process = Process(script)
        process.wait_until(reaches(run, step))
        assert process.signal(signal.SIGKILL).wait().status == -signal.SIGKILL
    assert Process(script).succeed().out.splitlines()[-1] == printed
    for name in ("policy/weights.safetensors", "best/weights.safetensors", "metrics.jsonl"):
        assert (run / name).read_bytes() == (whole / name).read_bytes(), name


@pytest.mark.slow
def test_a_users_game_trains_resumes_exactly_and_can_be_played(cli, monkeypatch):
    script, flags = EXAMPLES / "own_game.py", ("--smoke", "--dir")
    assert len(script.read_text().splitlines()) < 60
    Process(script, *flags, "whole").succeed()
    process = Process(script, *flags, "run")
    process.wait_until(reaches("run", 70))
    assert process.signal(signal.SIGKILL).wait().status == -signal.SIGKILL
    Process(script, *flags, "run").succeed()
    for name in ("policy/weights.safetensors", "metrics.jsonl", "summary.json"):
        assert Path("run", name).read_bytes() == Path("whole", name).read_bytes(), name
    every_cell = "".join(f"{cell}\n" for cell in range(25))
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"strength 2000\n{every_cell}"))
    said = cli("play", "run", "--env", "own_game:FourInARow").out
    assert ("Type undo or quit." in said, "You win." in said) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "flags", "metric"),
    [
        ("own_encoder", "sac --encoder own_encoder:FourierFeatures", "loss/critic"),
        ("own_model", "gumbel-muzero --model own_model:Recurrent", "loss/value"),
        ("own_loss", "dqn --learner own_loss:RewardPredicting", "loss/reward"),
    ],
)
def test_a_users_network_or_loss_trains_from_its_script_and_by_name(
    example, flags, metric, cli, monkeypatch
):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(dr, "train_agent", partial(dr.train_agent, smoke=True, video=False))
    result = runpy.run_path(f"{EXAMPLES / example}.py", run_name="__main__")["result"]
    assert metric in dr.read_metrics(result.folder)[-1]
    assert f"deadreckon train {flags}\n" in (EXAMPLES / f"{example}.py").read_text()
    assert cli("train", *flags.split(), "--smoke", "--no-video", "--dir", "run").status == 0
    assert dr.evaluate("run").score == result.score


@pytest.mark.slow
def test_corrections_are_recorded_beside_the_policys_own_steps_and_fine_tuned_on():
    Process(EXAMPLES / "corrections.py", "--dir", ".", "--steps", 20, "--episodes", 2).succeed()
    flags = [episode.read("intervention") for episode in dr.demos.read("corrected.hdf5")]
    assert all(each.any() and not each.all() for each in flags)
    assert dr.read_config("second")["weight"] == ["intervention=3"]
    assert [*dr.load_policy("second").input_sizes] == ["hand", "image"]


@pytest.mark.slow
def test_the_gpu_benchmark_can_be_rehearsed_and_keeps_each_result():
    pytest.importorskip("triton")
    script = Path(__file__).parents[1] / "benchmarks" / "gpu.py"
    first = Process(script, "--rehearse", "ppo", "search").succeed().out
    assert "| gumbel | 2 |" in first
    assert Process(script, "--rehearse", "ppo", "search").succeed().out == first
