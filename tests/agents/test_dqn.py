import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import deadreckon as dr
from deadreckon.agents.dqn import recipe
from deadreckon.agents.dqn.agent import DQN, QNetwork
from deadreckon.envs.spaces import describe
from deadreckon.envs.step import TimeStep
from deadreckon.replay.source import ReplaySource

from support import learning
from support.tiny_envs import Drip


def learn(env, updates=150, **settings):
    quick = {"target_every": 10, "lr_updates": updates, "epsilon_steps": 4 * updates}
    return learning.learn(recipe.DQN, env, updates, **quick | settings)


@pytest.mark.parametrize(("env", "worth"), [("Truncated", 2), ("Terminated", 1)])
def test_values_bootstrap_through_truncation_and_not_termination(env, worth):
    agent, *_ = learn(env, discount=0.5)
    assert agent.policy.values(torch.zeros(1, 1)).tolist() == [pytest.approx([worth] * 2, abs=0.03)]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"return_steps": 1}, {"epsilon": 0.01, "prioritised": True}])
def test_a_late_reward_is_preferred_to_a_small_one_now(settings):
    agent, _, score = learn("Corridor", 300, discount=0.9, replay_size=1000, **settings)
    expected = [[0.1, 0.81], [0.1, 0.9], [0.1, 1]]
    assert agent.policy.values(torch.arange(3)).detach().numpy() == pytest.approx(
        np.array(expected), abs=0.07
    )
    assert score == 1
    assert agent.policy.act(TimeStep(torch.arange(3), None), None, None)[0].tolist() == [6, 6, 6]


def test_clipping_changes_what_is_learned_and_not_the_score():
    agent, _, score = learn("Corridor", 100, clip_rewards=True, discount=0.5)
    assert agent.policy.values(torch.tensor([0]))[0, 0].item() == pytest.approx(1, abs=0.05)
    assert score == pytest.approx(0.1)


def test_a_stack_of_images_in_a_dict_gives_the_policy_a_memory():
    assert learn("Flash", 80, frame_stack=2)[2] == 1


def test_only_legal_actions_are_taken():
    assert learn("Masked", 60, discount=0)[2] > 12  # It raises on any other. Chance earns 10.


def hand_set_agent(online, target):
    """An agent whose networks give these values in every state."""
    config = recipe.DQN.configure({"hidden": (), "discount": 0.5, "return_steps": 2})
    spec = {"observation_space": describe(Drip.observation_space)}
    agent = DQN(QNetwork(config, spec | {"action_space": describe(spaces.Discrete(3))}), config)
    agent.setup()
    agent.policy.values[-1].bias.data = torch.tensor(online)
    agent.parts()["target"].model[-1].bias.data = torch.tensor(target)
    return agent


def one_transition(illegal):
    """Action 0 and rewards of 1 and 2, into a state with these illegal actions."""
    replay, state = dr.Replay(10), np.zeros((1, 1), np.float32)
    for reward, mask in [(1, [False] * 3), (2, illegal), (0, [False] * 3)]:
        replay.add(state, [0], [reward], state, [False], [False], next_illegal=[mask])
    replay.sample = lambda count, steps, **_: replay.windows(np.zeros(count, int), steps)
    return ReplaySource(replay, torch.device("cpu"))


@pytest.mark.parametrize(
    ("illegal", "worth"), [([False, False, False], 8), ([False, False, True], 16)]
)
def test_the_target_network_values_the_online_ones_legal_choice(illegal, worth):
    agent = hand_set_agent(online=[0.0, 1.0, 2.0], target=[32.0, 16.0, 8.0])
    loss = agent.learn(one_transition(illegal))["loss"]
    assert loss.item() == pytest.approx((1 + 0.5 * 2 + 0.25 * worth) ** 2)


class Steered(Drip):
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (1,))])


gym.register("Steered-v0", Steered)


@pytest.mark.parametrize(("env", "advice"), [("Pendulum-v1", "Use xqc"), ("Steered-v0", "Use ppo")])
def test_other_actions_are_sent_to_an_agent_that_fits(env, advice):
    with pytest.raises(dr.InputError, match=f"dqn needs discrete actions.*{advice}"):
        learn(env)
