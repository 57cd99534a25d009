"""DQN (Mnih et al., 2015) with double Q-learning, n-step returns and prioritised replay."""

import functools
import itertools
from types import MappingProxyType
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from deadreckon.agents.offpolicy.config import DQNConfig
from deadreckon.agents.offpolicy.transitions import (
    Batch,
    return_scale,
    tensor_transitions,
    transitions,
)
from deadreckon.envs.actions import DISCRETE, DiscreteActions
from deadreckon.envs.batch import TimeStep
from deadreckon.envs.history import recent_observations
from deadreckon.models.encoders import build_encoder
from deadreckon.models.normalisers import STATISTICS, ReturnScale
from deadreckon.models.precision import compute_in, convolutional_parts
from deadreckon.optim.averaging import EMA
from deadreckon.optim.parameters import adamw
from deadreckon.optim.tensor_schedule import TensorCosine
from deadreckon.optim.updater import Updater
from deadreckon.policy.actor import Analysis
from deadreckon.replay.buffer import Replay, Windows
from deadreckon.replay.device import TensorReplay
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.train.environment import spaces_of, unfit_actions
from deadreckon.train.loss import Loss
from deadreckon.train.off_policy import OffPolicyAgent, build_agent
from deadreckon.train.online import Online
from deadreckon.train.protocols import Decision
from deadreckon.types import Spec, StateDict, Values


def experiment(config: DQNConfig, device: torch.device) -> Online:
    return Online(config, device, functools.partial(build_agent, DQN, QNetwork))


class _Head(nn.Linear):
    def __init__(self, inputs: int, actions: int, scale: ReturnScale) -> None:
        super().__init__(inputs, actions)
        self.scale = scale

    def forward(self, input: Tensor) -> Tensor:
        return self.scale(super().forward(input))


class QNetwork(nn.Module):
    """The policy: it takes the legal action of the highest value."""

    def __init__(self, config: DQNConfig, spec: Spec) -> None:
        super().__init__()
        observations, actions = spaces_of(spec)
        if not isinstance(actions, DISCRETE):
            raise unfit_actions("dqn needs discrete actions", config.env, actions)
        self.actions = DiscreteActions(actions)
        self._stack, self.feed_forward = config.frame_stack, config.frame_stack == 1
        encoder = build_encoder(
            config.encoder, observations, config.frame_stack, config.normalise_observations
        )
        compute_in(config.precision, *convolutional_parts(encoder))
        widths = [encoder.width, *config.hidden]
        self.values = nn.Sequential(encoder)
        """From observations to Q values [B, actions]."""
        for before, after in itertools.pairwise(widths):
            # The norm keeps bootstrapped values from running away, at high learning rates too.
            self.values.extend([nn.Linear(before, after), nn.LayerNorm(after), nn.ReLU()])
        self.values.append(_Head(widths[-1], sum(self.actions.branches), return_scale(config)))

    @property
    def scale(self) -> ReturnScale:
        return cast(_Head, self.values[-1]).scale

    def forward(self, observation: Nested) -> Tensor:
        return self.actions.to_env(self.actions.argmax(self.values(observation)))

    def act(
        self, timestep: TimeStep, memory: Nested, rng: np.random.Generator
    ) -> tuple[np.ndarray, Nested]:
        q, frames = self.legal_values(timestep, memory)
        return self.actions.to_env(self.actions.argmax(q)), frames

    def analyse(self, timestep: TimeStep, memory: Nested, rng: np.random.Generator) -> Analysis:
        q, _ = self.legal_values(timestep, memory)
        best = self.actions.argmax(q)
        found = self.actions.to_env(best), np.take_along_axis(q, best, 1).mean(1)
        if not self.actions.joint:
            return Analysis(*found)
        every = self.actions.to_env(np.arange(q.shape[1])[:, None])
        greedy = np.float32(best == np.arange(q.shape[1]))
        return Analysis(
            *found, np.stack([every] * len(q)), greedy, np.where(q > -np.inf, q, np.nan)
        )

    @torch.no_grad()
    def legal_values(self, timestep: TimeStep, memory: Nested) -> tuple[np.ndarray, Nested]:
        """Q values that are -inf for illegal actions, and the memory to pass next time."""
        frames = recent_observations(timestep, memory, self._stack)
        q = self.values(nested.to_device(frames, next(self.parameters()).device)).numpy(force=True)
        legal = self.actions.legal(timestep.legal)
        return q if legal is None else np.where(legal, q, -np.inf), frames


class DQN(OffPolicyAgent[QNetwork, DQNConfig, Batch]):
    """`policy.values(observation)` gives Q values, and `target.model` their slow copy."""

    _part, _stored_as = "policy", MappingProxyType({"policy.": ""})

    def __init__(self, policy: QNetwork, config: DQNConfig) -> None:
        super().__init__(policy, config)
        self._all_priorities = self._new_priorities(
            config.priority_exponent, config.priority_correction
        )
        self._priorities = self._all_priorities if config.prioritised else None

    def loss(self, batch: Batch) -> Loss:
        """The squared TD error. The Q value of an action of several branches is their mean."""
        with torch.no_grad():
            # Double Q-learning: the online network chooses, and the target network evaluates.
            online = self.policy.values(batch.next_observation)
            choice = self.policy.actions.argmax(online.masked_fill(batch.next_illegal, -torch.inf))
            next_q = self.target.model(batch.next_observation).gather(1, choice).mean(1)
            target = batch.reward + batch.discount * next_q
        q = self.policy.values(batch.observation).gather(1, batch.action).mean(1)
        error = self.policy.scale.inverse(q - target)
        loss = (batch.weight * error.square()).mean()
        return Loss(loss, {"loss": loss, "value": q.detach().mean()}, error.detach())

    def learn(self, replay: Replay) -> Values:
        metrics = super().learn(replay)
        self.target.update()  # It copies every `target_every` calls, so it is no part of `update`.
        return metrics

    def explore(
        self, timestep: TimeStep, memory: Nested, rng: np.random.Generator, step: int
    ) -> Decision:
        config, actions = self.config, self.policy.actions
        schedule = config.epsilon if config.pretrained else 1, config.epsilon
        length = config.epsilon_steps or config.steps / 5
        epsilon = np.interp(step - config.warmup, (0, length), schedule)
        q, memory = self.policy.legal_values(timestep, memory)
        illegal, noise = q == -np.inf, rng.random(q.shape)
        scores = np.where(rng.random((len(q), 1)) < epsilon, noise - illegal, q)
        action = actions.to_env(actions.argmax(scores))
        return Decision(action, memory, {"illegal": illegal}, {"epsilon": float(epsilon)})

    def parts(self) -> StateDict:
        return {**super().parts(), "target": self.target, "priorities": self._all_priorities}

    @functools.cached_property
    def target(self) -> EMA[nn.Sequential]:
        return EMA(self.policy.values, decay=0, every=self.config.target_every, share=STATISTICS)

    def _make_updater(self) -> Updater:
        config = self.config
        optimizer = adamw(self, config.lr, weight_decay=0)
        updates = config.lr_updates or max(1, config.updates_by(config.steps))
        schedule = TensorCosine(optimizer, updates, floor=0.1)
        return Updater(self, optimizer, clip=config.clip, schedule=schedule)

    def _batch(self, replay: Replay, windows: Windows, weights: np.ndarray) -> Batch:
        # A state's mask is stored with the step out of it. Without one, all actions count.
        illegal = replay.windows(windows.rows[:, -1], 1).notes["illegal"][:, 0]
        action = self.policy.actions.from_env(windows.action[:, 0])
        arrays = {"action": action, "weight": weights, "next_illegal": illegal}
        return transitions(replay, windows, self.config, self.device, **arrays)

    def _tensor_batch(self, replay: TensorReplay, starts: Tensor, weights: Tensor) -> Batch:
        windows = replay.windows(starts, self._window)
        illegal = replay.windows(windows.rows[:, -1], 1).notes["illegal"][:, 0]
        tensors = {"action": windows.action[:, 0], "weight": weights, "next_illegal": illegal}
        return tensor_transitions(replay, windows, self.config, **tensors)

    def _encode_actions(self, action: np.ndarray) -> np.ndarray:
        return self.policy.actions.from_env(action)
