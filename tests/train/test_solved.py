"""A run of the default length ends when there is nothing left to gain."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest

import deadreckon as dr
from deadreckon.agents.ppo.recipe import PPO


class Capped(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, starts=1.0, luck=0.0):
        self.starts, self.luck = starts, luck

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([self.starts * self.np_random.random()]), {}

    def step(self, action):
        return np.float32([0]), 1.0 + (self.np_random.random() < self.luck), True, False, {}


gym.register("Capped-v0", Capped, reward_threshold=1)
gym.register("Short-v0", Capped, reward_threshold=2)
gym.register("Unrated-v0", Capped)
QUICK = {"steps": 96, "envs": 4, "rollout_size": 16, "batch_size": 16, "eval_every": 32}
QUICK |= {"eval_episodes": 2, "video": False, "random_episodes": 0}
SHORT = dataclasses.replace(PPO, defaults=dataclasses.replace(PPO.defaults, **QUICK))


def train(env="Capped-v0", **settings):
    return dr.train_agent(f"{__name__}:SHORT", folder="run", env=env, **settings).summary


def test_it_stops_at_the_ceiling_and_goes_on_when_asked_to():
    assert train()["stopped_at"] == train()["policy_step"] == 16
    assert train(steps=128)["policy_step"] == 128


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "Short-v0"},
        {"env": "Unrated-v0"},
        {"env_kwargs": {"starts": 0}},  # Any greedy policy repeats its return.
        {"env_kwargs": {"luck": 0.05}},
        {"steps": 96},
        {"stop_at": 2},
        {"stop_when_solved": False},
    ],
)
def test_it_runs_its_length_if_more_may_be_gained_or_was_asked_for(settings):
    assert "stopped_at" not in train(**settings)
