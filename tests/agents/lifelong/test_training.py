"""Whole runs, on tasks small enough to learn in a second."""

import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.lifelong.recipes import LIFELONG
from deadreckon.agents.lifelong.schedule import TaskSchedule
from deadreckon.envs.step import TimeStep

from support import processes
from support.demonstrations import SAMPLES, Reach, libero, shown
from support.lifelong import QUICK, assert_resumes_exactly, matrix, run, settings


@pytest.mark.slow
def test_replay_keeps_what_fine_tuning_forgets():
    values = settings("Left", "Right", steps=120)
    forgetful = run("sequential", values | {"method": "sequential"})
    scores = matrix("sequential")["scores"]
    assert min(scores[0][0], scores[1][1]) >= 0.9
    assert forgetful["nbt"] > 0.25
    assert run("er", values | {"method": "er"})["score"] >= 0.9


@pytest.mark.slow
def test_a_saved_policy_follows_its_instruction_with_a_heat_map_and_video_beside_it(cli):
    summary = run("run", settings("Left", "Right", steps=100, method="multitask", video=True))
    assert summary["score"] >= 0.9
    assert summary["flops"] > summary["parameters"] > 0
    assert matrix("run")["intervals"][0][0][0] == pytest.approx(0.72, abs=0.13)
    assert {path.suffix for path in Path("run/media").iterdir()} == {".png", ".mp4"}
    policy = dr.load_policy("run")
    assert policy.act([0, 0], instruction="go left")[0] < -0.5
    assert policy.act([0, 0], instruction="Go right!")[0] > 0.5
    with pytest.warns(UserWarning, match="never saw.*please"):
        policy.act([0, 0], instruction="go left please")
    with pytest.raises(dr.InputError, match="needs an instruction, such as instruction='go left'"):
        policy.act([0, 0])

    env = "support.demonstrations:Right-v0"
    assert cli("data", "collect", "run", "--env", env, "--episodes", 3).status == 0
    assert json.loads(cli("data", "info", "run.hdf5", "--json").out)["instructions"] == {
        "go right": 3
    }


def test_the_video_takes_frames_that_vary_in_size_at_a_numpy_rate(monkeypatch):
    widths = itertools.cycle([10, 20, 45])
    monkeypatch.setattr(Reach, "render", lambda _: np.zeros((20, next(widths), 3), np.uint8))
    monkeypatch.setitem(Reach.metadata, "render_fps", np.float32(12.5))
    run("run", settings("Left", steps=4, episode_limit=4, video=True))
    assert [path.name for path in Path("run/media").iterdir()] == ["tasks-4.mp4"]


def test_a_broken_renderer_and_heat_map_cost_neither_policy_nor_summary(monkeypatch, caplog):
    def broken(_):
        assert Path("run/summary.json").exists()
        raise OSError("no display")

    monkeypatch.setattr(Reach, "render", broken)
    monkeypatch.setattr("deadreckon.agents.lifelong.results.heat_map", broken)
    run("run", settings("Left", steps=4, episode_limit=4, video=True))
    assert "No video: no display" in caplog.text
    assert "No matrix: no display" in caplog.text
    assert dr.load_policy("run").act([0, 0]).shape == (2,)


@pytest.mark.slow
@pytest.mark.parametrize("temporal", ["mlp", "lstm", "transformer"])
def test_each_temporal_model_remembers_a_cue_that_one_frame_cannot(temporal):
    model = {"model.temporal": temporal, "model.history": 3, "model.layers": 1}
    values = settings("Recall", steps=80, test_episodes=40, lr=1e-2)
    assert run("remembering", values | model)["score"] == 1
    if temporal == "mlp":
        assert run("blind", values)["score"] < 0.5


def test_an_image_policy_learns_where_to_look():
    values = settings("Look", steps=40, test_episodes=40, lr=3e-3) | {"model.channels": 8}
    assert run("run", values)["score"] == 1


@pytest.mark.slow
def test_packnet_leaves_earlier_tasks_outputs_bit_for_bit():
    torch.manual_seed(0)
    values = settings("Left", "Right", "Down", method="packnet", steps=240, weight_decay=0.5)
    config, points = LIFELONG.configure(values), np.random.default_rng(0).normal(size=(20, 2))
    trainer, names, then = LIFELONG.build(config, torch.device("cpu")), [], []
    for step in range(1, 241):
        trainer.advance(step)
        if step % 80 == 0:
            names.append(trainer.spec["tasks"][len(names)]["name"])
            timestep = TimeStep(points, np.ones(20, bool), None, names[-1:] * 20)
            then.append((timestep, trainer.policy.for_task(len(then)).act(timestep, None, None)[0]))
    for timestep, actions in then:
        assert (trainer.policy.act(timestep, None, None)[0] == actions).all()
    outcome = trainer.test(Path())
    assert outcome.metrics["nbt"] == 0
    assert outcome.score >= 0.9


@pytest.mark.slow
def test_packnet_leaves_its_last_task_the_reserve_and_weights_that_can_learn():
    values = settings("Left", "Right", "Down", method="packnet", steps=60, episode_limit=2)
    trainer = LIFELONG.build(LIFELONG.configure(values), torch.device("cpu"))
    for step in range(1, 61):
        trainer.advance(step)
    pairs = trainer.policy.packing.pairs(trainer.policy.network)
    for weights, owner in (pair for pair in pairs if pair[0].ndim > 1):
        shares = owner.flatten().bincount() / owner.numel()
        assert shares.tolist() == pytest.approx([0.25, 0.25, 0.5], abs=0.01)
        assert weights.all()


def test_packnet_without_language_needs_an_instruction_or_the_name_of_the_task():
    values = settings("Left", "Right", method="packnet", steps=8, episode_limit=2)
    run("run", values | {"model.language": "none"})
    policy = dr.load_policy("run")
    with pytest.raises(dr.InputError, match="needs an instruction"):
        policy.act([0, 0])
    instructed = policy.act([0, 0], instruction="go right")
    policy.reset(task="go right")
    assert np.array_equal(policy.act([0, 0]), instructed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "phases"),
    [
        ("multitask", {7: "learn"}),
        ("agem", {10: "learn"}),
        ("ewc", {4: "learn", 5: "fisher", 8: "learn", 11: "fisher"}),
        ("packnet", {2: "learn", 3: "prune", 5: "retrain", 7: "learn", 11: "retrain"}),
    ],
)
def test_a_run_resumes_exactly_from_every_phase(method, phases):
    small = {"ewc.steps": 2, "ewc.examples": 2, "model.hidden": 8, "checks": 2, "log_every": 1}
    values = settings("Left", "Right", method=method, steps=12, episode_limit=2) | small
    values |= {"test_episodes": 1, "validation_episodes": 1, "packnet.retrain": 0.5}
    run("whole", values | {"save_every": 1, "keep": 12})
    schedule = TaskSchedule(LIFELONG.configure(values), 2)
    for step, phase in phases.items():
        assert schedule.at(step).phase == phase
        assert_resumes_exactly(step, values)


@pytest.mark.slow
def test_two_ranks_with_loader_workers_learn_together():
    values = settings("Left", "Right", steps=60, workers=1, method="multitask")
    Path("config.json").write_text(json.dumps(values))
    command = "-m", "deadreckon", "train", "lifelong", "--config", "config.json", "--dir", "run"
    for process in processes.ranks(2, *command):
        process.succeed()
    assert json.loads(Path("run/summary.json").read_text())["score"] >= 0.8


@pytest.mark.slow
def test_without_an_environment_tasks_are_scored_by_held_out_error(cli):
    values = settings("Left", "Right", steps=200, method="sequential") | {"env": None}
    summary = run("run", values)
    (first, _), (forgotten, second) = matrix("run")["scores"]
    assert max(first, second) < 0.3 < forgotten
    assert summary["nbt"] == pytest.approx((forgotten - first) / 2)
    assert "action error" in summary["measure"]
    assert (
        json.loads(cli("eval", "run", "--json").out.splitlines()[-1])["score"] == summary["score"]
    )


def test_a_run_without_environments_is_scored_in_those_that_eval_names():
    values = settings("Left", "Right", steps=200, method="multitask", order=(1, 0))
    run("run", values | {"env": None})
    assert dr.evaluate("run", env=values["env"]).score > 0.9
    with pytest.raises(dr.InputError, match="3 environments for 2 tasks"):
        dr.evaluate("run", env=[*values["env"], values["env"][0]], order=())


def test_packnet_refuses_an_instruction_that_taught_two_tasks():
    values = settings("Left", "Right", method="packnet", steps=8, episode_limit=2)
    for path in values["data"]:
        episodes = [dataclasses.replace(e, instruction="go") for e in dr.demos.read(path)]
        dr.demos.write(f"go-{path}", episodes)
    run("run", values | {"data": [f"go-{path}" for path in values["data"]]})
    policy = dr.load_policy("run")
    assert policy.tasks == ["go-Left", "go-Right"]
    with pytest.raises(dr.InputError, match="2 were taught"):
        policy.act([0, 0], instruction="go")
    with pytest.raises(dr.InputError, match="task='go-Right'"):
        policy.reset("go-Right")


def test_eval_refuses_data_whose_held_out_episodes_are_no_longer_the_same(cli):
    run("run", settings("Left", steps=4) | {"env": None})
    shown("Left", episodes=30)
    assert "has changed since training" in cli("eval", "run").err


def test_a_policy_with_one_environment_is_recorded_there(cli):
    run("run", settings("Left", steps=4, test_episodes=1, validation_episodes=1))
    assert cli("data", "collect", "run", "--episodes", 1, "--failures").status == 0


@pytest.mark.slow
def test_a_pretrained_run_is_continued_with_room_for_new_words():
    run("first", settings("Left", "Right", steps=120, method="multitask"))
    values = settings("Down", "Left", steps=8, lr=1e-9, pretrained="first")
    run("second", values)
    assert matrix("second")["scores"][1] == [0, 1]
    with pytest.raises(
        dr.InputError, match=r"pretrained policy in \S*first does not fit.*hidden 32"
    ):
        run("third", values | {"model.hidden": 16})


def test_a_libero_suite_gives_a_task_for_each_file_in_the_order_asked():
    Path("suite").mkdir()
    for name in "abc":
        libero(f"suite/{name}.hdf5", f"${name}^^ task$")
    run("run", QUICK | {"data": ["suite"], "order": [2, 0], "steps": 8})
    assert dr.load_policy("run").tasks == ["$c^^ task$", "$a^^ task$"]


def test_episodes_without_a_camera_are_left_out_and_the_policy_takes_full_size_frames(caplog):
    shutil.copytree(SAMPLES / "lerobot-2.1", "data/a")
    shutil.copytree(SAMPLES / "lerobot-3.0", "data/b")
    shutil.rmtree("data/a/videos")
    run("run", QUICK | {"data": ["data"], "steps": 4, "model.image_size": 16})
    assert "Leaving out 3 of 6 episodes, which lack 'front'" in caplog.text
    frame = np.zeros((32, 48, 3), np.uint8)
    seen = {"state": [0, 0], "front": frame, "wrist": frame}
    assert dr.load_policy("run").act(seen, instruction="open the drawer").shape == (2,)


@pytest.mark.slow
def test_babyai_trains_from_demonstrations_that_are_collected_once(cli, caplog):
    pytest.importorskip("minigrid")
    for folder, collects in ("a", True), ("b", False):
        caplog.clear()
        ended = cli("train", "lifelong", "--suite", "babyai", "--smoke", "--dir", folder)
        assert ended.status == 0, ended.err
        assert ("Collecting" in caplog.text) == collects
    policy = dr.load_policy("b")
    observation, info = gym.make("BabyAI/GoToRedBall").reset(seed=0)
    assert policy.act(observation, instruction=info["instruction"], legal=np.eye(7)[5]) == 5


def test_a_run_refuses_to_continue_on_other_demonstrations():
    values = settings("Left", steps=8)
    run("run", values)
    Path("run/summary.json").unlink()
    shown("Left", episodes=21)
    with pytest.raises(dr.InputError, match="data has changed"):
        run("run", values)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data absent.hdf5", "absent.hdf5 does not exist"),
        ("--data Left.hdf5 --suite babyai", "take the place of --suite"),
        ("--data Left.hdf5 --order 1", "the tasks are 0 to 0"),
        ("--data Left.hdf5 --inputs stat", "Did you mean 'state'"),
        ("--data Left.hdf5 --env CartPole-v1", "takes actions from Discrete(2)"),
        ("--data Left.hdf5 --env support.demonstrations:Left-v0 b", "2 environments for 1 tasks"),
        ("--data Left.hdf5 --steps 2", "at least 4 steps"),
        ("--data Left.hdf5 Recall.hdf5", "No usable episode"),
        ("--data Left.hdf5 --pretrained absent", "absent does not exist"),
        ("--env CartPole-v1", "has no scripted expert"),
    ],
)
def test_bad_input_is_explained_and_leaves_no_folder(cli, flags, message):
    shown("Left", 3), shown("Recall", 3)
    ended = cli("train", "lifelong", *flags.split())
    assert (ended.status, Path("runs").exists()) == (2, False)
    assert message in ended.err
