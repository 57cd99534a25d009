"""The network of EfficientZero (Ye et al., 2021), with the action embedding of its V2.

A latent state is a map of features, kept flat with its channels last, where a GPU wants them.
"""

import gymnasium as gym
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from deadreckon.agents.muzero.actions import Actions
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.model import (
    Chance,
    Model,
    NetworkOutput,
    PrefixState,
    Unrolled,
    prefix_outputs,
    value_range,
)
from deadreckon.agents.muzero.networks import zero_layer
from deadreckon.errors import InputError
from deadreckon.nn.observations import axes_of
from deadreckon.nn.precision import compute_in
from deadreckon.types import Spec

_DOWNSAMPLING = 16
_ACTION_CHANNELS, _HEAD_CHANNELS = 16, 16


class EfficientZeroModel(Model):
    value_prefix = True

    def __init__(
        self, config: MuZeroConfig, spec: Spec, observations: gym.Space, actions: Actions
    ) -> None:
        super().__init__()
        if not isinstance(observations, Box) or len(observations.shape) < 2 or actions.sampled:
            raise InputError(
                "model.network efficientzero needs images, and discrete actions that are not "
                f"sampled. {config.env} observes {observations}."
            )
        size, self._horizon = config.model, config.unroll
        self.representation = _Representation(
            observations, config.frame_stack, size.channels, size.blocks
        )
        height, width = self.representation.sides
        shape, self.latent_size = (height, width, size.channels), height * width * size.channels
        self.dynamics = _Dynamics(shape, size.blocks, actions.policy_width)
        self.trunk = _OnMap(shape, *_blocks(size.channels, size.blocks))
        features = height * width * _HEAD_CHANNELS
        self.reward_features, self.value_features, self.policy_features = (
            _OnMap(shape, *_conv(size.channels, _HEAD_CHANNELS, side=1), nn.ReLU())
            for _ in range(3)
        )
        self.prefix = nn.LSTMCell(features, size.hidden)
        self.reward = nn.Sequential(
            nn.BatchNorm1d(size.hidden), nn.ReLU(), *_head(size.hidden, size.head, size.bins)
        )
        self.value = _head(features, size.head, size.bins)
        self.policy = _head(features, size.head, actions.policy_width)
        self.support, self.scale = value_range(size)
        compute_in(config.precision, self.representation, self.dynamics, self.trunk)

    def state(self, observation: Tensor) -> PrefixState:
        return PrefixState.first(self.representation(observation), self.prefix.hidden_size)

    def latent(self, state: PrefixState) -> Tensor:
        return state.latent

    def initial_inference(self, observation: Tensor) -> NetworkOutput:
        state = self.state(observation)
        value, policy = self._predict(state.latent)
        return NetworkOutput(self.scalar(value), None, policy, state)

    def recurrent_inference(self, state: PrefixState, action: Tensor) -> NetworkOutput:
        latent = self.dynamics(state.latent, action)
        hidden, cell = self.prefix(self.reward_features(latent), (state.hidden, state.cell))
        value, policy = self._predict(latent)
        total, value = self.scalar(torch.stack([self.reward(hidden), value]))
        after = state.then(latent, hidden, cell, total, self._horizon)
        return NetworkOutput(value, total - state.total, policy, after)

    def unroll(self, observation: Tensor, actions: Tensor, chance: Chance | None) -> Unrolled:
        """The heads run once on all the steps, which share their batch statistics."""
        latents = [self.representation(observation)]
        for action in actions.unbind(1):
            latent = self.dynamics(latents[-1], action)
            latents.append((latent + latent.detach()) / 2)  # The same, with half the gradient.
        states = torch.stack(latents, 1)
        value, policy = (
            each.unflatten(0, states.shape[:2]) for each in self._predict(states.flatten(0, 1))
        )
        features = self.reward_features(states[:, 1:].flatten(0, 1)).unflatten(0, actions.shape)
        outputs = prefix_outputs(self.prefix, features)
        reward = self.reward(outputs.flatten(0, 1)).unflatten(0, actions.shape)
        return Unrolled(value, reward, policy, states[:, 1:])

    def consistency_heads(self, width: int) -> tuple[nn.Module, nn.Module]:
        def layer(inputs: int, outputs: int) -> list[nn.Module]:
            return [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()]

        projector = *layer(self.latent_size, width), *layer(width, width), *layer(width, width)[:-1]
        bottleneck = max(1, width // 4)
        predictor = *layer(width, bottleneck), nn.Linear(bottleneck, width)
        return _EachStep(*projector), _EachStep(*predictor)

    def _predict(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the value and of the policy."""
        shared = self.trunk(latent)
        return self.value(self.value_features(shared)), self.policy(self.policy_features(shared))


class _Representation(nn.Sequential):
    """Frames [B, stack, ...] to a map whose sides are a sixteenth of theirs."""

    def __init__(self, space: Box, stack: int, channels: int, blocks: int) -> None:
        frames, height, width, depth = axes_of(space)
        half = max(1, channels // 2)
        super().__init__(
            *_conv(stack * frames * depth, half, stride=2),
            nn.ReLU(),
            _Residual(half, half),
            _Residual(half, channels, stride=2),
            _Residual(channels, channels),
            _pool(),
            _Residual(channels, channels),
            _pool(),
            *_blocks(channels, blocks),
        )
        self._shape = stack * frames, height, width, depth
        self._scale = 1 / max(1.0, float(space.high.max())) if space.is_bounded() else 1.0
        self.sides = -(-height // _DOWNSAMPLING), -(-width // _DOWNSAMPLING)

    def forward(self, input: Tensor) -> Tensor:
        pixels = input.reshape(-1, *self._shape).permute(0, 2, 3, 1, 4).flatten(3)
        return _flat(super().forward((pixels.float() * self._scale).permute(0, 3, 1, 2)))


def _pool() -> nn.Module:
    # Padded apart, as torch's CUDA gradient of a padded pool over channels-last maps can be wrong.
    return nn.Sequential(nn.ZeroPad2d(1), nn.AvgPool2d(3, 2))


class _Dynamics(nn.Module):
    def __init__(self, shape: tuple[int, int, int], blocks: int, actions: int) -> None:
        super().__init__()
        self._shape, self._actions, channels = shape, actions, shape[-1]
        # A 1x1 convolution of a constant plane, and its norm, with the same weights at every place.
        self.embedding = nn.Sequential(
            nn.Linear(1, _ACTION_CHANNELS), nn.LayerNorm(_ACTION_CHANNELS), nn.ReLU()
        )
        self.inward = nn.Sequential(*_conv(channels + _ACTION_CHANNELS, channels))
        self.outward = nn.Sequential(nn.ReLU(), *_blocks(channels, blocks))

    def forward(self, latent: Tensor, action: Tensor) -> Tensor:
        state = latent.reshape(-1, *self._shape)
        embedded = self.embedding(action[:, None] / self._actions).to(state.dtype)
        planes = embedded[:, None, None].expand(-1, *self._shape[:2], -1)
        change = self.inward(torch.cat([state, planes], -1).permute(0, 3, 1, 2))
        return _flat(self.outward(change + state.permute(0, 3, 1, 2)))


class _OnMap(nn.Sequential):
    """Convolutions from one flat state to another."""

    def __init__(self, shape: tuple[int, int, int], *layers: nn.Module) -> None:
        super().__init__(*layers)
        self._shape = shape

    def forward(self, input: Tensor) -> Tensor:
        return _flat(super().forward(input.reshape(-1, *self._shape).permute(0, 3, 1, 2)))


class _EachStep(nn.Sequential):
    """Layers for states [B, K, L], whose batch statistics cover both of the first axes."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(0, 1)).unflatten(0, input.shape[:2])


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.inner = nn.Sequential(
            *_conv(inputs, outputs, stride), nn.ReLU(), *_conv(outputs, outputs)
        )
        self.skip = _conv(inputs, outputs, stride)[0] if stride > 1 else nn.Identity()

    def forward(self, planes: Tensor) -> Tensor:
        return (self.inner(planes) + self.skip(planes)).relu()


def _conv(inputs: int, outputs: int, stride: int = 1, side: int = 3) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, side, stride, padding=side // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


def _blocks(channels: int, count: int) -> list[nn.Module]:
    return [_Residual(channels, channels) for _ in range(count)]


def _head(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    first = nn.Linear(inputs, hidden), nn.BatchNorm1d(hidden), nn.ReLU()
    return nn.Sequential(*first, zero_layer(hidden, outputs))


def _flat(planes: Tensor) -> Tensor:
    return planes.permute(0, 2, 3, 1).flatten(1)
