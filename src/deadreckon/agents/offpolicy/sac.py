"""Soft actor-critic (Haarnoja et al., 2018), with twin critics and a learned temperature."""

import functools
import math
from types import MappingProxyType

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from deadreckon.agents.offpolicy.config import SACConfig
from deadreckon.agents.offpolicy.transitions import (
    Batch,
    return_scale,
    tensor_transitions,
    transitions,
)
from deadreckon.envs.batch import TimeStep
from deadreckon.envs.history import recent_observations
from deadreckon.models.encoders import build_encoder
from deadreckon.models.ensemble import MLPEnsemble
from deadreckon.models.normalisers import STATISTICS, ReturnScale
from deadreckon.models.precision import compute_in, convolutional_parts
from deadreckon.optim.averaging import EMA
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
from deadreckon.types import Spec, StateDict

_LOG_STD_RANGE = (-10.0, 2.0)
_LOG_CONSTANT = math.log(4 * math.sqrt(2 * math.pi))  # Of tanh's derivative, and of the Gaussian.


def experiment(config: SACConfig, device: torch.device) -> Online:
    return Online(config, device, functools.partial(build_agent, SAC, ActorCritic))


class Critics(nn.Module):
    """Two Q networks. They share the actor's encoder, which they alone train."""

    def __init__(self, features: nn.Module, widths: list[int], scale: ReturnScale) -> None:
        super().__init__()
        self.features, self.network, self.scale = features, MLPEnsemble(2, widths), scale

    def forward(self, features: Tensor, action: Tensor, frozen: bool = False) -> Tensor:
        """Q values [2, B]. If `frozen`, only the inputs get a gradient."""
        return self.scale(self.network(torch.cat([features, action], 1), frozen).squeeze(2))


class ActorCritic(nn.Module):
    """The policy. Learning sees flat actions in [-1, 1], and only the environment its own units."""

    low: Tensor
    high: Tensor

    def __init__(self, config: SACConfig, spec: Spec) -> None:
        super().__init__()
        observations, actions = spaces_of(spec)
        floats = np.issubdtype(actions.dtype or object, np.floating)
        if not (isinstance(actions, gym.spaces.Box) and floats and actions.is_bounded()):
            raise unfit_actions("sac needs bounded continuous actions", config.env, actions)
        self._space, self.size, self._knows_values = actions, actions.low.size, True
        self._stack, self.feed_forward = config.frame_stack, config.frame_stack == 1
        self.features = build_encoder(
            config.encoder, observations, config.frame_stack, config.normalise_observations
        )
        compute_in(config.precision, *convolutional_parts(self.features))
        self.network = MLPEnsemble(1, [self.features.width, *config.hidden, 2 * self.size])
        widths = [self.features.width + self.size, *config.hidden, 1]
        self.critics = Critics(self.features, widths, return_scale(config))
        self.register_buffer("low", torch.tensor(actions.low).float(), persistent=False)
        self.register_buffer("high", torch.tensor(actions.high).float(), persistent=False)

    def forward(self, observation: Nested) -> Tensor:
        return self._rescale(self._mode(self.features(observation)))

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The actions [B, A] that standard normal `noise` leads to, and their log density [B]."""
        mean, log_std = self.network(features).squeeze(0).chunk(2, -1)
        log_std = log_std.clamp(*_LOG_STD_RANGE)
        raw = mean.addcmul(log_std.exp(), noise)
        # tanh's derivative is 4 / (e^x + e^-x)^2, a form that survives where tanh rounds to 1.
        log_prob = 2 * raw.logaddexp(-raw) - log_std - (noise.square() / 2 + _LOG_CONSTANT)
        return raw.tanh(), log_prob.sum(-1)

    @torch.no_grad()
    def act(
        self, timestep: TimeStep, memory: Nested, rng: np.random.Generator
    ) -> tuple[np.ndarray, Nested]:
        features, frames = self.encode(timestep, memory)
        return self.to_env(self._mode(features)), frames

    @torch.no_grad()
    def analyse(self, timestep: TimeStep, memory: Nested, rng: np.random.Generator) -> Analysis:
        features, _ = self.encode(timestep, memory)
        value = self.critics(features, action := self._mode(features)).amin(0).numpy(force=True)
        return Analysis(self.to_env(action), value if self._knows_values else None)

    def encode(self, timestep: TimeStep, memory: Nested) -> tuple[Tensor, Nested]:
        """Features [B, F], and the memory to pass next time."""
        frames = recent_observations(timestep, memory, self._stack)
        return self.features(nested.to_device(frames, self.low.device)), frames

    def to_env(self, squashed: Tensor) -> np.ndarray:
        action = self._rescale(squashed).numpy(force=True).astype(self._space.dtype)
        if np.isnan(action).any():
            raise FloatingPointError("The policy's action is not finite.")
        return action.clip(self._space.low, self._space.high)  # float64 bounds round in float32.

    def complete(self, weights: StateDict) -> StateDict:
        """A stored policy may have the actor alone. It then has no value to give."""
        self._knows_values = any(name.startswith("critics.") for name in weights)
        if self._knows_values:
            return weights
        encoder = {f"critics.{k}": v for k, v in weights.items() if k.startswith("features.")}
        return {**self.critics.state_dict(prefix="critics."), **encoder, **weights}

    def _mode(self, features: Tensor) -> Tensor:
        return self.network(features)[0, :, : self.size].tanh()

    def _rescale(self, squashed: Tensor) -> Tensor:
        share = (squashed.reshape(squashed.shape[0], *self.low.shape) + 1) / 2
        return ((1 - share) * self.low + share * self.high).clamp(self.low, self.high)


class SAC(OffPolicyAgent[ActorCritic, SACConfig, Batch]):
    """`policy` has the encoder as `features`, the actor as `sample`, and the `critics`."""

    _part, _stored_as = "model", MappingProxyType({"policy.critics.": "critics."})

    def __init__(self, policy: ActorCritic, config: SACConfig) -> None:
        super().__init__(policy, config)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.temperature)))

    def loss(self, batch: Batch) -> Loss:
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
        entropy = -log_prob.detach().mean() / policy.size
        temperature_loss = self.log_temperature * (entropy - self.config.target_entropy)
        metrics = {"loss/critic": critic_loss, "value": q.detach().mean(), "loss/actor": actor_loss}
        metrics |= {"entropy": entropy, "temperature": temperature}
        return Loss(critic_loss + actor_loss + temperature_loss, metrics)

    def update(self, batch: Batch) -> Loss:
        loss = super().update(batch)
        self.target.update()
        return loss

    @torch.no_grad()
    def explore(
        self, timestep: TimeStep, memory: Nested, rng: np.random.Generator, step: int
    ) -> Decision:
        features, memory = self.policy.encode(timestep, memory)
        shape = len(features), self.policy.size
        if step <= self.config.warmup and not self.config.pretrained:
            action = features.new_tensor(rng.uniform(-1, 1, shape))
        else:
            action, _ = self.policy.sample(features, features.new_tensor(rng.normal(size=shape)))
        return Decision(self.policy.to_env(action), memory, {"squashed": action.numpy(force=True)})

    def parts(self) -> StateDict:
        return {**super().parts(), "target": self.target}

    @functools.cached_property
    def target(self) -> EMA[Critics]:
        return EMA(self.policy.critics, decay=1 - self.config.tau, share=STATISTICS)

    def _make_updater(self) -> Updater:
        fused = self.device.type in ("cpu", "cuda")
        return Updater(self, torch.optim.Adam(self.parameters(), self.config.lr, fused=fused))

    def _batch(self, replay: Replay, windows: Windows, weights: np.ndarray) -> Batch:
        action = windows.notes["squashed"][:, 0]
        return transitions(replay, windows, self.config, self.device, action=action, weight=weights)

    def _tensor_batch(self, replay: TensorReplay, starts: Tensor, weights: Tensor) -> Batch:
        windows = replay.windows(starts, self._window)
        action = windows.notes["squashed"][:, 0]
        return tensor_transitions(replay, windows, self.config, action=action, weight=weights)

    def _count_replayed_update(self) -> None:
        super()._count_replayed_update()
        self.target.calls += 1
