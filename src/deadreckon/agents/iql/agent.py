"""Implicit Q-learning (Kostrikov et al., 2022). It never values an action that was not taken."""

from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from deadreckon import EMA, InputError, Updater, adamw, warmup_cosine
from deadreckon.agents import Analysis, Loss, OffPolicyAgent, Policy, Transitions
from deadreckon.agents.iql.recipe import IQLConfig
from deadreckon.nn import STATISTICS, Categorical, Gaussian, MLPEnsemble, ReturnScale, build_encoder

_DISCRETE = gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary
_HEAVIEST = 100.0  # The largest weight of an action.
_RETURN_SIZE = 5.0  # A typical return, as the output of a network.


class TwinQ(nn.Module):
    """Two Q networks. They train the encoder, which the actor and the state's value share."""

    def __init__(self, features: Any, actions: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.features, self.scale = features, ReturnScale(_RETURN_SIZE)
        self.network = MLPEnsemble(2, [features.width + actions, *hidden, 1])

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Q values [2, B]."""
        return self.scale(self.network(torch.cat([features, action], 1))[..., 0])


class IQLPolicy(Policy):
    distribution: Categorical | Gaussian

    def __init__(self, config: IQLConfig, spec: Mapping[str, Any]) -> None:
        super().__init__(config, spec)
        if isinstance(space := self.action_space, _DISCRETE):
            self.distribution = Categorical(space)
        elif isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating):
            self.distribution = Gaussian(space, std=0.5)
        else:
            raise InputError(
                f"iql needs discrete actions or a Box of floats, and has {space}. Use ppo."
            )
        features, outputs = build_encoder(config, spec), self.distribution.width
        self.critics = TwinQ(features, outputs, config.hidden)
        self.actor = MLPEnsemble(1, [features.width, *config.hidden, outputs])
        self.state_value = MLPEnsemble(1, [features.width, *config.hidden, 1])

    def forward(self, observation: Any) -> Tensor:
        return self.output(self.critics.features(observation))

    def output(self, features: Tensor) -> Tensor:
        """Logits, or means. Those stay within the bounds, if the actions have any."""
        output, space = self.actor.first(features), self.action_space
        return output.tanh() if isinstance(space, gym.spaces.Box) and space.is_bounded() else output

    def value(self, features: Tensor) -> Tensor:
        return self.critics.scale(self.state_value.first(features)[:, 0])

    def analyse(self, timestep: Any, carry: Any, rng: Any) -> Analysis:
        features = self.critics.features(self.frames(timestep, carry)[0])
        return Analysis(self.act(timestep, carry, rng)[0], self.value(features))


class IQL(OffPolicyAgent[IQLPolicy, IQLConfig, Transitions]):
    """`policy` has the `critics` with their encoder, the state's `value`, and the actor."""

    def setup(self) -> None:
        config = self.config
        optimizer = adamw(self, config.lr, weight_decay=0)
        updates = config.lr_updates or config.all_updates
        schedule = warmup_cosine(optimizer, updates, floor=0.01, warmup=updates // 50)
        self.updater = Updater(self, optimizer, schedule=schedule)
        self.target = EMA(self.policy.critics, decay=1 - config.tau, share=STATISTICS)

    def loss(self, batch: Transitions) -> Loss:
        """Expectile regression of the value, a TD error, and imitation weighted by advantage."""
        policy, config, target = self.policy, self.config, self.target.model
        critics, distribution = policy.critics, policy.distribution
        features, action = critics.features(batch.observation), distribution.as_input(batch.action)
        with torch.no_grad():
            q = target(target.features(batch.observation), action).amin(0)
            following = policy.value(critics.features(batch.next_observation))
            returns = batch.reward + batch.discount * following

        advantage = critics.scale.inverse(q - policy.value(features.detach()))
        side = torch.where(advantage > 0, config.expectile, 1 - config.expectile)
        value_loss = (side * advantage.square()).mean()

        critic_loss = critics.scale.inverse(critics(features, action) - returns).square().mean()

        # In deviations, one greed suits rewards of any size and horizon.
        standardised = (
            ((advantage - advantage.mean()) / advantage.std()).detach().nan_to_num(0, 0, 0)
        )
        weight = (config.greed * standardised).exp().clamp(max=_HEAVIEST)
        output = policy.output(features.detach())
        log_prob, _ = distribution.log_prob_and_entropy(output, batch.action)
        actor_loss = -(weight @ log_prob) / weight.sum()

        metrics = {"value": q.mean()}
        losses = {"value": value_loss, "critic": critic_loss, "actor": actor_loss}
        return Loss(q.new_zeros(()), metrics).plus(**losses)

    def update(self, batch: Transitions) -> Loss:
        loss = super().update(batch)
        self.target.update()
        return loss

    def observe(self, step: Any) -> None:
        """A pretrained policy keeps the statistics that its weights were trained on."""
        if not self.config.pretrained:
            super().observe(step)
        elif self.hindsight:
            self.hindsight.observe(step)

    def observe_logs(self, episodes: Iterable[Any]) -> None:
        if not self.config.pretrained:
            super().observe_logs(episodes)
