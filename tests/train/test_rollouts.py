"""An agent on rollouts, written from the manual."""

import pytest
from torch import nn

import deadreckon as dr
from deadreckon.config import ON_POLICY_SMOKE, OnPolicyConfig, Recipe

from support.own_code import train


class Softmax(dr.agents.Policy):
    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.distribution = dr.nn.Categorical(self.action_space)
        encoder = dr.nn.build_encoder(config, spec)
        self.logits = nn.Sequential(
            encoder, dr.nn.mlp([encoder.width, 32, self.distribution.width])
        )

    def forward(self, observation):
        return self.logits(observation)


class Reinforce(dr.agents.Agent):
    def loss(self, batch):
        taken = batch.observation, batch.action, batch.extras["illegal"], batch.reward
        seen, action, illegal, reward = dr.nested.apply(lambda leaf: leaf.flatten(0, 1), taken)
        distribution = self.policy.distribution
        output = distribution.masked(self.policy(seen), illegal)
        log_prob, _ = distribution.log_prob_and_entropy(output, action)
        return dr.agents.Loss(-(log_prob * (reward - reward.mean())).mean())


REINFORCE = Recipe("REINFORCE.", OnPolicyConfig(), Softmax, Reinforce, smoke=ON_POLICY_SMOKE)


@pytest.mark.parametrize(("env", "stack", "least"), [("Flash", 2, 0.9), ("Masked", 1, 12)])
def test_it_learns_with_stacked_frames_and_masks(env, stack, least):
    settings = {"frame_stack": stack, "steps": 4_000, "envs": 16, "rollout_size": 64, "lr": 0.01}
    rare = dict.fromkeys(["eval_every", "save_every", "log_every"], 4_000) | {"test_episodes": 20}
    result = train(
        "train.test_rollouts:REINFORCE", f"support.tiny_envs:{env}-v0", **settings, **rare
    )
    assert result.score > least
