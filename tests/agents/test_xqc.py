import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import deadreckon as dr
from deadreckon.agents.sac.recipe import XQC
from deadreckon.envs.step import TimeStep

from support import learning
from support.tiny_envs import Drip


def learn(env, updates=150, **settings):
    return learning.learn(XQC, env, updates, **{"tau": 0.2, "lr_updates": updates} | settings)


class Paid(Drip):
    def __init__(self, terminates=False, pay=1.0):
        super().__init__(terminates)
        self.action_space, self.pay = spaces.Box(-1, 1, (1,)), pay

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.pay, *rest


gym.register("PaidTruncated-v0", Paid, max_episode_steps=1)


@pytest.mark.slow
def test_it_aims_within_lopsided_bounds():
    assert learn("Aim", 300)[2] > -0.05  # The middle of the range misses by 0.2.


@pytest.mark.parametrize("pay", [1e-4, -1e4])
@pytest.mark.parametrize(("terminates", "steps"), [(False, 2), (True, 1)])
def test_values_bootstrap_through_truncation_alone_at_any_scale(pay, terminates, steps):
    arguments = {"pay": pay, "terminates": terminates}
    agent, metrics, _ = learn("PaidTruncated-v0", 60, discount=0.5, env_kwargs=arguments)
    assert metrics["value"].item() == pytest.approx(steps * pay, rel=0.05)
    assert agent.pessimism == terminates


def test_every_unit_keeps_weights_of_length_one_and_the_critics_take_more_steps():
    agent, *_ = learn("Aim", 5, critic_steps=3)
    policy, state = agent.policy, agent.updater.optimizer.state
    for network, steps in (policy.network, 5), (policy.critics.network, 15):
        for weight in (network.weight, *(layer.weight for layer in network.layers)):
            np.testing.assert_allclose(weight.detach().norm(dim=1), 1, atol=1e-5)
            assert state[weight]["step"] == steps


def test_an_action_does_not_depend_on_the_rest_of_its_batch():
    policy = learn("Aim", 5)[0].policy
    seen = torch.rand(9, 1, 1)
    with torch.no_grad():
        torch.testing.assert_close(policy(seen)[:1], policy(seen[:1]))
        torch.testing.assert_close(policy(seen), policy.network(policy.features(seen))[0])


@pytest.mark.slow
def test_a_stack_of_images_in_a_dict_gives_the_policy_a_memory():
    assert learn("ContinuousFlash", frame_stack=2, lr=3e-3)[2] > 0.75  # Guessing earns 0.5.


@pytest.mark.parametrize("envs", [1, 64, 1_024])
def test_a_default_run_makes_about_as_many_updates_with_any_number_of_environments(envs):
    config = XQC.configure({"envs": envs})
    assert config.updates_by(config.steps) == pytest.approx(25_000, rel=0.03)
    assert config.replay_size >= 1_000 * envs


def test_discrete_actions_are_sent_to_an_agent_that_fits():
    with pytest.raises(dr.InputError, match=r"xqc needs bounded continuous actions.*Use dqn"):
        learn("CartPole-v1")


def test_the_warm_up_holds_its_actions_only_once_an_episode_has_gone_on():
    agent, rng, carry, actions = learn("Aim", 1)[0], np.random.default_rng(0), None, []
    for step in range(200):
        timestep = TimeStep(torch.zeros(500, 1), torch.full((500,), step % 150 == 0))
        with torch.no_grad():
            action, carry, *_ = agent.explore(timestep, carry, rng, step=1)
        actions.append(action[:, 0, 0])
    held = (torch.stack(actions).diff(dim=0) == 0).float().mean(1)
    assert held[:4].sum() == held[149:154].sum() == 0
    assert held[130:149].mean().item() == pytest.approx(31 / 32, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("env", "holds"), [("MountainCarContinuous-v0", 1), ("Pendulum-v1", 0)])
def test_the_warm_up_holds_its_actions_only_where_the_reward_shows_no_way(env, holds):
    settings = {"steps": 400, "warmup": 400, "replay_size": 999, "video": False}
    dr.train_agent("xqc", env=env, smoke=True, folder="run", **settings)
    held = (np.diff(dr.demos.read("run")[0].read("action"), axis=0) == 0).mean()
    assert held == pytest.approx(holds, abs=0.2)
