"""Soft actor-critic (Haarnoja et al., 2018), with twin critics and a learned temperature."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from deadreckon.agents.sac.recipe import SoftConfig
from deadreckon.envs.step import TimeStep
from deadreckon.nn import STATISTICS, MLPEnsemble, ReturnScale, SquashedGaussian, build_encoder
from deadreckon.nn.distributions import is_bounded, unfit_actions
from deadreckon.nn.encoders import Joined, build_privileged
from deadreckon.nn.normalisers import q_value_scale
from deadreckon.optim.averaging import EMA
from deadreckon.policy.base import Analysis, Policy
from deadreckon.replay.transitions import Transitions
from deadreckon.runtime.draws import Rng
from deadreckon.runtime.nested import Nested
from deadreckon.train.agent import Loss, OffPolicyAgent
from deadreckon.types import Spec


class Critics(nn.Module):
    """Two Q networks. They share the actor's encoder, which they alone train."""

    def __init__(self, features: nn.Module, widths: list[int], scale: ReturnScale) -> None:
        super().__init__()
        self.features, self.network, self.scale = features, MLPEnsemble(2, widths), scale

    def forward(self, features: Tensor, action: Tensor, frozen: bool = False) -> Tensor:
        """Q values [2, B]. If `frozen`, only the inputs get a gradient."""
        return self.scale(self.network(torch.cat([features, action], 1), frozen).squeeze(2))


class SACPolicy(Policy):
    """Learning sees flat actions in [-1, 1], and only the environment its own units."""

    distribution: SquashedGaussian
    network: Any
    critics: Any
    name = "sac"

    def __init__(self, config: SoftConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        if not is_bounded(self.action_space):
            need = f"{self.name} needs bounded continuous actions"
            raise unfit_actions(need, config.env, self.action_space)
        self.distribution = SquashedGaussian(self.action_space)
        seen, privileged = build_encoder(config, spec), build_privileged(config, spec)
        self.features = Joined(seen, privileged) if privileged else seen
        self.network, self.critics = self.networks(self.features.width, self.distribution.size)

    @property
    def seen(self) -> Any:
        """The actor's encoder. Its features are the first of the critics'."""
        return self.features.seen if isinstance(self.features, Joined) else self.features

    def networks(self, features: int, actions: int) -> tuple[nn.Module, nn.Module]:
        """The actor and the critics, for so many numbers."""
        config = self.config
        actor = MLPEnsemble(1, [self.seen.width, *config.hidden, 2 * actions])
        scale = q_value_scale(config.normalise_returns and not config.clip_rewards)
        return actor, Critics(self.features, [features + actions, *config.hidden, 1], scale)

    def forward(self, observation: Nested) -> Tensor:
        return self.network.first(self.seen(observation))

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The actions [B, A] that standard normal `noise` leads to, and their log density [B]."""
        output = self.network(features[:, : self.seen.width])
        return self.distribution.reparameterised(output.squeeze(0), noise)

    def analyse(self, timestep: TimeStep, carry: Nested, rng: Rng) -> Analysis:
        frames, value = self.frames(timestep, carry)[0], None
        action = self.distribution.mode(self(frames))
        if "untrained" not in self.spec and self.has_all(frames):
            value = self.critics(self.features(frames), action).amin(0)
        return Analysis(self.distribution.to_env(action), value)


class SAC(OffPolicyAgent[SACPolicy, SoftConfig, Transitions]):
    """`policy` has the encoder as `features`, the actor as `sample`, and the `critics`."""

    def __init__(self, policy: SACPolicy, config: SoftConfig) -> None:
        super().__init__(policy, config)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.temperature)))
        self._learns_features = any(True for _ in policy.features.parameters())

    def setup(self) -> None:
        super().setup()
        self.target = EMA(self.policy.critics, decay=1 - self.config.tau, share=STATISTICS)

    def loss(self, batch: Transitions) -> Loss:
        """The critics', the actor's and the temperature's losses. Each trains its own weights."""
        features = self.policy.features(batch.observation)
        critic, actor = self.critic_loss(batch, features), self.actor_loss(features.detach())
        return Loss(critic.total + actor.total, critic.metrics | actor.metrics)

    def critic_loss(self, batch: Transitions, features: Tensor) -> Loss:
        """The squared error against the soft Bellman backup."""
        critics = self.policy.critics
        with torch.no_grad():
            next_features, action, bonus = self.following(batch)
            next_q = self.combined(self.target.model(next_features, action))
            returns = batch.reward + batch.discount * (next_q + critics.scale(bonus))
        q = critics(features, batch.action)
        loss = critics.scale.inverse(q - returns).square().mean()
        return Loss(loss, {"loss/critic": loss, "value": q.detach().mean()})

    def actor_loss(self, features: Tensor) -> Loss:
        """With the temperature's, which rises while the entropy is below its target."""
        policy, temperature = self.policy, self.log_temperature.detach().exp()
        size = policy.distribution.size
        action, log_prob = policy.sample(
            features, features.new_empty(len(features), size).normal_()
        )
        q = self.combined(policy.critics(features, action, frozen=True))
        loss = (temperature * log_prob - policy.critics.scale.inverse(q)).mean()
        entropy = -log_prob.detach().mean() / size
        temperature_loss = self.log_temperature * (entropy - self.config.target_entropy)
        metrics = {"loss/actor": loss, "entropy": entropy, "temperature": temperature}
        return Loss(loss + temperature_loss, metrics)

    def following(self, batch: Transitions) -> tuple[Tensor, Tensor, Tensor]:
        """At the next states: the target's features, sampled actions, and their entropy bonus."""
        features = self.policy.features(batch.next_observation)
        action, log_prob = self.policy.sample(features, torch.randn_like(batch.action))
        if self._learns_features:
            features = self.target.model.features(batch.next_observation)
        return features, action, -self.log_temperature.exp() * log_prob

    def combined(self, q: Tensor) -> Tensor:
        """One value [B] from the two critics' [2, B]: the lower, since a maximum overestimates."""
        return torch.minimum(*q)

    def update(self, batch: Transitions) -> Loss:
        loss = super().update(batch)
        self.target.update()
        return loss
