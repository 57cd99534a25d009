"""Everything in the policy that learns: encoders of the inputs, and a head."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from deadreckon.agents.cloning.config import CloningConfig
from deadreckon.data.demos import Field
from deadreckon.imitation.heads import HEADS
from deadreckon.imitation.own_encoder import InputsEncoder, cropped
from deadreckon.imitation.vision import Cameras, Features, FeatureSizes

_CONDITION = 64


class Network(nn.Module):
    """`language` is the width of an instruction's vector, or 0 to follow none."""

    def __init__(
        self,
        config: CloningConfig,
        inputs: Mapping[str, Field],
        language: int,
        chunk: tuple[int, int],
    ) -> None:
        super().__init__()
        condition = _CONDITION if language else 0
        self.language = nn.Linear(language, condition) if language else None
        self.encoder: InputsEncoder | _Encoder
        if config.encoder:
            seen = {name: cropped(field, config.vision.crop) for name, field in inputs.items()}
            self.encoder = InputsEncoder(config.encoder, seen, config.history)
            sizes = FeatureSizes(self.encoder.width)
        else:
            self.encoder = _Encoder(config, inputs, condition)
            sizes = self.encoder.sizes
        sizes = sizes._replace(vector=sizes.vector + condition)
        self.head = HEADS[config.head.kind](config.head, sizes, chunk)

    def encode(
        self, observation: Mapping[str, Tensor], state: Tensor, instruction: Tensor
    ) -> Features:
        """From cropped inputs [B, history, ...], and their normalised state as one vector each."""
        condition = None if self.language is None else self.language(instruction)
        if isinstance(self.encoder, InputsEncoder):
            vector, cells = self.encoder(observation), None
        else:
            vector, cells = self.encoder(observation, state, condition)
        return Features(vector if condition is None else torch.cat([vector, condition], 1), cells)


class _Encoder(nn.Module):
    frequencies: Tensor
    pairs: Tensor  # [2, P]: the features of the state that are multiplied together.

    def __init__(self, config: CloningConfig, inputs: Mapping[str, Field], condition: int) -> None:
        super().__init__()
        shapes = {name: field.shape for name, field in inputs.items() if field.is_image}
        self._names, self.cameras, seen = [*shapes], None, FeatureSizes(0)
        if shapes:
            self.cameras = Cameras(config.vision, [*shapes.values()], config.history, condition)
            seen = self.cameras.sizes
        # Fourier features. The longest period is the state's range, so that an angle wraps around.
        self.register_buffer("frequencies", math.pi * 2 ** torch.arange(config.octaves), False)
        sizes = [math.prod(field.shape) for field in inputs.values() if not field.is_image]
        self.register_buffer("pairs", _pairs(config, sizes), persistent=False)
        width = config.history * sum(sizes) * (1 + 2 * config.octaves) + self.pairs.shape[1]
        self.sizes = seen._replace(vector=seen.vector + width)

    def forward(
        self, observation: Mapping[str, Tensor], state: Tensor, condition: Tensor | None
    ) -> Features:
        angles = (state[..., None] * self.frequencies).flatten(1)
        features = torch.cat([state, angles.sin(), angles.cos()], dim=1)
        parts = [features]
        if self.pairs.numel():
            parts.append(features[:, self.pairs[0]] * features[:, self.pairs[1]])
        if self.cameras is None:
            return Features(torch.cat(parts, dim=1))
        points, cells = self.cameras([observation[name] for name in self._names], condition)
        return Features(torch.cat([points, *parts], dim=1), cells)


def _pairs(config: CloningConfig, sizes: list[int]) -> Tensor:
    """The state has each field's steps in turn. Its sines and its cosines follow it."""
    if not (config.products and sizes):
        return torch.zeros(2, 0, dtype=torch.long)
    steps = torch.arange(config.history)
    newest = torch.cat([steps.repeat_interleave(size) for size in sizes]) == steps[-1]
    waves = newest.repeat_interleave(config.octaves)
    features = torch.cat([newest, waves, waves]).nonzero()[:, 0]
    return features[torch.triu_indices(len(features), len(features))]
