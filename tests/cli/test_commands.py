import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import av
import gymnasium as gym
import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.catalogue import CATALOGUE, find_recipe
from deadreckon.run.folder import checkpoint_steps

from support.processes import deadreckon, ranks

SMOKE = "train", "muzero", "--smoke", "--no-video"
RUN = Path("runs/smoke/muzero/CartPole-v1/seed-0")
TINY = "support.tiny_envs"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_run_ends_by_saying_its_score_its_files_and_what_to_try(cli):
    ended = cli("train", "muzero", "--smoke")
    assert ended.status == 0
    assert all(part in ended.out for part in ("95% interval", "steps/s", f"deadreckon eval {RUN}"))
    assert "\x1b" not in ended.out
    assert {path.name for path in RUN.glob("[!.]*")} == {
        *("config.json", "provenance.json", "summary.json", "timing.jsonl"),
        *("metrics.jsonl", "metrics.csv", "checkpoints", "policy", "best", "media"),
    }
    with av.open(next(RUN.glob("media/*.mp4"))) as video:
        assert len(list(video.decode())) > 5

    shown = json.loads(cli("show", RUN, "--json").out)
    assert (shown["finished"], shown["step"]) == (True, 240)
    assert "95% interval" in cli("show", RUN).out
    result = json.loads(cli("eval", RUN, "--episodes", 1, "--video", "a.gif", "--json").out)
    assert (result["episodes"], result["interval"], Path("a.gif").exists()) == (1, None, True)

    policy, env = dr.load_policy(RUN), gym.make("CartPole-v1")
    policy.reset()
    observation, _ = env.reset(seed=0)
    assert env.action_space.contains(policy.act(observation))
    assert [policy.act(observation, legal=mask) for mask in np.eye(2)] == [0, 1]
    with pytest.raises(dr.InputError, match="shape"):
        policy.act([1.0])


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_score_speed_and_time_left():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "deadreckon", *SMOKE]
    subprocess.run(command, stdout=theirs, env=os.environ | {"TERM": "xterm"}, timeout=300)
    os.set_blocking(ours, False)
    screen = os.read(ours, 4096).decode()
    assert all(part in screen for part in ("━", "steps/s", "left"))


@pytest.mark.slow
def test_repeating_a_finished_run_changes_nothing_and_fresh_takes_the_next_folder(cli):
    cli(*SMOKE)
    before = contents(RUN)
    for words in (SMOKE, ("resume", RUN)):
        ended = cli(*words)
        assert (ended.status, "already finished" in ended.out) == (0, True)
    for flags, message in [
        (("--lr", 1), "lr was 0.002 and is now 1.0"),
        (("--steps", 9), "passed"),
    ]:
        ended = cli(*SMOKE, *flags)
        assert (ended.status, message in ended.err) == (2, True)
    assert cli(*SMOKE, "--fresh", "--steps", 50).status == 0
    assert contents(RUN) == before
    assert dr.read_config(f"{RUN}-2")["steps"] == 50


@pytest.mark.slow
def test_more_steps_extend_a_run_to_the_weights_of_a_longer_one(cli):
    cli(*SMOKE, "--dir", "long")
    cli(*SMOKE, "--dir", "short", "--steps", 100)
    assert cli("resume", "short", "--steps", 240).status == 0
    for name in ("policy/weights.safetensors", "metrics.jsonl", "summary.json"):
        assert Path("short", name).read_bytes() == Path("long", name).read_bytes()


@pytest.mark.slow
def test_a_signal_exits_75_and_show_says_how_to_go_on(cli):
    process = deadreckon(*SMOKE, "--steps", 1_000_000)
    process.wait_until(lambda: checkpoint_steps(RUN))
    locked = cli(*SMOKE, "--steps", 1_000_000)
    assert (locked.status, "locked" in locked.err) == (2, True)
    ended = process.signal(signal.SIGTERM).wait()
    assert (ended.status, "Traceback" in ended.err) == (75, False)
    assert f"deadreckon resume {RUN.absolute()}" in ended.out
    assert f"deadreckon resume {RUN}" in cli("show", RUN).out
    assert cli("resume", RUN, "--steps", checkpoint_steps(RUN)[-1] + 2).status == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train", "Name an agent"),
        ("train muzer", "Did you mean 'muzero'"),
        ("train muzero --env Cartpol-v1", "Did you mean 'CartPole-v1'"),
        ("train muzero --env CartPole-v9", "v9"),
        ("train muzero --env nowhere:Env-v0", "nowhere"),
        ("train muzero --env Pendulum-v1", "discrete actions"),
        (f"train muzero --env {TINY}:Wordy-v0", "not supported"),
        ("train muzero --step 5", "Did you mean '--steps'"),
        ("train muzero --simulations 5", "Did you mean '--search.simulations'"),
        ("train muzero --steps many", "many"),
        ("train muzero --steps 0", "steps must be at least 1"),
        ("train muzero --discount 1.5", "discount must be between 0 and 1"),
        ("train muzero --lr nan", "lr must be finite"),
        ("train muzero --device cuda:99", "not available"),
        ("train muzero --config none.yaml", "Cannot read none.yaml"),
        ("train muzero --dir mine", "holds other files"),
        ("train muzero --dir mine/notes.txt", "Cannot write"),
        ("train muzero --dir mine/notes.txt/run", "Cannot write"),
        ("resume mine", "not a deadreckon run"),
        ("show nowhere", "does not exist"),
        ("show mine --jsno", "Did you mean '--json'"),
        ("eval mine", "no policy.json"),
        ("eval mine --episodes 0", "from 1"),
    ],
)
def test_bad_input_gets_one_message_and_status_2_and_harms_nothing(cli, words, message):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("precious")
    ended = cli(*words.split())
    assert (ended.status, ended.out) == (2, "")
    assert message in ended.err
    assert contents(".") == {Path("mine/notes.txt"): b"precious"}
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"--env {TINY}:NanReward-v0", "step 100"),
        (f"--env {TINY}:NanObservation-v0", "step 100"),
        ("--lr 1e30", "step 4"),
    ],
)
def test_a_value_that_is_not_finite_stops_the_run_and_keeps_the_last_checkpoint(
    cli, flags, message
):
    ended = cli(*SMOKE, "--dir", "run", *flags.split())
    assert ended.status == 1
    assert all(part in ended.err for part in (message, "not finite", "is kept"))
    assert all(p.isfinite().all() for p in dr.load_policy("run").module.parameters())


def test_your_own_environment_trains_from_the_working_directory_without_rendering(caplog):
    Path("my_world.py").write_text(
        f"import gymnasium\ngymnasium.register('Mine-v0', '{TINY}:Masked', max_episode_steps=5)"
    )
    ended = deadreckon("train", "muzero", "--smoke", "--env", "my_world:Mine-v0").succeed()
    assert "No video" in ended.err


OWN_AGENT = """
import dataclasses
from deadreckon.agents.muzero.recipes import MUZERO
mine = dataclasses.replace(MUZERO, summary="Mine.")
"""


@pytest.mark.slow
def test_an_agent_from_another_module_trains_but_is_imported_only_with_consent():
    Path("my_agent.py").write_text(OWN_AGENT)
    deadreckon("train", "my_agent:mine", "--smoke", "--no-video", "--dir", "run").succeed()
    assert "Score" in deadreckon("eval", "run").succeed().out
    elsewhere = {"DEADRECKON_CACHE": "another-user"}
    assert "import the module 'my_agent'" in deadreckon("eval", "run", env=elsewhere).wait().err
    assert "Score" in deadreckon("eval", "run", "--trust", env=elsewhere).succeed().out


@pytest.mark.slow
def test_two_ranks_collect_apart_learn_together_and_resume_exactly():
    def launch(folder, steps):
        for rank in ranks(2, "-m", "deadreckon", *SMOKE, "--dir", folder, "--steps", steps):
            rank.succeed()
        return Path(folder, "policy/weights.safetensors").read_bytes()

    launch("broken", 80)
    assert launch("broken", 120) == launch("whole", 120)
    first, second = json.loads(Path("whole/checkpoints/120/manifest.json").read_text())["ranks"]
    assert first["model"] == second["model"]
    assert first["replay"] != second["replay"]


@pytest.mark.parametrize("words", ["--help", "list", "list --json", "train muzero --help"])
def test_help_and_list_load_no_numerical_library(words):
    command = [sys.executable, "-X", "importtime", "-m", "deadreckon", *words.split()]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "muzero" in ended.stdout
    imported = {line.split("|")[-1].strip() for line in ended.stderr.splitlines()}
    assert not imported & {"torch", "numpy", "numba", "gymnasium"}


@pytest.mark.parametrize("agent", CATALOGUE)
def test_help_describes_no_group_in_the_words_of_another_option(cli, agent, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    shown = cli("train", agent, "--help").out
    headings = re.findall(r" [a-z]+ options.*\n(?:\W+\n)?\W+(.*?)\W*\n", shown)
    assert headings
    assert [shown.count(heading[:40]) for heading in headings] == [1] * len(headings)


@pytest.mark.slow
def test_help_gives_the_defaults_that_the_command_would_get(cli, monkeypatch):
    def steps(*flags):
        shown = cli("train", "bc", *flags, "--help").out
        return int(re.search(r"--steps INT .*default: (\d+)", shown)[1])

    monkeypatch.setenv("COLUMNS", "400")
    recipe = find_recipe("bc")
    assert steps() == steps("--data", "mine.hdf5") == recipe.defaults.steps
    assert steps("--env", "PushT/state") == recipe.tuned["PushT/state"]["steps"] != steps()


def test_list_gives_each_agent_its_default_and_tuned_environments(cli):
    muzero = json.loads(cli("list", "--json").out)[0]
    assert (muzero["agent"], muzero["env"]) == ("muzero", "CartPole-v1")
    assert "OpenSpiel/2048" in muzero["tuned"]


@pytest.mark.slow
def test_another_opponent_makes_a_finished_alphazero_run_evaluate_again():
    common = {"env": "support.own_games:Pile", "folder": "run", "smoke": True, "video": False}
    dr.train_agent("alphazero", **common)
    again = dr.train_agent("alphazero", mcts_simulations=3, **common)
    assert not again.already_finished
    assert again.summary["measure"].endswith("with 3 simulations")


def test_training_leaves_the_callers_choice_of_kernels_as_it_was(monkeypatch):
    def seed_as_on_cuda(seed):
        dr.seed_all(seed, deterministic=True)
        raise dr.RunError("Seeded.")

    monkeypatch.setattr("deadreckon.train.driver.seed_all", seed_as_on_cuda)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with pytest.raises(dr.RunError, match="Seeded"):
            dr.train_agent("dqn", smoke=True)
        assert torch.backends.cudnn.benchmark
        assert torch.is_deterministic_algorithms_warn_only_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
