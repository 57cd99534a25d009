"""The family on environments whose true values are known."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.catalogue import find_recipe

QUICK = {"steps": 1600, "warmup": 100, "updates_per_step": 0.125, "lr_updates": 190, "lr": 0.01}
QUICK |= {"batch_size": 32, "unroll": 2, "return_steps": 3, "discount": 0.5}
QUICK |= {"model.value_limit": 4, "model.bins": 9, "search.simulations": 10}


def trained(agent, env, **changes):
    recipe = find_recipe(agent)
    config = recipe.configure({**QUICK, "env": f"support.{env}-v0", **changes})
    dr.seed_all(0)
    trainer = recipe.build(config, torch.device("cpu"))
    for step in range(config.envs, config.steps + 1, config.envs):
        trainer.advance(step)
    return trainer


def start(planner, observations):
    return planner.model.initial_inference(torch.tensor(observations))


@pytest.mark.slow
@pytest.mark.parametrize(("env", "value"), [("Truncated", 2.0), ("Terminated", 1.0)])
def test_the_value_goes_on_through_truncation_and_stops_at_termination(env, value):
    planner = trained("muzero", f"tiny_envs:{env}").policy
    assert start(planner, [[0.0]]).value.item() == pytest.approx(value, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "changes"),
    [
        ("muzero", {"priority_exponent": 0.5, "frame_stack": 2}),
        ("efficientzero", {}),
        ("gumbel-muzero", {"search.simulations": 4}),
    ],
)
def test_it_passes_up_a_small_reward_for_a_larger_later_one(agent, changes):
    trainer = trained(agent, "tiny_envs:Corridor", discount=0.9, **changes)
    assert trainer.validate()["score"] == 1


@pytest.mark.slow
def test_sampled_search_aims_a_continuous_action():
    trainer = trained(
        "sampled-muzero", "planning_envs:Dial", unroll=1, reanalyse=0.5, eval_episodes=50
    )
    assert trainer.validate()["score"] > -0.3  # Without looking, the best is -0.5.


@pytest.mark.slow
def test_stochastic_search_recovers_the_values_and_the_odds_of_a_gamble():
    changes = {"steps": 6400, "envs": 16, "lr_updates": 400, "updates_per_step": 1 / 16}
    changes |= {"batch_size": 128, "discount": 1.0, "return_steps": 1, "model.codes": 4}
    changes |= {"search.temperature_steps": 3000, "search.final_temperature": 0}
    changes |= {"replay_size": 2400}  # Values are those of the play in replay, so drop the early.
    planner = trained("stochastic-muzero", "planning_envs:Gamble", **changes).policy
    model, first = planner.model, start(planner, [0, 1, 2])
    assert planner.plan(torch.arange(3), None, np.random.default_rng(0)).action.tolist() == [
        1,
        0,
        1,
    ]
    assert first.value.tolist() == pytest.approx([1.5, 1, 3], abs=0.15)

    gambled = model.recurrent_inference(first.state[:1], torch.tensor([1]))
    odds = gambled.policy_logits[0, 2:].softmax(0)
    outcomes = model.recurrent_inference(gambled.state, torch.arange(2, 6)).value
    assert odds[outcomes > 2].sum().item() == pytest.approx(0.25, abs=0.08)
    assert (odds @ outcomes).item() == pytest.approx(1.5, abs=0.25)


@pytest.mark.parametrize(
    ("agent", "changes"),
    [
        ("muzero", {"reanalyse": 1}),
        ("gumbel-muzero", {}),
        ("stochastic-muzero", {"model.codes": 2}),
        ("sampled-muzero", {"search.samples": 3}),
    ],
)
def test_no_member_ever_takes_an_illegal_action(agent, changes):
    trainer = trained(agent, "tiny_envs:Masked", steps=240, **changes)  # It would raise.
    assert trainer.validate()["score"] > 0


@torch.no_grad()
def test_a_search_takes_rewards_from_differences_of_the_value_prefix_and_resets_it():
    planner = trained("efficientzero", "tiny_envs:Corridor", steps=8).policy
    model, action = planner.model, torch.tensor([0])
    torch.nn.init.normal_(model.reward.weight)
    steps = [start(planner, [0])]
    for _ in range(4):
        steps.append(model.recurrent_inference(steps[-1].state, action))
    for unrolled in (steps[1:3], steps[3:]):
        path = torch.stack([step.state.latent for step in unrolled], dim=1)
        rewards = torch.stack([step.reward for step in unrolled], dim=1)
        torch.testing.assert_close(rewards.cumsum(1), model.scalar(model._heads(path)[0]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "efficientzero --env MinAtar/Breakout-v1 --model.blocks 2 --frame-stack 2",
        "muzero --env MinAtar/Breakout-v1",
        "muzero --env OpenSpiel/connect_four --model.blocks 1 --test-episodes 2",
        "gumbel-muzero --env OpenSpiel/connect_four --test-episodes 2",
        pytest.param("stochastic-muzero --device cuda", marks=pytest.mark.gpu),
    ],
)
def test_images_and_boards_train_and_a_game_is_scored_against_both_opponents(cli, flags):
    assert cli("train", *flags.split(), "--smoke", "--steps", 60, "--dir", "run").status == 0
    metrics = dr.read_metrics("run")[-1]
    assert {"model/policy_entropy", "model/policy_accuracy", "search/entropy"} <= metrics.keys()
    summary = json.loads(Path("run/summary.json").read_text())
    games = [sum(value.values()) for name, value in summary.items() if name.startswith("against")]
    assert games == [2, 2] * ("connect_four" in flags)


@pytest.mark.slow
def test_codes_tell_the_outcomes_of_a_gamble_apart_and_the_baseline_cancels_their_luck():
    changes = {"steps": 2400, "discount": 1.0, "return_steps": 1, "model.codes": 4}
    trainer = trained("stochastic-muzero", "planning_envs:Gamble", batch_size=128, **changes)
    batch = trainer.agent.sample(trainer.source)
    codes = trainer.agent.unroll(batch)[0].chance.codes[:, 0].argmax(1)
    reached = batch.next_observations.view(128, -1)[:, 0]
    gambled = (batch.observation[:, 0] == 0) & (batch.action[:, 0] == 1)
    usual, lucky = (codes[gambled & (reached == state)] for state in (1, 2))
    assert (usual == lucky.mode().values).float().mean() < 0.15

    planner = trainer.policy
    planner.config = replace(planner.config, search=replace(planner.config.search, simulations=4))
    plan, model = planner.plan(torch.tensor([0]), None, np.random.default_rng(0)), planner.searched
    after = model.recurrent_inference(model.state(torch.tensor([0])), torch.tensor([1]))
    assert plan.visits.tolist() == [[2, 2]]  # Each action, and its likeliest outcome.
    assert plan.q[0, 1] == pytest.approx((after.reward + after.value).item(), abs=1e-3)
