import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import deadreckon as dr
from deadreckon.train.episodes import run_episodes
from deadreckon.train.evaluation import RandomPolicy

from support.equal import assert_same
from support.own_code import Walk, train, walk


class Paid(Walk):
    """It pays the action, and some noise."""

    def __init__(self, noise=0.0):
        super().__init__()
        self.noise = noise

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, action + self.noise * self.np_random.normal(), *rest


@torch.no_grad()
def good_until(last_good, trainer):
    """Makes the policy always take action 1, and after step `last_good` always action 0."""
    trainer.policy.values[-1].bias[:] = torch.tensor([-1e3, 1e3])
    if trainer.step >= last_good:
        trainer.policy.values[-1].bias.neg_()


def collapsing(env, **settings):
    hook = {"callback": lambda trainer: good_until(120, trainer)}
    return train("dqn", env, steps=160, eval_every=40, test_episodes=20, **hook, **settings)


def test_a_run_hands_over_an_earlier_policy_that_is_clearly_better():
    summary = collapsing(Paid).summary
    assert (summary["score"], summary["last_score"], summary["policy_step"]) == (4, 0, 120)
    seen = np.zeros(2, np.float32)
    assert [dr.load_policy("run", step=s).act(seen) for s in (None, "best", "last")] == [1, 1, 0]
    assert (dr.evaluate("run").score, dr.evaluate("run", step="last").score) == (4, 0)
    with pytest.raises(dr.InputError, match="is the policy of step 120"):
        dr.load_policy("run/policy", step="last")


@pytest.mark.parametrize("seed", range(4))
def test_a_lucky_validation_does_not_displace_the_last_policy(seed):
    summary = collapsing(Paid, env_kwargs={"noise": 1000.0}, seed=seed).summary
    assert (summary["policy_step"], summary["score"]) == (160, summary["last_score"])


def test_training_goes_on_from_the_last_policy_and_not_from_the_one_handed_over():
    collapsing(Paid)
    assert train("dqn", Paid, steps=200, callback=None).summary["last_score"] == 0


def test_an_episode_is_the_same_however_many_are_played_and_side_by_side():
    policy = RandomPolicy(spaces.Discrete(2))
    few, many = (
        run_episodes(policy, "CartPole-v1", count, split="test", seed=0, copies=copies).returns
        for count, copies in ((7, 2), (20, 20))
    )
    assert_same(few, many[:7])
    assert len(set(many)) > 5


@pytest.mark.slow
def test_an_episode_runs_to_the_environments_own_limit():
    def long():
        return gym.wrappers.TimeLimit(Walk(length=None), 10_500)

    policy = RandomPolicy(Walk.action_space)
    found = run_episodes(policy, long, 1, split="test", seed=0)
    assert (found.returns.tolist(), found.cut.any()) == ([10_500], False)


def test_success_is_judged_at_the_end_of_an_episode():
    slipping = walk(info=lambda self: {"success": self.t == 2})
    holding = walk(info=lambda self: {"success": self.t >= 2})
    assert train("dqn", slipping, folder="a").summary["success_rate"] == 0
    assert train("dqn", holding, folder="b").summary["success_rate"] == 1


class Changing(Walk):
    """It pays for each change of action, and shows nothing."""

    def observe(self):
        return np.zeros(2, np.float32)

    def step(self, action):
        observation, _, *rest = super().step(action)
        paid, self.last = self.t > 1 and action != self.last, action
        return observation, float(paid), *rest


def test_a_run_says_when_sampling_is_clearly_better_and_it_can_be_asked_for():
    result = train("ppo", Changing, env_kwargs={"length": 20}, test_episodes=20)
    assert result.score == 0
    assert result.summary["sampled_score"] > 5
    (warning,) = result.summary["warnings"]
    assert "sample=True" in warning
    assert dr.evaluate("run", sample=True).score == result.summary["sampled_score"]
    policy = dr.load_policy("run", sample=True)
    assert {policy.act(np.zeros(2, np.float32)) for _ in range(50)} == {0, 1}


@pytest.mark.parametrize("steps", [300, 5_000])
def test_a_short_run_has_a_learning_curve(steps):
    dr.train_agent("ppo", env=Walk, folder="run", steps=steps, test_episodes=2, video=False)
    rows = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    assert sum("eval/score" in row for row in rows) >= 3


class Far(Walk):
    """Far from 0, it pays 10 for the action that tells which side of 1,000 it showed."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def observe(self):
        self.shown = 1000 + super().observe()
        return self.shown

    def step(self, action):
        paid = 10.0 * (action == (self.shown[0] > 1000))
        observation, _, *rest = super().step(action)
        return observation, paid, *rest


def normalised():
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(Far()))


def normalised_vector():
    vector, wrappers = gym.vector.SyncVectorEnv([Far] * 8), gym.wrappers.vector
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(vector))


@pytest.mark.slow
@pytest.mark.parametrize("env", [normalised, normalised_vector])
def test_behind_normalising_wrappers_a_policy_takes_raw_observations_and_scores_raw_rewards(env):
    settings = {"steps": 2_400, "rollout_size": 200, "batch_size": 50, "lr": 0.01, "eval_every": 0}
    result = train("ppo", env, normalise_observations=False, save_every=9_000, **settings)
    assert 30 < result.score <= 40
    assert result.policy.act(np.float32([[1000.8, 1000], [999.2, 1000]])).tolist() == [1, 0]


@pytest.mark.filterwarnings("error::deadreckon.InexactResumeWarning")
def test_an_environment_that_draws_from_global_streams_resumes_and_scores_the_same():
    env = walk(observe=lambda self: np.float32([np.random.rand(), torch.rand(())]))
    train("dqn", env, folder="whole", steps=162, lr_updates=50, epsilon_steps=50)
    for steps in 82, 162:
        train("dqn", env, steps=steps, lr_updates=50, epsilon_steps=50)
    assert_same(*(dr.load_policy(run).module.state_dict() for run in ("run", "whole")))
