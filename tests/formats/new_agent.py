"""An agent of one's own whose runs earlier releases stored, upgraded as CHANGELOG.md says."""

from dataclasses import dataclass

import torch
from torch import nn

import deadreckon as dr
from deadreckon.config import OFF_POLICY_SMOKE, OffPolicyConfig, Recipe, Share


@dataclass(frozen=True)
class Config(OffPolicyConfig):
    # The share of actions taken at random while learning.
    epsilon: Share = 0.2


class Table(dr.agents.Policy):
    """The policy: a value for each discrete state and action."""

    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.distribution = dr.nn.Categorical(self.action_space)
        self.q = nn.Parameter(torch.ones(self.observation_space.n, self.action_space.n))

    def forward(self, observation):
        return self.q[observation[:, 0]]


class ExpectedSarsa(dr.agents.OffPolicyAgent):
    def setup(self):
        self.updater = dr.Updater(self.policy, torch.optim.SGD(self.policy.parameters(), lr=1.0))

    def parts(self):
        return {"policy": self.policy, "update": self.updater}

    def explore(self, timestep, carry, rng, step):
        greedy, _ = self.policy.act(timestep, carry, rng)
        anything = torch.tensor(rng.integers(self.policy.q.shape[1], size=len(greedy)))
        is_random = torch.tensor(rng.random(len(greedy)) < self.config.epsilon)
        return dr.agents.Decision(anything.where(is_random, greedy))

    def loss(self, batch):
        q = self.policy(batch.next_observation).detach()
        ahead = q.amax(1).lerp(q.mean(1), self.config.epsilon)
        taken = self.policy(batch.observation).gather(1, batch.action)[:, 0]
        loss = (taken - batch.reward - batch.discount * ahead).square().mean()
        return dr.agents.Loss(loss, {"loss": loss})


SARSA = Recipe(
    summary="Expected SARSA in a table.",
    defaults=Config(env="FrozenLake-v1", steps=20_000, replay_size=20_000),
    policy=Table,
    agent=ExpectedSarsa,
    policy_in={"": "policy."},
    smoke=OFF_POLICY_SMOKE,
)
