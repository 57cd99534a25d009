"""DQN (Mnih et al., 2015) with double Q-learning, n-step returns and prioritised replay."""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from deadreckon.agents.dqn.recipe import DQNConfig
from deadreckon.envs.actions import DISCRETE
from deadreckon.envs.step import TimeStep
from deadreckon.nn import STATISTICS, Categorical, ReturnScale, build_encoder, mlp
from deadreckon.nn.distributions import unfit_actions
from deadreckon.nn.normalisers import q_value_scale
from deadreckon.optim.averaging import EMA
from deadreckon.optim.parameters import adamw
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.optim.updater import Updater
from deadreckon.policy.base import Analysis, Policy
from deadreckon.replay.source import ReplaySource
from deadreckon.replay.transitions import Transitions
from deadreckon.runtime import nested
from deadreckon.runtime.draws import Rng
from deadreckon.runtime.nested import Nested
from deadreckon.train.agent import Decision, Loss, OffPolicyAgent
from deadreckon.types import Spec, Values


class _Head(nn.Linear):
    def __init__(self, inputs: int, actions: int, scale: ReturnScale) -> None:
        super().__init__(inputs, actions)
        self.scale = scale

    def forward(self, input: Tensor) -> Tensor:
        return self.scale(super().forward(input))


class QNetwork(Policy):
    """It takes the legal action of the highest value."""

    distribution: Categorical
    can_sample = False

    def __init__(self, config: DQNConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        if not isinstance(self.action_space, DISCRETE):
            raise unfit_actions("dqn needs discrete actions", config.env, self.action_space)
        self.distribution, encoder = Categorical(self.action_space), build_encoder(config, spec)
        # The MLP's norms keep bootstrapped values from running away, at high learning rates too.
        *hidden, last = mlp([encoder.width, *config.hidden, self.distribution.width])
        scale = q_value_scale(config.normalise_returns and not config.clip_rewards)
        head = _Head(*reversed(last.weight.shape), scale)  # type: ignore[arg-type, call-arg]
        self.values = nn.Sequential(encoder, *hidden, head)
        """From observations to Q values [B, actions]."""

    @property
    def scale(self) -> ReturnScale:
        return cast(_Head, self.values[-1]).scale

    def forward(self, observation: Nested) -> Tensor:
        return self.values(observation)

    def analyse(self, timestep: TimeStep, carry: Nested, rng: Rng) -> Analysis:
        distribution, illegal = self.distribution, self.distribution.illegal(timestep.legal)
        q = self(self.frames(timestep, carry)[0])
        best = distribution.mode(distribution.masked(q, illegal))
        found = distribution.to_env(best), q.gather(1, best).mean(1)
        if not distribution.actions.joint:
            return Analysis(*found)
        greedy = torch.zeros_like(q).scatter(1, best, 1.0)
        q = q if illegal is None else q.masked_fill(illegal, torch.nan)
        return Analysis(*found, distribution.every_action(q), greedy, q)


class DQN(OffPolicyAgent[QNetwork, DQNConfig, Transitions]):
    """`policy.values(observation)` gives Q values, and `target.model` their slow copy."""

    def setup(self) -> None:
        config = self.config
        optimizer = adamw(self, config.lr, weight_decay=0)
        updates = config.lr_updates or config.all_updates
        schedule = warmup_cosine(optimizer, updates, floor=0.1)
        self.updater = Updater(self, optimizer, clip=config.clip, schedule=schedule)
        self.target = EMA(self.policy.values, decay=0, every=config.target_every, share=STATISTICS)

    def explore(self, timestep: TimeStep, carry: Nested, rng: Rng, step: int) -> Decision:
        """Epsilon-greedy, among the legal actions."""
        config, distribution = self.config, self.policy.distribution
        schedule = config.epsilon if config.pretrained else 1, config.epsilon
        length = config.epsilon_steps or config.steps / 5
        epsilon = float(np.interp(step - config.warmup, (0, length), schedule))
        frames, carry = self.policy.frames(timestep, carry)
        q = self.policy(frames)
        draws = rng.random(q.shape, np.float32), rng.random((len(q), 1)) < epsilon
        noise, is_random = nested.to_device(draws, q.device)
        scores = distribution.masked(
            noise.where(is_random, q), distribution.illegal(timestep.legal)
        )
        action = distribution.to_env(distribution.mode(scores))
        return Decision(action, carry, metrics={"epsilon": epsilon})

    def loss(self, batch: Transitions) -> Loss:
        """The squared TD error. The Q value of an action of several branches is their mean."""
        policy, distribution = self.policy, self.policy.distribution
        with torch.no_grad():
            # Double Q-learning: the online network chooses, and the target network evaluates.
            online = distribution.masked(policy.values(batch.next_observation), batch.next_illegal)
            next_q = self.target.model(batch.next_observation).gather(1, distribution.mode(online))
            target = batch.reward + batch.discount * next_q.mean(1)
        q = policy.values(batch.observation).gather(1, batch.action).mean(1)
        error = policy.scale.inverse(q - target)
        loss = (batch.weight * error.square()).mean()
        return Loss(loss, {"loss": loss, "value": q.detach().mean()}, error.detach())

    def learn(self, source: ReplaySource) -> Values:
        metrics = super().learn(source)
        self.target.update()  # It copies every `target_every` calls, so it is no part of `update`.
        return metrics
