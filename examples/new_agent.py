"""A new agent: soft Q-learning (Haarnoja et al., 2017) for discrete actions.

It resumes, evaluates, sweeps and exports like any other, and takes encoders, masks, stacked frames
and batched simulators. From this folder: deadreckon train new_agent:SOFT_Q
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import nn

import deadreckon as dr
from deadreckon.config import NETWORK, OFF_POLICY_SMOKE, Count, OffPolicyConfig, Positive, Recipe


@dataclass(frozen=True)
class Config(OffPolicyConfig):
    # The width of each hidden layer.
    hidden: Annotated[tuple[Count, ...], NETWORK] = (64, 64)
    # The weight of the policy's entropy, in units of reward.
    temperature: Positive = 0.1


class Boltzmann(dr.agents.Policy):
    """It takes each action in proportion to exp(Q / temperature)."""

    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.distribution = dr.nn.Categorical(self.action_space)
        encoder = dr.nn.build_encoder(config, spec)
        widths = [encoder.width, *config.hidden, self.distribution.width]
        self.q = nn.Sequential(encoder, dr.nn.mlp(widths))

    def forward(self, observation):
        return self.q(observation) / self.config.temperature


class SoftQ(dr.agents.OffPolicyAgent):
    def setup(self):
        super().setup()  # Adam, as self.updater.
        self.target = dr.EMA(self.policy.q, decay=0.97, share=dr.nn.STATISTICS)

    def loss(self, batch):
        temperature, distribution = self.config.temperature, self.policy.distribution
        with torch.no_grad():
            logits = self.target.model(batch.next_observation) / temperature
            value = temperature * distribution.masked(logits, batch.next_illegal).logsumexp(1)
        q = self.policy.q(batch.observation).gather(1, batch.action)[:, 0]
        loss = nn.functional.mse_loss(q, batch.reward + batch.discount * value)
        return dr.agents.Loss(loss, {"loss": loss, "value": value.mean()})

    def update(self, batch):
        loss = super().update(batch)
        self.target.update()
        return loss


SOFT_Q = Recipe(
    summary="Soft Q-learning.",
    defaults=Config(steps=20_000, return_steps=5, eval_every=5_000),
    policy=Boltzmann,
    agent=SoftQ,
    smoke=OFF_POLICY_SMOKE,
)
