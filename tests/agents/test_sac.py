import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions

import deadreckon as dr
from deadreckon.agents.sac.recipe import SAC
from deadreckon.train.collector import Collector

from support import learning
from support.tiny_envs import Aim, Drip


def learn(env, updates=200, **settings):
    return learning.learn(SAC, env, updates, **{"tau": 0.2} | settings)


class Steered(Drip):
    def __init__(self, bound=1, terminates=False):
        super().__init__(terminates)
        self.action_space = spaces.Box(-bound, bound, (1,))


gym.register("SteeredTruncated-v0", Steered, max_episode_steps=1)
gym.register("SteeredTerminated-v0", Steered, kwargs={"terminates": True})
gym.register("Unbounded-v0", Steered, kwargs={"bound": np.inf})


@pytest.mark.slow
def test_it_aims_within_lopsided_bounds_and_steers_its_entropy():
    _, metrics, score = learn("Aim", 400, temperature=0.1)
    assert score > -0.05  # The middle of the range misses by 0.2.
    assert metrics["entropy"].item() == pytest.approx(-1, abs=0.35)


def test_the_farthest_actions_stay_inside_float64_bounds():
    agent, *_ = learn("Aim", 1)
    extremes = agent.policy.distribution.to_env(torch.tensor([[-1.0] * 3, [1.0] * 3])).numpy()
    space = Aim.action_space
    assert all(space.contains(action) for action in extremes)
    assert extremes == pytest.approx(np.array([space.low, space.high]))


@pytest.mark.slow
@pytest.mark.parametrize(("env", "carries_on"), [("SteeredTruncated", 1), ("SteeredTerminated", 0)])
def test_values_bootstrap_with_the_entropy_bonus_through_truncation_alone(env, carries_on):
    # No policy on [-1, 1] has more entropy than log 2, and this one gets close to it.
    _, metrics, _ = learn(f"{env}-v0", discount=0.5, temperature=1, target_entropy=0.68)
    bonus = metrics["temperature"].item() * 0.68
    assert bonus > 0.3
    assert metrics["value"].item() == pytest.approx(1 + carries_on * (1 + bonus), abs=0.1)


def test_the_log_density_is_that_of_a_gaussian_through_tanh():
    policy = learn("Aim", 5)[0].policy
    features, noise = torch.randn(50, 1), torch.randn(50, 3)
    action, log_prob = policy.sample(features, noise)
    mean, log_std = policy.network(features)[0].double().chunk(2, -1)
    gaussian = distributions.Normal(mean, log_std.exp())
    squashed = distributions.TransformedDistribution(gaussian, distributions.TanhTransform())
    assert torch.allclose(squashed.log_prob(action.double()).sum(-1).float(), log_prob, atol=0.01)
    assert policy.sample(features, 1e3 * noise)[1].isfinite().all()


def test_each_of_the_three_losses_trains_its_own_weights_alone():
    agent, *_ = learn("ContinuousFlash", 10, discount=0.9, frame_stack=2)
    source, cpu = agent.make_source(), torch.device("cpu")
    with dr.Envs("ContinuousFlash-v0", 8) as envs:
        collector = Collector(envs, agent.explore, np.random.default_rng(0), cpu)
        for _ in range(4):
            source.add(collector.step(0)[0])
    loss = agent.loss(agent.sample(source))
    names, weights = zip(*agent.named_parameters(), strict=True)

    def gradients(value):
        found = torch.autograd.grad(value, weights, retain_graph=True, allow_unused=True)
        return {name: each for name, each in zip(names, found, strict=True) if each is not None}

    critic, actor = (gradients(loss.metrics[f"loss/{part}"]) for part in ("critic", "actor"))
    assert {name.split(".")[1] for name in critic} == {"features", "critics"}
    assert {name.split(".")[1] for name in actor} == {"network"}
    temperature = {"log_temperature": loss.metrics["entropy"] + 1}
    torch.testing.assert_close(gradients(loss.total), critic | actor | temperature)


def test_a_stack_of_images_in_a_dict_gives_the_policy_a_memory():
    _, _, score = learn("ContinuousFlash", 150, frame_stack=2, temperature=0.02, lr=3e-3)
    assert score > 0.75  # Guessing earns 0.5.


@pytest.mark.parametrize(
    ("env", "advice"), [("CartPole-v1", "Use dqn"), ("Unbounded-v0", "finite bounds")]
)
def test_other_actions_are_sent_to_an_agent_that_fits(env, advice):
    with pytest.raises(dr.InputError, match=f"sac needs bounded continuous actions.*{advice}"):
        learn(env)
