"""The heads that predict chunks of actions, under each method."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.lifelong.recipes import LIFELONG
from deadreckon.envs.step import TimeStep

from support.demonstrations import shown
from support.lifelong import assert_resumes_exactly, matrix, run, settings

KINDS = "mixture", "diffusion", "act"
BRIEF = {"episode_limit": 2, "test_episodes": 1, "validation_episodes": 1}


def chunked(kind, *names, **values):
    head = {"head.kind": kind, "head.width": 32, "head.layers": 1, "head.sampling_steps": 3}
    return settings(*names, **{**head, "chunk": 3, "execute": 2, "lr": 1e-2, **values})


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_head_learns_two_tasks_and_packnet_keeps_the_first_bit_for_bit(kind):
    torch.manual_seed(0)
    config = LIFELONG.configure(chunked(kind, "Left", "Right", method="packnet", steps=400))
    trainer = LIFELONG.build(config, torch.device("cpu"))
    points = np.random.default_rng(0).normal(size=(20, 2))
    timestep, actions = TimeStep(points, np.ones(20, bool), None, ["go left"] * 20), []
    for step in range(1, 401):
        trainer.advance(step)
        if step % 200 == 0:
            policy = trainer.policy.for_task(0).eval()
            actions.append(policy.act(timestep, None, np.random.default_rng(0))[0])
    assert np.array_equal(*actions)
    outcome = trainer.test(Path())
    assert outcome.metrics["nbt"] == 0
    assert outcome.score >= 0.9


@pytest.mark.slow
def test_replay_keeps_what_a_diffusion_head_would_forget():
    values = chunked("diffusion", "Left", "Right", steps=120, env=None)
    forgetful = run("sequential", values | {"method": "sequential"})
    assert run("er", values)["score"] < min(0.5, forgetful["score"] / 2)


@pytest.mark.slow
def test_a_chunk_of_discrete_actions_is_learned_from_a_history():
    values = chunked("mixture", "Recall", steps=400, lr=3e-3, execute=1) | {"model.history": 3}
    assert run("run", values)["score"] == 1
    seen = {"seen": np.eye(4)[0]}
    assert dr.load_policy("run").act(seen, legal=[False, False, True, False]) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "method", "steps"),
    [("diffusion", "ewc", [5, 8]), ("act", "agem", [8]), ("mixture", "packnet", [9])],
)
def test_a_run_with_noise_in_its_loss_resumes_exactly(kind, method, steps):
    values = chunked(kind, "Left", "Right", method=method, steps=12, log_every=1, **BRIEF)
    values |= {"ewc.steps": 2, "ewc.examples": 2}
    run("whole", values | {"save_every": 1, "keep": 12})
    for step in steps:
        assert_resumes_exactly(step, values)


def test_the_fisher_of_a_noisy_loss_is_the_same_whatever_a_rank_has_drawn():
    values = chunked("diffusion", "Left", method="ewc", steps=4, **BRIEF)
    config, estimates = LIFELONG.configure(values | {"ewc.steps": 1, "ewc.examples": 2}), []
    for rank in range(2):
        torch.manual_seed(0)
        trainer = LIFELONG.build(config, torch.device("cpu"))
        for step in 1, 2, 3:
            trainer.advance(step)
        torch.manual_seed(rank)
        estimates.append(trainer.advance(4)["ewc/fisher"])
    assert estimates[0] == estimates[1] > 0


def test_a_saved_policy_follows_its_chunk_for_as_long_as_it_is_told(cli):
    summary = run("run", chunked("diffusion", "Left", steps=4, test_episodes=2))

    def second_action(seen, **changes):
        policy = dr.load_policy("run", settings=changes)
        policy.act([0, 0])
        return policy.act(seen).tolist()

    near, far = [0, 0], [-1, 1]
    assert second_action(near) == second_action(far)
    assert second_action(near, execute=1) != second_action(far, execute=1)
    assert second_action(far, execute=1) != second_action(far, execute=1, ensembling=0.1)
    scored = json.loads(cli("eval", "run", "--json").out.splitlines()[-1])
    assert scored["score"] == summary["score"]


@pytest.mark.slow
def test_a_pretrained_head_is_not_held_to_the_actions_of_its_first_tasks():
    run("first", chunked("mixture", "Left", steps=4, **BRIEF))
    values = chunked("mixture", "Right", steps=200, pretrained="first")
    run("second", values)
    assert matrix("second")["scores"][0][0] >= 0.9
    with pytest.raises(dr.InputError, match=r"head\.kind 'mixture', and this run 'act'"):
        run("third", values | {"head.kind": "act"})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--chunk 4", "--chunk needs --head.kind"),
        ("--head.kind act --chunk 4 --execute 5", "a chunk has only 4"),
        ("--head.kind act --execute 16 --ensembling 0.1", "chunks that overlap"),
        ("--head.kind act --head.width 40", "multiple of 32"),
    ],
)
def test_settings_that_do_not_go_together_are_explained(cli, flags, message):
    ended = cli("train", "lifelong", "--data", shown("Left", 3)[0], *flags.split())
    assert (ended.status, message in ended.err) == (2, True)
