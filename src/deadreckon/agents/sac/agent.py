"""Soft actor-critic (Haarnoja et al., 2018), with twin critics and a learned temperature."""

import math

import torch
from torch import Tensor, nn

from deadreckon.agents.sac.recipe import SACConfig
from deadreckon.envs.step import TimeStep
from deadreckon.nn import STATISTICS, MLPEnsemble, ReturnScale, SquashedGaussian, build_encoder
from deadreckon.nn.distributions import is_bounded, unfit_actions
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


class ActorCritic(Policy):
    """Learning sees flat actions in [-1, 1], and only the environment its own units."""

    distribution: SquashedGaussian

    def __init__(self, config: SACConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        if not is_bounded(self.action_space):
            need = "sac needs bounded continuous actions"
            raise unfit_actions(need, config.env, self.action_space)
        self.distribution = SquashedGaussian(self.action_space)
        self.features = build_encoder(config, spec)
        width, size = self.features.width, self.distribution.size
        self.network = MLPEnsemble(1, [width, *config.hidden, 2 * size])
        scale = q_value_scale(config.normalise_returns and not config.clip_rewards)
        self.critics = Critics(self.features, [width + size, *config.hidden, 1], scale)

    def forward(self, observation: Nested) -> Tensor:
        return self.network.first(self.features(observation))

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The actions [B, A] that standard normal `noise` leads to, and their log density [B]."""
        return self.distribution.reparameterised(self.network(features).squeeze(0), noise)

    def analyse(self, timestep: TimeStep, carry: Nested, rng: Rng) -> Analysis:
        features = self.features(self.frames(timestep, carry)[0])
        action = self.distribution.mode(self.network.first(features))
        value = None if "untrained" in self.spec else self.critics(features, action).amin(0)
        return Analysis(self.distribution.to_env(action), value)


class SAC(OffPolicyAgent[ActorCritic, SACConfig, Transitions]):
    """`policy` has the encoder as `features`, the actor as `sample`, and the `critics`."""

    def __init__(self, policy: ActorCritic, config: SACConfig) -> None:
        super().__init__(policy, config)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.temperature)))

    def setup(self) -> None:
        super().setup()
        self.target = EMA(self.policy.critics, decay=1 - self.config.tau, share=STATISTICS)

    def loss(self, batch: Transitions) -> Loss:
        """The critics', the actor's and the temperature's losses. Each trains its own weights."""
        policy, target, scale = self.policy, self.target.model, self.policy.critics.scale
        with torch.no_grad():
            temperature = self.log_temperature.exp()
            next_features = policy.features(batch.next_observation)
            action, log_prob = policy.sample(next_features, torch.randn_like(batch.action))
            next_q = target(target.features(batch.next_observation), action).amin(0)
            returns = batch.reward + batch.discount * (next_q - scale(temperature * log_prob))
        features = policy.features(batch.observation)
        q = policy.critics(features, batch.action)
        critic_loss = scale.inverse(q - returns).square().mean()

        action, log_prob = policy.sample(features.detach(), torch.randn_like(batch.action))
        lower_q = torch.minimum(*policy.critics(features.detach(), action, frozen=True))
        actor_loss = (temperature * log_prob - scale.inverse(lower_q)).mean()

        # The temperature rises while the entropy is below its target.
        entropy = -log_prob.detach().mean() / policy.distribution.size
        temperature_loss = self.log_temperature * (entropy - self.config.target_entropy)
        metrics = {"loss/critic": critic_loss, "value": q.detach().mean(), "loss/actor": actor_loss}
        metrics |= {"entropy": entropy, "temperature": temperature}
        return Loss(critic_loss + actor_loss + temperature_loss, metrics)

    def update(self, batch: Transitions) -> Loss:
        loss = super().update(batch)
        self.target.update()
        return loss
