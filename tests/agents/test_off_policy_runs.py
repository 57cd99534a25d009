"""SAC and DQN from the command line: other kinds of environment, failures and resumes."""

import json
import multiprocessing
from pathlib import Path

import pytest

import deadreckon as dr
from deadreckon.envs.making import make_env
from deadreckon.run.folder import checkpoint_steps

WEIGHTS = "policy/weights.safetensors"


@pytest.fixture
def smoke(cli):
    def run(agent, env, folder, *flags):
        env = env if "-" in env else f"support.tiny_envs:{env}-v0"
        return cli("train", agent, "--smoke", "--no-video", "--env", env, "--dir", folder, *flags)

    return run


def assert_same_run(first, second):
    for name in (WEIGHTS, "metrics.jsonl", "summary.json"):
        assert Path(first, name).read_bytes() == Path(second, name).read_bytes(), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "env", "module", "flags"),
    [
        ("dqn", "MinAtar/Breakout-v1", "minatar", ["--prioritised", "--frame-stack", 2]),
        ("sac", "ContinuousFlash", "gymnasium", ["--frame-stack", 3]),
        ("sac", "InvertedPendulum-v5", "mujoco", []),
    ],
)
def test_a_run_resumed_in_workers_equals_one_that_never_stopped(smoke, agent, env, module, flags):
    pytest.importorskip(module)
    assert smoke(agent, env, "whole", *flags).status == 0
    assert smoke(agent, env, "parts", *flags, "--steps", 180).status == 0
    assert smoke(agent, env, "parts", *flags, "--workers", 2).status == 0
    assert_same_run("whole", "parts")


@pytest.mark.slow
def test_atari_needs_no_settings_and_its_policy_takes_single_frames(smoke):
    pytest.importorskip("ale_py")
    small = "--envs", 1, "--steps", 48, "--test-episodes", 1
    assert smoke("dqn", "ALE/Pong-v5", "run", *small).status == 0
    config = dr.read_config("run")
    assert (config["frame_stack"], config["clip_rewards"]) == (4, True)
    with make_env("ALE/Pong-v5") as env:
        assert env.action_space.contains(dr.load_policy("run").act(env.observation_space.sample()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "workers", "cause"),
    [
        ("raise", 0, "ZeroDivisionError: the solver diverged"),
        ("raise", 2, "ZeroDivisionError: the solver diverged"),
        ("die", 2, "worker process died (signal 9"),
    ],
)
def test_a_failing_environment_ends_the_run_with_the_cause_and_it_resumes(
    smoke, cli, failure, workers, cause
):
    smoke("dqn", "Breakable", "whole")
    Path("break").write_text(failure)
    ended = smoke("dqn", "Breakable", "broken", "--workers", workers)
    assert ended.status == 1
    assert cause in ended.err
    assert "step 140" in ended.err
    assert checkpoint_steps(Path("broken"))[-1] == 120
    assert not multiprocessing.active_children()
    Path("break").unlink()
    assert cli("resume", "broken").status == 0
    assert_same_run("whole", "broken")


def test_a_run_whose_environment_cannot_be_restored_continues_and_says_so(smoke, caplog):
    smoke("dqn", "Unseeded", "run", "--steps", 100)
    assert smoke("dqn", "Unseeded", "run").status == 0
    assert "did not repeat their episodes" in caplog.text
    assert json.loads(Path("run/summary.json").read_text())["inexact"]


@pytest.mark.parametrize(
    ("agent", "env", "flags", "message"),
    [
        ("dqn", "CartPole-v1", ["--replay-size", 10**12], "needs 45,000.0 GB"),
        ("dqn", "CartPole-v1", ["--replay-size", 3], "at least 4 for 2 environments"),
        ("dqn", "Pendulum-v1", [], "Use xqc"),
        ("sac", "CartPole-v1", [], "Use dqn"),
        ("dqn", "Wordy", [], "is not supported"),
    ],
)
def test_bad_input_leaves_neither_a_folder_nor_a_worker(smoke, agent, env, flags, message):
    ended = smoke(agent, env, "run", "--workers", 1, *flags)
    assert ended.status == 2
    assert message in ended.err
    assert not Path("run").exists()
    assert not multiprocessing.active_children()
