"""Soft actor-critic (Haarnoja et al., 2018), with twin critics and a learned temperature."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.nn import functional

from deadreckon.agents.offpolicy.config import SACConfig
from deadreckon.agents.offpolicy.transitions import transitions
from deadreckon.data.replay import Replay
from deadreckon.envs.batch import Situation
from deadreckon.envs.history import recent_observations
from deadreckon.nn.observations import Features
from deadreckon.optim.averaging import EMA
from deadreckon.optim.parameters import frozen
from deadreckon.optim.updater import Updater
from deadreckon.runtime import nested
from deadreckon.train.online import Online, spaces_of, unfit_actions
from deadreckon.train.protocols import Decision, Values

_LOG_STD_RANGE = (-10.0, 2.0)
_LOG_CONSTANT = math.log(4 * math.sqrt(2 * math.pi))  # Of tanh's slope, and of the Gaussian.


def experiment(config: SACConfig, device: torch.device) -> Online:
    return Online(config, device, SAC)


class SquashedGaussian(nn.Module):
    """The actor. Learning sees flat actions in [-1, 1], and only the environment its own units."""

    low: torch.Tensor
    high: torch.Tensor

    def __init__(self, config: SACConfig, spec: Mapping[str, Any]) -> None:
        super().__init__()
        observations, actions = spaces_of(spec)
        box = isinstance(actions, gym.spaces.Box) and np.issubdtype(actions.dtype, np.floating)
        if not (box and isinstance(actions, gym.spaces.Box) and actions.is_bounded()):
            raise unfit_actions("sac needs bounded continuous actions", config.env, actions)
        self._space, self.size = actions, actions.low.size
        self._stack, self.feed_forward = config.frame_stack, config.frame_stack == 1
        self.features = Features(observations, config.frame_stack)
        self.layers = _layers(nn.Linear, [self.features.width, *config.hidden, 2 * self.size])
        self.register_buffer("low", torch.tensor(actions.low).float(), persistent=False)
        self.register_buffer("high", torch.tensor(actions.high).float(), persistent=False)

    def forward(self, observation: Any) -> torch.Tensor:
        mean = self.layers(self.features(observation))[:, : self.size]
        return self._rescale(mean.tanh())

    @torch.no_grad()
    def act(self, situation: Situation, memory: Any, rng: np.random.Generator) -> tuple[Any, Any]:
        features, frames = self.perceive(situation, memory)
        return self.for_environment(self.layers(features)[:, : self.size].tanh()), frames

    def perceive(self, situation: Situation, memory: Any) -> tuple[torch.Tensor, Any]:
        """Features [B, F], and the memory to pass next time."""
        frames = recent_observations(situation, memory, self._stack)
        return self.features(nested.to_device(frames, self.low.device)), frames

    def sample(self, features: torch.Tensor, noise: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The actions [B, A] that standard normal `noise` leads to, and their log densities [B]."""
        mean, log_std = self.layers(features).chunk(2, -1)
        log_std = log_std.clamp(*_LOG_STD_RANGE)
        raw = torch.addcmul(mean, log_std.exp(), noise)
        # The slope of tanh is 4 / (e^x + e^-x)^2, a form that survives where tanh rounds to 1.
        surprise = log_std.addcmul(noise, noise, value=0.5).sub(raw.logaddexp(-raw), alpha=2)
        return raw.tanh(), -self.size * _LOG_CONSTANT - surprise.sum(-1)

    def for_environment(self, squashed: torch.Tensor) -> np.ndarray:
        action = self._rescale(squashed).numpy(force=True).astype(self._space.dtype)
        return action.clip(self._space.low, self._space.high)  # float64 bounds round in float32.

    def _rescale(self, squashed: torch.Tensor) -> torch.Tensor:
        share = (squashed.reshape(squashed.shape[0], *self.low.shape) + 1) / 2
        return ((1 - share) * self.low + share * self.high).clamp(self.low, self.high)


class Critics(nn.Module):
    """Two value networks, stacked so that each layer of both is one product of matrices."""

    def __init__(self, features: Features, actions: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.features = features
        self.layers = _layers(_TwinLinear, [features.width + actions, *hidden, 1])

    def forward(self, features: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        """Each one's value for features [B, F] and actions [B, A]: [2, B]."""
        return self.layers(torch.cat([features.T, action.T]).expand(2, -1, -1)).squeeze(1)


class SAC:
    def __init__(self, config: SACConfig, spec: Mapping[str, Any], device: torch.device) -> None:
        self._config, self._device = config, device
        self.policy = SquashedGaussian(config, spec)
        self.critics = Critics(self.policy.features, self.policy.size, config.hidden)
        self._log_temperature = nn.Parameter(torch.tensor(math.log(config.temperature)))
        self._model = nn.ModuleDict({"policy": self.policy, "critics": self.critics})
        self._model.register_parameter("log_temperature", self._log_temperature)
        self._model.to(device)
        self._critic_weights = list(self.critics.layers.parameters())
        optimizer = torch.optim.Adam(self._model.parameters(), config.lr, fused=True)
        self._update = Updater(self._model, optimizer, accumulate=2)
        self._target = EMA(self.critics, decay=1 - config.tau)

    def parts(self) -> dict[str, Any]:
        return {"model": self._model, "target": self._target, "updater": self._update}

    @torch.no_grad()
    def explore(
        self, situation: Situation, memory: Any, rng: np.random.Generator, step: int
    ) -> Decision:
        features, memory = self.policy.perceive(situation, memory)
        shape = len(features), self.policy.size
        if step <= self._config.warmup:
            action = features.new_tensor(rng.uniform(-1, 1, shape))
        else:
            action, _ = self.policy.sample(features, features.new_tensor(rng.normal(size=shape)))
        notes = {"squashed": action.numpy(force=True)}
        return Decision(self.policy.for_environment(action), memory, notes)

    def learn(self, replay: Replay) -> Values:
        config, policy, critics = self._config, self.policy, self.critics
        windows = replay.sample(config.batch_size, config.return_steps)
        batch = transitions(replay, windows, config, self._device)
        taken = nested.to_device(windows.notes["squashed"][:, 0], self._device)
        temperature = self._log_temperature.detach().exp()

        with torch.inference_mode():
            target = self._target.model
            action, log_density = policy.sample(
                policy.features(batch.later), torch.randn_like(taken)
            )
            worth = target(target.features(batch.later), action).amin(0)
            returns = batch.reward + batch.discount * (worth - temperature * log_density)
        features = critics.features(batch.observation)
        values = critics(features, taken)
        critic_loss = functional.mse_loss(values, returns.expand(2, -1).clone())
        self._update(critic_loss)  # Only gathers the gradient, while the activations are in cache.

        features = features.detach()  # Only the critics train the convolutions, if there are any.
        action, log_density = policy.sample(features, torch.randn_like(taken))
        with frozen(self._critic_weights):
            actor_loss = (temperature * log_density - critics(features, action).amin(0)).mean()

        entropy = -log_density.detach().mean() / policy.size
        temperature_loss = self._log_temperature * (entropy - config.target_entropy)

        # The three losses reach separate weights, so one step of Adam serves them all.
        self._update(actor_loss + temperature_loss)
        self._target.update()
        return {
            "loss/critic": critic_loss,
            "loss/actor": actor_loss,
            "value": values.detach().mean(),
            "entropy": entropy,
            "temperature": temperature,
        }


class _TwinLinear(nn.Module):
    """Two linear layers, [2, inputs, B] to [2, outputs, B]. The batch is fastest when last."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # As in nn.Linear.
        self.weight = nn.Parameter(torch.empty(2, outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(2, outputs, 1).uniform_(-bound, bound))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.baddbmm(self.bias, self.weight, inputs)


def _layers(linear: Callable[[int, int], nn.Module], widths: Sequence[int]) -> nn.Sequential:
    pairs = ((linear(*sizes), nn.ReLU(inplace=True)) for sizes in itertools.pairwise(widths))
    return nn.Sequential(*list(itertools.chain(*pairs))[:-1])
