"""Hindsight, a critic that sees more than its actor, and actions of several kinds."""

import logging

import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.catalogue import find_recipe

from support.learning import learn
from support.problems import Bits, Peek, Reach, Shop

QUICK = {"eval_every": 0, "video": False, "random_episodes": 0, "test_episodes": 30}


@pytest.mark.slow
def test_dqn_flips_ten_bits_in_hindsight_and_not_without():
    settings = {"env": Bits, "env_kwargs": {"count": 10}, "steps": 8_000, **QUICK}
    assert dr.train_agent("dqn", folder="with", **settings).summary["success_rate"] > 0.8
    without = dr.train_agent("dqn", folder="without", hindsight=0, **settings)
    assert without.summary["success_rate"] < 0.5


class Near(Reach):
    """Random play gets to its goals, which shows that episodes go on from there."""

    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved / 4, desired / 4, info)


@pytest.mark.parametrize(("agent", "env"), [("dqn", Bits), ("sac", Near), ("xqc", Near)])
def test_a_relabelled_step_has_the_reward_and_the_end_of_its_new_goal(agent, env):
    recipe = find_recipe(agent)
    config = recipe.configure({"env": env, "envs": 4, "return_steps": 1, "batch_size": 256})
    trainer = recipe.build(config, torch.device("cpu"))
    for step in range(4, 400, 4):
        trainer.advance(step)
    trainer.source.catch_up()
    batch = dr.nested.to_numpy(trainer.agent.sample(trainer.source))
    trainer.close()
    seen, after = batch.observation, batch.next_observation
    assert np.array_equal(seen["desired_goal"], after["desired_goal"])
    goals = zip(after["achieved_goal"][:, 0], after["desired_goal"][:, 0], strict=True)
    rewards = np.array([env().compute_reward(*pair, {}) for pair in goals])
    assert batch.reward.tolist() == rewards.tolist()
    assert 0.1 < (rewards == 0).mean() < 0.9
    assert np.array_equal(batch.discount == 0, (rewards == 0) & (env is Bits))


def test_a_reward_that_compute_reward_does_not_explain_is_left_as_it_is(caplog):
    class Taxed(Reach):
        def step(self, action):
            seen, reward, *rest = super().step(action)
            return seen, reward - 5, *rest

    with caplog.at_level(logging.WARNING, "deadreckon"):
        agent, *_ = learn(find_recipe("sac"), Taxed, 3)
    assert "not relabelled" in caplog.text
    assert not agent.hindsight.is_sound


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("ppo", {"steps": 5_000, "rollout_size": 256, "batch_size": 64, "lr": 0.01}),
        ("ppo", {"steps": 8_000, "rollout_size": 256, "memory": True, "span": 2}),
        ("sac", {"steps": 2_500, "warmup": 200, "hidden": (32, 32), "batch_size": 64, "lr": 0.01}),
        ("xqc", {"steps": 2_500, "warmup": 200, "hidden": (32, 32), "batch_size": 64}),
    ],
)
def test_the_critic_sees_its_group_and_the_policy_needs_only_its_own(agent, settings, cli):
    policy = dr.train_agent(agent, env=Peek, folder="run", **QUICK, **settings).policy
    goal = np.float32([0.25])
    assert policy.act(goal) == pytest.approx(goal, abs=0.2)
    assert policy.act({"policy": goal}) == pytest.approx(goal, abs=0.2)
    assert policy.analyse(goal).value is None
    low, high = (policy.analyse({"policy": goal, "critic": np.float32([b])}) for b in (0, 4))
    assert high.value - low.value == pytest.approx(4, abs=1)
    assert high.action == low.action
    if torch.__version__ >= "2.13":
        inputs = cli("export", "run", "--onnx", "model.onnx").out
        assert "observation.policy" in inputs
        assert "critic" not in inputs


@pytest.mark.slow
def test_ppo_learns_each_part_of_a_mixed_action_under_a_mask():
    settings = {"steps": 12_000, "rollout_size": 256, "batch_size": 64, "lr": 0.01}
    result = dr.train_agent("ppo", env=Shop, folder="run", **QUICK | settings)
    assert result.score > 1.8
    seen = {"wanted": 1, "price": np.float32([3.25])}
    action = result.policy.act(seen, legal={"item": np.array([1, 0, 1])})
    assert Shop.action_space.contains(action)
    assert (action["item"], action["terms"][1].tolist()) == (3, [1, 0])
    assert action["terms"][0] == pytest.approx(3.25, abs=0.2)


@pytest.mark.parametrize("agent", ["dqn", "sac", "xqc", "muzero"])
def test_the_other_agents_name_ppo_for_mixed_actions(agent):
    with pytest.raises(dr.InputError, match="Use ppo"):
        dr.train_agent(agent, env=Shop, smoke=True)
