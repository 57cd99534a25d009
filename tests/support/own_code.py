"""What a researcher brings: environments in the forms that people write them, and networks."""

import os
import signal

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import deadreckon as dr


class Walk(gym.Env):
    """Random observations, and a reward of `pay` for each of `length` steps."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def __init__(self, length=4, pay=1.0):
        self.length, self.pay = length, pay

    def observe(self):
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)

    def info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        return self.observe(), self.pay, self.t == self.length, False, self.info()


def walk(**attributes):
    """A subclass of Walk with other attributes or methods."""
    return type("Walk", (Walk,), attributes)


def make_walk(length=4):
    return Walk(length)


class Copy(Walk):
    """One step, which pays for the share of the action's dimensions that repeat the observation."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def observe(self):
        self.action_space.seed(int(self.np_random.integers(2**31)))
        self.shown = self.action_space.sample()
        return self.shown

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.shown, float(np.mean(action == self.shown)), True, False, {}


class Encoder(nn.Module):
    """With the layers that behave otherwise in training."""

    def __init__(self, space):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Dropout())

    def forward(self, observation):
        return self.layers(observation)


class Model(nn.Module):
    """Its state is nested, and its values and rewards are plain numbers."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.encoder = nn.Linear(spaces.flatdim(observation_space), 16)
        self.discrete = isinstance(observation_space, spaces.Discrete) and observation_space.n
        listed = isinstance(action_space, spaces.Discrete)
        width = action_space.n if listed else 2 * action_space.shape[0]
        self.action = nn.Embedding(width, 16) if listed else nn.Linear(width // 2, 16)
        self.dynamics, self.heads = nn.LSTMCell(16, 16), nn.Linear(16, 2 + width)

    def initial_inference(self, observation):
        if self.discrete:
            observation = nn.functional.one_hot(observation, self.discrete).float()
        hidden = self.encoder(observation).tanh()
        return self.predict({"hidden": hidden, "cell": torch.zeros_like(hidden)})

    def recurrent_inference(self, state, action):
        hidden, cell = self.dynamics(self.action(action), (state["hidden"], state["cell"]))
        return self.predict({"hidden": hidden, "cell": cell})

    def predict(self, state):
        out = self.heads(state["hidden"])
        return dr.agents.NetworkOutput(out[:, 0], out[:, 1], out[:, 2:], state)


def crash(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def train(agent="dqn", env=Walk, **settings):
    """A run of well under a second, in the folder "run"."""
    usual = {"folder": "run", "smoke": True, "video": False, "steps": 80}
    return dr.train_agent(agent, env=env, **usual | settings)
