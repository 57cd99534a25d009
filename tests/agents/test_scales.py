"""The units of rewards and observations, and what a run says when its result is in doubt."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.catalogue import find_recipe

BRIEF = {"steps": 120, "envs": 4, "warmup": 60, "updates_per_step": 0.1, "batch_size": 8}
QUIET = {"eval_every": 0, "video": False}


def rescaled(name, factor):
    env = gym.wrappers.TransformReward(gym.make(name), lambda reward: factor * reward)
    unbounded = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    return gym.wrappers.TransformObservation(env, lambda seen: factor * seen, unbounded)


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent", ["dqn", "sac", "xqc", "muzero", "efficientzero", "sampled-muzero", "stochastic-muzero"]
)
def test_units_change_no_weight_and_scores_stay_raw(agent):
    name = "Pendulum-v1" if agent in ("sac", "xqc", "sampled-muzero") else "CartPole-v1"
    settings = {**BRIEF, **QUIET, "test_episodes": 2, "episode_limit": 5}
    small, large = (
        dr.train_agent(agent, env=partial(rescaled, name, factor), folder=f"x{factor}", **settings)
        for factor in (1 / 1024, 1024)  # Powers of two, which round alike.
    )
    weights = [[*run.policy.module.parameters()] for run in (small, large)]
    assert all(map(torch.equal, *weights))
    assert large.score == 1024**2 * small.score != 0


def corridor(agent, **settings):
    env = "support.tiny_envs:Corridor-v0"
    return dr.train_agent(agent, env=env, folder="run", **{**BRIEF, **QUIET, **settings}).summary


def test_a_run_that_is_no_better_than_random_play_says_so(caplog):
    summary = dr.train_agent("dqn", env="MountainCar-v0", test_episodes=2, **BRIEF, **QUIET).summary
    assert summary["score"] == summary["random_score"] == -200
    assert "no better than random play" in summary["warnings"][0]
    assert caplog.messages[-1] == summary["warnings"][0]


def test_a_run_that_has_learned_has_no_warning():
    summary = corridor("dqn", steps=800, updates_per_step=0.25, lr=0.01, hidden=(16,))
    assert summary["random_score"] < summary["score"] == 1
    assert "warnings" not in summary


@pytest.mark.parametrize(("limit", "clips"), [(0.5, True), (2.0, False), (None, False)])
def test_returns_that_a_value_limit_clips_are_named(limit, clips):
    warnings = corridor("muzero", model={"value_limit": limit}).get("warnings", [])
    assert any("model.value_limit is 0.5, and clips" in text for text in warnings) == clips
    assert sum("value_limit" in text for text in warnings) == clips


def test_a_short_run_updates_more_often_unless_told_otherwise():
    configure = find_recipe("muzero").configure
    short, long = (configure({"steps": steps}) for steps in (10_000, 200_000))
    assert short.updates_per_step > 4 * long.updates_per_step
    assert (short.eval_every, long.eval_every) == (1_000, 20_000)
    assert configure({"steps": 10_000, "updates_per_step": 0.01}).updates_per_step == 0.01


def test_random_play_can_be_left_out():
    assert "random_score" not in corridor("dqn", random_episodes=0)


@pytest.mark.parametrize(("factor", "clipped", "kept"), [(1, 0, 1), (0.001, 0, 0), (1, 1, 0)])
def test_a_pretrained_run_keeps_the_statistics_of_the_same_rewards_alone(factor, clipped, kept):
    def train(folder, factor, **settings):
        settings |= {**BRIEF, **QUIET, "test_episodes": 1, "env_kwargs": {"factor": factor}}
        env = partial(rescaled, "CartPole-v1")
        return dr.train_agent("dqn", env=env, folder=folder, **settings).policy.module.scale

    train("first", 1, clip_rewards=bool(clipped))
    scale = train("second", factor, pretrained="first")
    assert (scale.count, scale.unit) == (120 * (1 + kept), pytest.approx(factor, rel=0.3))


def test_averaged_weights_count_each_observation_once():
    result = dr.train_agent("muzero", test_episodes=1, **BRIEF, **QUIET)
    assert result.policy.module.searched.representation[0].parts[0].count == BRIEF["steps"]


@pytest.mark.parametrize(
    ("settings", "bulk"),
    [({}, 1), ({"reanalyse": 0}, 0), ({"reanalyse_every": 0}, 0), ({"reanalyse_every": 9}, 1)],
)
def test_replay_is_reanalysed_in_bulk_unless_reanalysis_is_turned_off(settings, bulk):
    assert find_recipe("efficientzero").configure(settings).reanalyses_in_bulk == bulk
