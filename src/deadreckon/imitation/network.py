"""The network of bc, diffusion-policy and act, and what any policy's network must do."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from deadreckon.config.imitation import CloningConfig
from deadreckon.data.demos import Field
from deadreckon.imitation.heads import build_head
from deadreckon.imitation.heads.base import Conditioning, FeatureSizes, Head
from deadreckon.nn.cameras import CameraEncoder
from deadreckon.nn.encoders import OwnEncoder
from deadreckon.nn.inputs import WORDS, JoinedLinear

CONDITION = 64


class Shapes(NamedTuple):
    """What a network's sizes follow, besides its config."""

    inputs: Mapping[str, Field]  # With the cameras cropped.
    frames: Mapping[str, Sequence[int]]  # Each camera's height and width.
    state: Mapping[str, int]  # The numbers in each input that is state.
    language: int  # The width of an instruction's vector.
    listens: bool  # Whether there is more than one instruction to follow.
    actions: gym.Space


class ChunkNetwork(nn.Module, abc.ABC):
    """Everything in a policy that learns: encoders of the inputs, and a `head`."""

    head: Head
    supervised = 1
    """How many of a window's newest steps each get a vector in training, and so a loss."""

    @abc.abstractmethod
    def forward(
        self, observation: Mapping[str, Tensor], state: Sequence[Tensor], instruction: Tensor
    ) -> Conditioning:
        """From cropped inputs [B, history, ...], the normalised state and vectors [B, language].

        The state has [B, history, numbers] for each field. The vectors are [B, supervised, F].
        """


class StackedNetwork(ChunkNetwork):
    """The cameras' keypoints, Fourier features of the state, and the instruction, side by side."""

    frequencies: Tensor
    pairs: Tensor  # [2, P]: the features of the state that are multiplied together.

    def __init__(self, config: CloningConfig, shapes: Shapes) -> None:
        super().__init__()
        condition = CONDITION if shapes.listens else 0
        self.language = JoinedLinear({WORDS: shapes.language}, condition) if condition else None
        self.own = self.cameras = None
        if config.encoder:
            self.own = InputsEncoder(config.encoder, shapes.inputs, config.history)
            widths = {"(own)": self.own.width}
        else:
            if shapes.frames:
                self.cameras = CameraEncoder(
                    config.vision, shapes.frames, config.history, condition
                )
            # The longest period is the state's range, so that an angle wraps around.
            self.register_buffer("frequencies", math.pi * 2 ** torch.arange(config.octaves), False)
            self.register_buffer("pairs", _pairs(config, [*shapes.state.values()]), False)
            waves = {"": 1, "sin ": config.octaves, "cos ": config.octaves}
            widths = dict(self.cameras.widths) if self.cameras else {}
            for wave, count in waves.items():
                widths |= {wave + n: count * config.history * s for n, s in shapes.state.items()}
            widths[f"products of {dict(shapes.state)}"] = self.pairs.shape[1]
        cells = self.cameras.cells if self.cameras else ()
        sizes = FeatureSizes(widths | {"(instruction)": condition}, cells, shapes.frames)
        self.head = build_head(config.head, sizes, config.chunk_length, shapes.actions)

    def forward(
        self, observation: Mapping[str, Tensor], state: Sequence[Tensor], instruction: Tensor
    ) -> Conditioning:
        condition = None if self.language is None else self.language(instruction)
        parts, cells = [self.own(observation)] if self.own else [], None
        if self.cameras:
            parts, cells = self.cameras(observation, condition, self.head.attends)
        if state and not self.own:
            numbers = torch.cat([field.flatten(1) for field in state], dim=1)
            angles = (numbers[..., None] * self.frequencies).flatten(1)
            parts.append(waves := torch.cat([numbers, angles.sin(), angles.cos()], dim=1))
            if self.pairs.numel():
                parts.append(waves[:, self.pairs[0]] * waves[:, self.pairs[1]])
        parts += [] if condition is None else [condition]
        return Conditioning(torch.cat(parts, dim=1)[:, None], cells)


class InputsEncoder(nn.Module):
    """From raw inputs to features [B, `width`], by the user's encoder at `name`.

    As for the agents that learn by acting, a lone "state" is an array, and not a dict.
    """

    def __init__(self, name: str, inputs: Mapping[str, Field], history: int = 1) -> None:
        super().__init__()
        self._is_bytes = {key: field.dtype == "uint8" for key, field in inputs.items()}
        self.own = OwnEncoder(name, space_of(inputs), history)
        self.width = self.own.width

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        raw = {
            key: observation[key].byte() if is_bytes else observation[key].float()
            for key, is_bytes in self._is_bytes.items()
        }
        return self.own(raw["state"] if [*raw] == ["state"] else raw)


def space_of(inputs: Mapping[str, Field]) -> gym.Space:
    boxes = {name: box_of(field) for name, field in inputs.items()}
    return boxes["state"] if [*boxes] == ["state"] else gym.spaces.Dict([*boxes.items()])


def box_of(field: Field) -> gym.spaces.Box:
    if field.dtype == "uint8":
        return gym.spaces.Box(0, 255, field.shape, np.uint8)
    dtype = np.float64 if field.dtype == "float64" else np.float32
    return gym.spaces.Box(-np.inf, np.inf, field.shape, dtype)


def _pairs(config: CloningConfig, sizes: list[int]) -> Tensor:
    """The state has each field's steps in turn. Its sines and its cosines follow it."""
    if not (config.products and sizes):
        return torch.zeros(2, 0, dtype=torch.long)
    steps = torch.arange(config.history)
    newest = torch.cat([steps.repeat_interleave(size) for size in sizes]) == steps[-1]
    waves = newest.repeat_interleave(config.octaves)
    features = torch.cat([newest, waves, waves]).nonzero()[:, 0]
    return features[torch.triu_indices(len(features), len(features))]
