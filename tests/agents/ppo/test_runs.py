"""Whole runs of PPO: resumes, ranks, schedules, export and bad input."""

import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import deadreckon as dr

from support.own_code import train, walk
from support.processes import ranks
from support.stored_state import read_checkpoint

WEIGHTS = "policy/weights.safetensors"


@pytest.mark.parametrize(("env", "stack"), [("Masked", 1), ("ContinuousFlash", 3)])
def test_a_run_extended_from_the_middle_of_a_rollout_equals_an_unbroken_one(env, stack):
    settings = {"agent": "ppo", "env": f"support.tiny_envs:{env}-v0", "frame_stack": stack}
    train(**settings, steps=100, folder="whole")
    train(**settings, steps=40)
    assert len(read_checkpoint(Path("run"))[1]["rollout/reward"]) == 4
    train(**settings, steps=100)
    for name in (WEIGHTS, "metrics.jsonl", "summary.json"):
        assert Path("run", name).read_bytes() == Path("whole", name).read_bytes(), name


@pytest.mark.slow
def test_two_ranks_collect_apart_and_keep_the_same_weights_and_statistics():
    words = "-m", "deadreckon", "train", "ppo", "--smoke", "--no-video", "--dir", "run"
    for rank in ranks(2, *words, "--steps", 80):
        rank.succeed()
    first, second = json.loads(Path("run/checkpoints/80/manifest.json").read_text())["ranks"]
    assert first["model"] == second["model"]
    assert first["rollout"] != second["rollout"]


def test_the_learning_rate_follows_the_run_and_rises_again_for_an_extension():
    rates = []

    class Watched(dr.agents.PPO):
        def update(self, batch):
            rates.append(float(self.updater.optimizer.param_groups[0]["lr"]))
            return super().update(batch)

    for steps in (64, 128):
        train("ppo", learner=Watched, steps=steps, lr=0.1, lr_updates=None)
    progress = np.r_[np.arange(9) / 8, np.arange(9, 16) / 16]  # A rate is set an update ahead.
    assert rates == pytest.approx(0.005 + 0.095 * (1 + np.cos(np.pi * progress)) / 2)


def test_a_checkpoints_policy_and_a_pretrained_run_have_the_weights_and_the_statistics():
    source = train("ppo", folder="source", hidden=(5,)).policy
    earlier = dr.load_policy("source", step=80)
    handed = train("ppo", pretrained="source", seed=1, steps=2).policy
    values = {policy.analyse([0.5, 0.1]).value for policy in (source, earlier, handed)}
    assert len(values) == 1
    assert values != {0}


@pytest.mark.parametrize(
    "actions",
    [
        spaces.MultiDiscrete([20, 20], start=[3, 0]),
        spaces.Box(np.float32([[10], [-np.inf]]), np.float32([[30], [np.inf]])),
    ],
    ids=["discrete", "continuous"],
)
@pytest.mark.recent_torch
def test_an_exported_policy_acts_as_the_loaded_one(actions, cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    policy = train("ppo", walk(action_space=actions), lr=0.1).policy
    assert cli("export", "run", "--onnx", "policy.onnx").status == 0
    seen = np.random.default_rng(0).uniform(-1, 1, (20, 2)).astype(np.float32)
    wanted = np.array([policy.act(one) for one in seen])
    assert len(np.unique(wanted, axis=0)) > 1
    [found] = onnxruntime.InferenceSession("policy.onnx").run(["action"], {"observation": seen})
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 33}, r"batch_size \(33\) cannot exceed rollout_size \(32\)"),
        ({"env": walk(action_space=spaces.Box(0, 9, (1,), int))}, "or a Box of floats"),
        ({"learner": dr.agents.DQN}, "must be a subclass of PPO"),
        *(({name: 1}, "Unknown setting") for name in ("replay_size", "warmup", "updates_per_step")),
    ],
)
def test_bad_input_is_named_before_a_folder_exists(settings, message):
    with pytest.raises(dr.InputError, match=message):
        train("ppo", **settings)
    assert not Path("run").exists()


def test_a_run_shorter_than_a_rollout_says_that_it_learns_nothing(caplog):
    train("ppo", steps=31, folder="long-enough")  # Its last stride ends at step 32.
    assert "Nothing will be learned" not in caplog.text
    train("ppo", steps=30)
    assert "Nothing will be learned: a rollout takes 32 steps." in caplog.text
