"""Soft actor-critic (Haarnoja et al., 2018), with twin critics and a learned temperature."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from deadreckon.agents.offpolicy.config import SACConfig
from deadreckon.agents.offpolicy.perceptrons import Perceptrons, Trace
from deadreckon.agents.offpolicy.transitions import Transitions, transitions
from deadreckon.envs.batch import TimeStep
from deadreckon.envs.history import recent_observations
from deadreckon.models.observations import Features
from deadreckon.optim.averaging import EMA
from deadreckon.optim.updater import Updater
from deadreckon.replay.buffer import Replay
from deadreckon.runtime import nested
from deadreckon.train.online import Online, spaces_of, unfit_actions
from deadreckon.train.protocols import Decision, Values

_LOG_STD_RANGE = (-10.0, 2.0)
_LOG_CONSTANT = math.log(4 * math.sqrt(2 * math.pi))  # Of tanh's slope, and of the Gaussian.


def experiment(config: SACConfig, device: torch.device) -> Online:
    return Online(config, device, SAC)


class Draw(NamedTuple):
    """tanh(mean + offset), where the offset is std * noise."""

    action: torch.Tensor  # [B, A]
    surprise: torch.Tensor  # [B]: minus its log density.
    offset: torch.Tensor  # [B, A]
    log_std: torch.Tensor  # [B, A], before it was clamped.
    trace: Trace


class SquashedGaussian(nn.Module):
    """The actor. Learning sees flat actions in [-1, 1], and only the environment its own units."""

    low: torch.Tensor
    high: torch.Tensor

    def __init__(self, config: SACConfig, spec: Mapping[str, Any]) -> None:
        super().__init__()
        observations, actions = spaces_of(spec)
        floats = np.issubdtype(actions.dtype or object, np.floating)
        if not (isinstance(actions, gym.spaces.Box) and floats and actions.is_bounded()):
            raise unfit_actions("sac needs bounded continuous actions", config.env, actions)
        self._space, self.size = actions, actions.low.size
        self._stack, self.feed_forward = config.frame_stack, config.frame_stack == 1
        self.features = Features(observations, config.frame_stack)
        self.network = Perceptrons(1, [self.features.width, *config.hidden, 2 * self.size])
        self.register_buffer("low", torch.tensor(actions.low).float(), persistent=False)
        self.register_buffer("high", torch.tensor(actions.high).float(), persistent=False)

    def forward(self, observation: Any) -> torch.Tensor:
        return self._rescale(self._likeliest(self.features(observation)))

    @torch.no_grad()
    def act(self, timestep: TimeStep, memory: Any, rng: np.random.Generator) -> tuple[Any, Any]:
        features, frames = self.perceive(timestep, memory)
        return self.for_environment(self._likeliest(features)), frames

    def perceive(self, timestep: TimeStep, memory: Any) -> tuple[torch.Tensor, Any]:
        """Features [B, F], and the memory to pass next time."""
        frames = recent_observations(timestep, memory, self._stack)
        return self.features(nested.to_device(frames, self.low.device)), frames

    def draw(self, features: torch.Tensor, noise: torch.Tensor) -> Draw:
        """The actions that standard normal `noise` [B, A] leads to."""
        trace = self.network(features)
        mean, unclamped = trace.outputs[0].chunk(2, -1)
        log_std = unclamped.clamp(*_LOG_STD_RANGE)
        offset = log_std.exp() * noise
        raw = mean + offset
        # The slope of tanh is 4 / (e^x + e^-x)^2, a form that survives where tanh rounds to 1.
        surprise = log_std.addcmul(noise, noise, value=0.5).sub(raw.logaddexp(-raw), alpha=2)
        return Draw(raw.tanh(), (surprise + _LOG_CONSTANT).sum(-1), offset, unclamped, trace)

    def for_environment(self, squashed: torch.Tensor) -> np.ndarray:
        action = self._rescale(squashed).numpy(force=True).astype(self._space.dtype)
        return action.clip(self._space.low, self._space.high)  # float64 bounds round in float32.

    def _likeliest(self, features: torch.Tensor) -> torch.Tensor:
        return self.network(features).outputs[0, :, : self.size].tanh()

    def _rescale(self, squashed: torch.Tensor) -> torch.Tensor:
        share = (squashed.reshape(squashed.shape[0], *self.low.shape) + 1) / 2
        return ((1 - share) * self.low + share * self.high).clamp(self.low, self.high)


class Critics(nn.Module):
    """Two value networks. They share the actor's features, which they alone train."""

    def __init__(self, policy: SquashedGaussian, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.features = policy.features
        self.network = Perceptrons(2, [self.features.width + policy.size, *hidden, 1])


class SAC:
    """Its gradients are written out, for speed. A test holds them to autograd's."""

    def __init__(self, config: SACConfig, spec: Mapping[str, Any], device: torch.device) -> None:
        self._config, self._device = config, device
        self.policy = SquashedGaussian(config, spec)
        self._critics = Critics(self.policy, config.hidden)
        self._log_temperature = nn.Parameter(torch.tensor(math.log(config.temperature)))
        self._model = nn.ModuleDict({"policy": self.policy, "critics": self._critics})
        self._model.register_parameter("log_temperature", self._log_temperature)
        optimizer = torch.optim.Adam(self._model.to(device).parameters(), config.lr, fused=True)
        self._update = Updater(self._model, optimizer)
        self._target = EMA(self._critics, decay=1 - config.tau)

    def parts(self) -> dict[str, Any]:
        return {"model": self._model, "target": self._target, "updater": self._update}

    @torch.no_grad()
    def explore(
        self, timestep: TimeStep, memory: Any, rng: np.random.Generator, step: int
    ) -> Decision:
        features, memory = self.policy.perceive(timestep, memory)
        shape = len(features), self.policy.size
        if step <= self._config.warmup:
            action = features.new_tensor(rng.uniform(-1, 1, shape))
        else:
            action = self.policy.draw(features, features.new_tensor(rng.normal(size=shape))).action
        notes = {"squashed": action.numpy(force=True)}
        return Decision(self.policy.for_environment(action), memory, notes)

    def learn(self, replay: Replay) -> Values:
        windows = replay.sample(self._config.batch_size, self._config.return_steps)
        batch = transitions(replay, windows, self._config, self._device)
        taken = nested.to_device(windows.notes["squashed"][:, 0], self._device)
        features = self.policy.features(batch.observation)
        with torch.no_grad():
            temperature = self._log_temperature.exp()
            returns = self._soft_returns(batch, temperature, torch.randn_like(taken))
            metrics = self._fit_critics(features, taken, returns)
            metrics |= self._improve_actor(features, temperature, torch.randn_like(taken))
            # The temperature rises while the entropy is below its target.
            self._log_temperature.grad = metrics["entropy"] - self._config.target_entropy
        self._update.step()
        self._target.update()
        return {**metrics, "temperature": temperature}

    def _soft_returns(
        self, batch: Transitions, temperature: torch.Tensor, noise: torch.Tensor
    ) -> torch.Tensor:
        target = self._target.model
        drawn = self.policy.draw(self.policy.features(batch.later), noise)
        values = target.network(torch.cat([target.features(batch.later), drawn.action], 1)).outputs
        worth = values.amin((0, 2)).addcmul(temperature, drawn.surprise)
        return batch.reward.addcmul(batch.discount, worth)

    def _fit_critics(
        self, features: torch.Tensor, action: torch.Tensor, returns: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """The gradient of mean((value - returns) ** 2), over both critics."""
        network = self._critics.network
        trace = network(torch.cat([features, action], 1))
        error = trace.outputs - returns[:, None]
        seen = slice(features.shape[1]) if features.requires_grad else None  # Images have weights.
        slope = network.backward(trace, error / len(returns), columns=seen)
        if seen:
            self._critics.features.zero_grad()
            features.backward(slope)
        return {"loss/critic": error.square().mean(), "value": trace.outputs.mean()}

    def _improve_actor(
        self, features: torch.Tensor, temperature: torch.Tensor, noise: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """The gradient of -mean(the lower critic's value + temperature * surprise)."""
        critics, size = self._critics.network, self.policy.size
        action, surprise, offset, log_std, actor_trace = self.policy.draw(features, noise)
        trace = critics(torch.cat([features, action], 1))
        value, lower = trace.outputs.min(0, keepdim=True)
        chosen = torch.zeros_like(trace.outputs).scatter_(0, lower, 1)
        uphill = critics.backward(trace, chosen, learn=False, columns=slice(-size, None))
        # tanh's slope is 1 - action ** 2, and surprise's slope in what goes into it is -2 * action.
        by_mean = (uphill * action + 2 * temperature) * action - uphill
        by_log_std = (by_mean * offset - temperature) * (log_std == log_std.clamp(*_LOG_STD_RANGE))
        slope = torch.cat([by_mean, by_log_std], 1)[None] / len(action)
        self.policy.network.backward(actor_trace, slope)
        entropy = surprise.mean()
        return {"loss/actor": -value.mean() - temperature * entropy, "entropy": entropy / size}
