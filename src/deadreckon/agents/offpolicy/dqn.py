"""DQN (Mnih et al., 2015) with double Q-learning, n-step returns and prioritised replay."""

import itertools
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from deadreckon.agents.offpolicy.config import DQNConfig
from deadreckon.agents.offpolicy.transitions import transitions
from deadreckon.envs.batch import TimeStep
from deadreckon.envs.history import recent_observations
from deadreckon.models.observations import Features
from deadreckon.optim.averaging import EMA
from deadreckon.optim.parameters import adamw
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.optim.updater import Updater
from deadreckon.replay.buffer import Replay
from deadreckon.replay.priorities import Priorities
from deadreckon.runtime import nested
from deadreckon.train.online import Online, spaces_of, unfit_actions
from deadreckon.train.protocols import Decision, Values


def experiment(config: DQNConfig, device: torch.device) -> Online:
    return Online(config, device, DQN)


class Greedy(nn.Module):
    """Takes the legal action of the highest value."""

    def __init__(self, config: DQNConfig, spec: Mapping[str, Any]) -> None:
        super().__init__()
        observations, actions = spaces_of(spec)
        if not isinstance(actions, gym.spaces.Discrete):
            raise unfit_actions("dqn needs discrete actions", config.env, actions)
        self.actions, self.first_action = int(actions.n), int(actions.start)
        self._stack, self.feed_forward = config.frame_stack, config.frame_stack == 1
        features = Features(observations, config.frame_stack)
        widths = [features.width, *config.hidden]
        self.values = nn.Sequential(features)
        for before, after in itertools.pairwise(widths):
            # The norm keeps bootstrapped values from running away, at high learning rates too.
            self.values.extend([nn.Linear(before, after), nn.LayerNorm(after), nn.ReLU()])
        self.values.append(nn.Linear(widths[-1], self.actions))

    def forward(self, observation: Any) -> torch.Tensor:
        return self.values(observation).argmax(-1) + self.first_action

    @torch.no_grad()
    def act(self, timestep: TimeStep, memory: Any, rng: np.random.Generator) -> tuple[Any, Any]:
        frames = recent_observations(timestep, memory, self._stack)
        values = self.values(nested.to_device(frames, next(self.parameters()).device))
        return _best(values.numpy(force=True), timestep.legal) + self.first_action, frames


class DQN:
    def __init__(self, config: DQNConfig, spec: Mapping[str, Any], device: torch.device) -> None:
        self._config, self._device = config, device
        self.policy = Greedy(config, spec).to(device)
        optimizer = adamw(self.policy, config.lr, weight_decay=0)
        schedule = warmup_cosine(optimizer, config.lr_updates, floor=0.1)
        self._update = Updater(self.policy, optimizer, clip=config.clip, schedule=schedule)
        self._target = EMA(self.policy.values, decay=0, every=config.target_every)
        self._priorities = Priorities(
            config.priority_exponent, config.priority_correction, seed=config.seed
        )

    def parts(self) -> dict[str, Any]:
        learned = {"policy": self.policy, "target": self._target, "updater": self._update}
        return {**learned, "priorities": self._priorities}

    def explore(
        self, timestep: TimeStep, memory: Any, rng: np.random.Generator, step: int
    ) -> Decision:
        config, shape = self._config, (len(timestep.first), self.policy.actions)
        epsilon = np.interp(step - config.warmup, (0, config.epsilon_steps), (1, config.epsilon))
        greedy, memory = self.policy.act(timestep, memory, rng)
        legal = np.ones(shape, bool) if timestep.legal is None else timestep.legal
        anything = _best(rng.random(shape), legal) + self.policy.first_action
        action = np.where(rng.random(shape[0]) < epsilon, anything, greedy)
        return Decision(action, memory, {"illegal": ~legal}, {"epsilon": float(epsilon)})

    def learn(self, replay: Replay) -> Values:
        config, values = self._config, self.policy.values
        if config.prioritised:
            windows, weight = self._priorities.sample(
                replay, config.batch_size, config.return_steps
            )
        else:
            windows = replay.sample(config.batch_size, config.return_steps)
            weight = np.ones(config.batch_size, np.float32)
        batch = transitions(replay, windows, config, self._device)
        # A state's mask is stored with the step out of it. Without one, all actions count.
        illegal = replay.windows(windows.rows[:, -1], 1).notes["illegal"][:, 0]
        taken = windows.action[:, :1] - self.policy.first_action
        action, illegal, weights = nested.to_device((taken, illegal, weight), self._device)

        with torch.no_grad():
            # Double Q-learning: one network chooses, and the other says what the choice is worth.
            choice = values(batch.later).masked_fill(illegal, -torch.inf).argmax(1, keepdim=True)
            worth = self._target.model(batch.later).gather(1, choice).squeeze(1)
            target = batch.reward + batch.discount * worth
        value = values(batch.observation).gather(1, action).squeeze(1)
        error = value - target
        loss = (weights * error.square()).mean()

        self._update(loss)
        self._target.update()
        if config.prioritised:
            self._priorities.update(windows.rows[:, 0], error.numpy(force=True))
        return {"loss": loss, "value": value.detach().mean(), "grad_norm": self._update.grad_norm}


def _best(scores: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
    return (scores if legal is None else np.where(legal, scores, -np.inf)).argmax(-1)
