"""PPO on environments whose true values and best actions are known."""

import contextlib
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats

from deadreckon.agents.ppo.agent import Minibatch
from deadreckon.agents.ppo.recipe import PPO
from deadreckon.envs.step import TimeStep
from deadreckon.nn import Categorical, Gaussian
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import seed_all

from support.own_code import Copy, Walk

QUICK = {"envs": 16, "rollout_size": 128, "batch_size": 64, "epochs": 2, "hidden": (32,)}


def learn(env, rollouts, **settings):
    """The agent and its validation score."""
    env = f"support.tiny_envs:{env}-v0" if isinstance(env, str) else env
    config = PPO.configure({**QUICK, "env": env, "steps": 128 * rollouts, "lr": 0.03, **settings})
    seed_all(config.seed)
    with contextlib.closing(PPO.build(config, torch.device("cpu"))) as trainer:
        for step in range(16, config.steps + 1, 16):
            trainer.advance(step)
        return trainer.agent, trainer.validate()["score"]


def analyse_batch(agent, timestep):
    return nested.to_numpy(agent.policy.analyse(timestep.to("cpu"), None, None))


def analyse(agent, observation):
    return analyse_batch(agent, TimeStep(np.array([observation]), np.array([True])))


@pytest.mark.parametrize(("env", "value"), [("Truncated", 2), ("Terminated", 1)])
def test_values_bootstrap_through_truncation_and_not_through_termination(env, value):
    agent, _ = learn(env, 20, discount=0.5, epochs=6, lr_updates=10_000)
    assert analyse(agent, [0.0]).value == pytest.approx([value], abs=0.05)


def test_it_passes_up_a_small_reward_for_a_larger_later_one():
    agent, score = learn("Corridor", 15, discount=0.9)
    assert score == 1
    found = [analyse(agent, cell) for cell in range(3)]
    assert [each.value[0] for each in found] == pytest.approx([0.81, 0.9, 1], abs=0.05)
    assert found[0].actions.tolist() == [[5, 6]]
    assert found[0].probabilities[0] == pytest.approx([0, 1], abs=0.05)


def test_it_takes_the_better_legal_action_and_never_an_illegal_one():
    agent, _ = learn("Masked", 10, discount=0)  # The environment raises on an illegal action.
    legal = np.array([[1, 1, 0, 0, 0], [1, 0, 1, 0, 0], [0, 1, 0, 1, 0], [0, 0, 1, 0, 1]], bool)
    timestep = TimeStep((np.zeros(4, int), np.int8(legal)), np.ones(4, bool), legal)
    found = analyse_batch(agent, timestep)
    assert found.action.tolist() == [1, 2, 3, 4]
    assert not found.probabilities[~legal].any()


@pytest.mark.parametrize(
    "space", [spaces.MultiDiscrete([3, 2], start=[1, -1]), spaces.MultiBinary(9)], ids=str
)
def test_several_discrete_actions_are_learned(space):
    assert learn(partial(Copy, space), 16)[1] >= 0.95


def test_continuous_actions_keep_to_lopsided_bounds_and_find_their_aim():
    assert learn("Aim", 16)[1] > -0.05  # The middle of the bounds scores -0.2.


def test_an_action_without_bounds_goes_as_far_as_it_pays():
    class Far(Walk):
        action_space = spaces.Box(np.float32([-np.inf, 10]), np.float32([np.inf, 3e38]))

        def step(self, action):
            assert self.action_space.contains(action)
            return self.observe(), -np.abs(action - [-3, 12]).sum(), True, False, {}

    assert analyse(learn(Far, 25)[0], [0.0, 0.0]).action[0] == pytest.approx([-3, 12], abs=0.3)


@pytest.mark.parametrize("env", ["Flash", "ContinuousFlash"])
def test_a_stack_of_images_in_a_dict_remembers_what_one_frame_cannot(env):
    assert learn(env, 10, frame_stack=2, lr=0.01)[1] > 0.9


def test_the_units_of_rewards_and_observations_change_no_weight():
    def rescaled(factor):
        env = gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: factor * reward)
        unbounded = spaces.Box(-np.inf, np.inf, (3,))
        return gym.wrappers.TransformObservation(env, lambda seen: factor * seen, unbounded)

    short = {"eval_episodes": 1, "episode_limit": 5}
    plain, score = learn(partial(rescaled, 1), 4, **short)
    assert all(weights.any() for weights in plain.parameters())
    for factor in (1024, 1 / 1024):
        agent, raw_score = learn(partial(rescaled, factor), 4, **short)
        assert all(map(torch.equal, agent.parameters(), plain.parameters()))
        assert raw_score == factor * score


def test_a_ratio_is_to_the_policy_that_acted_though_the_statistics_have_moved_since():
    config = PPO.configure({**QUICK, "batch_size": 128, "epochs": 1, "lr": 0.1})
    trainer = PPO.build(config, torch.device("cpu"))
    agent, acted, batches = trainer.agent, [], []
    explore, update = agent.explore, agent.update

    def recording_explore(timestep, *rest):
        decision = explore(timestep, *rest)
        probabilities = analyse_batch(agent, timestep).probabilities
        acted.extend(probabilities[np.arange(16), decision.action])
        return decision

    trainer.collector._act, agent.update = (
        recording_explore,
        lambda b: batches.append(b) or update(b),
    )
    with contextlib.closing(trainer):
        for step in range(16, 257, 16):
            trainer.advance(step)
    assert np.ptp(acted[128:]) > 0.2
    assert sorted(batches[1].log_prob.exp()) == pytest.approx(sorted(acted[128:]), abs=1e-5)


def test_a_truncated_episode_bootstraps_from_the_stack_that_ends_in_its_last_observation():
    class Counting(Walk):
        def observe(self):
            return np.float32([self.t, self.t])

    class Sum(torch.nn.Module):
        def forward(self, frames):
            seen.extend(frames[:, :, 0].tolist())
            return frames.sum(1)

    seen = []
    settings = {"env": lambda: gym.wrappers.TimeLimit(Counting(), 2), "encoder": lambda _: Sum()}
    settings |= {"envs": 1, "rollout_size": 3, "batch_size": 3, "frame_stack": 2}
    trainer = PPO.build(PPO.configure(settings), torch.device("cpu"))
    rollouts = []
    trainer.agent.learn = lambda rollout: rollouts.append(rollout) or {}
    with contextlib.closing(trainer):
        for step in (1, 2, 3):
            trainer.advance(step)
    seen.clear()
    trainer.agent.sample(*rollouts)
    assert seen[:3] == [[0, 0], [0, 1], [0, 0]]
    assert seen[3:] == [[1, 2], [0, 1]]


def test_the_gaussian_has_scipys_density_and_entropy_and_draws_from_it():
    gaussian = Gaussian(spaces.Box(-1, 1, (2,)), std=0.5)
    mean, action = np.float32([[0.2, -1]]), np.float32([[1.5, 0]])
    log_prob, entropy = gaussian.log_prob_and_entropy(torch.tensor(mean), torch.tensor(action))
    normal = stats.norm(mean, 0.5)
    assert log_prob.item() == pytest.approx(normal.logpdf(action).sum())
    assert entropy.item() == pytest.approx(normal.entropy().sum())
    drawn = gaussian.sample(torch.tensor(mean.repeat(5_000, 0)), np.random.default_rng(0)).detach()
    assert [*drawn.mean(0), *drawn.std(0)] == pytest.approx([0.2, -1, 0.5, 0.5], abs=0.02)


def test_branches_are_drawn_independently_with_the_probabilities_that_learning_assumes():
    categorical = Categorical(spaces.MultiBinary(9))
    on = np.linspace(0.1, 0.9, 9)
    logits = np.log(np.stack([1 - on, on], 1)).reshape(1, 18) + np.arange(9).repeat(2)
    drawn = categorical.sample(torch.tensor(logits.repeat(5_000, 0)), np.random.default_rng(0))
    assert categorical.to_env(drawn).numpy().mean(0) == pytest.approx(on, abs=0.02)
    found = categorical.log_prob_and_entropy(torch.tensor(logits), drawn[:1])
    coins = stats.bernoulli(on)
    wanted = coins.logpmf(categorical.to_env(drawn[:1])).sum(), coins.entropy().sum()
    assert [each.item() for each in found] == pytest.approx(wanted)


def test_the_objective_has_no_gradient_where_the_ratio_has_moved_too_far_the_good_way():
    config = PPO.configure({"clip_range": 0.2, "entropy_weight": 0, "value_weight": 0, "envs": 1})
    with contextlib.closing(PPO.build(config, torch.device("cpu"))) as trainer:
        agent = trainer.agent
    ratio, advantage = torch.tensor([0.5, 0.5, 1.1, 2, 2]), torch.tensor([1.0, -1, 1, 1, -1])
    acted = (0.5 / ratio).log().requires_grad_()  # An untrained policy tosses a coin.
    action, zeros = torch.zeros(5, 1, dtype=torch.long), torch.zeros(5)
    loss = agent.loss(Minibatch(torch.zeros(5, 1, 4), action, None, acted, advantage, zeros))
    assert loss.total.item() == pytest.approx(-(0.5 - 0.8 + 1.1 + 1.2 - 2) / 5, abs=1e-6)
    assert loss.metrics["clip_fraction"].item() == pytest.approx(0.8)
    (gradient,) = torch.autograd.grad(loss.total, acted)
    assert (5 * gradient).tolist() == pytest.approx([0.5, 0, 1.1, 0, -2])
