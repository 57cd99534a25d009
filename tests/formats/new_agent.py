"""examples/new_agent.py as release 0.1.0 had it. It stands for users' programs: never edit it.

It also imports every other name that the release documented for an agent of one's own.
"""

# ruff: noqa: F401

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

import deadreckon as dr
from deadreckon.envs.batch import Situation
from deadreckon.train.config import ONLINE_SMOKE, OnlineConfig, TrainConfig
from deadreckon.train.offline import Offline
from deadreckon.train.online import Online, spaces_of
from deadreckon.train.protocols import (
    Decision,
    Experiment,
    OfflineAgent,
    OnlineAgent,
    Outcome,
    Policy,
)
from deadreckon.train.recipe import Recipe, lazy
from deadreckon.train.saved import SavedPolicy
from deadreckon.train.settings import (
    FREE,
    LOCATION,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Range,
    Share,
)


@dataclass(frozen=True)
class Config(OnlineConfig):
    # The share of actions taken at random while learning.
    epsilon: Share = 0.2


class Table(nn.Module):
    """The policy: a value for each discrete state and action."""

    def __init__(self, config, spec):
        super().__init__()
        states, actions = spaces_of(spec)
        self.q = nn.Parameter(torch.ones(states.n, actions.n))  # Optimism makes it explore.

    def act(self, situation, memory, rng):
        return dr.nested.to_numpy(self.q[situation.observation].argmax(1)), None


class ExpectedSarsa:
    def __init__(self, config, spec, device):
        self.epsilon, self.policy = config.epsilon, Table(config, spec).to(device)
        self.update = dr.Updater(self.policy, torch.optim.SGD(self.policy.parameters(), lr=1.0))

    def parts(self):
        return {"policy": self.policy, "update": self.update}

    def explore(self, situation, memory, rng, step):
        greedy, _ = self.policy.act(situation, memory, rng)
        anything = rng.integers(self.policy.q.shape[1], size=len(greedy))
        return Decision(np.where(rng.random(len(greedy)) < self.epsilon, anything, greedy))

    def learn(self, replay):
        q, batch = self.policy.q, replay.sample(64)
        state, following = replay.observations(batch.rows).T
        reward, ended = dr.nested.to_device((batch.reward[:, 0], batch.terminated), q.device)
        ahead = q[following].amax(1).lerp(q[following].mean(1), self.epsilon).detach()
        loss = (q[state, batch.action[:, 0]] - reward - 0.99 * ~ended * ahead).square().mean()
        self.update(loss)
        return {"loss": loss}


SARSA = Recipe(
    summary="Expected SARSA in a table.",
    defaults=Config(env="FrozenLake-v1", steps=20_000, replay_size=20_000),
    experiment=partial(Online, build=ExpectedSarsa),
    policy=Table,
    smoke=ONLINE_SMOKE,
)
