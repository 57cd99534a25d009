"""Everything in the policy that learns: encoders of the inputs, and a head."""

import math
from collections.abc import Mapping

import gymnasium as gym
import torch
from torch import Tensor, nn

from deadreckon.agents.cloning.config import CloningConfig
from deadreckon.data.demos import Field
from deadreckon.imitation.augmentation import cropped_side
from deadreckon.imitation.datasets import box_of
from deadreckon.imitation.heads import HEADS
from deadreckon.imitation.vision import Cameras, Features, FeatureSizes
from deadreckon.models.encoders import OwnEncoder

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
        self.encoder = (_Own if config.encoder else _Encoder)(config, inputs, condition)
        sizes = self.encoder.sizes._replace(vector=self.encoder.sizes.vector + condition)
        self.head = HEADS[config.head.kind](config.head, sizes, chunk)

    def encode(
        self, observation: Mapping[str, Tensor], state: Tensor, instruction: Tensor
    ) -> Features:
        """From cropped inputs [B, history, ...], and their normalised state as one vector each."""
        if self.language is None:
            return self.encoder(observation, state, None)
        condition = self.language(instruction)
        vector, cells = self.encoder(observation, state, condition)
        return Features(torch.cat([vector, condition], dim=1), cells)


class _Encoder(nn.Module):
    frequencies: Tensor

    def __init__(self, config: CloningConfig, inputs: Mapping[str, Field], condition: int) -> None:
        super().__init__()
        shapes = {name: field.shape for name, field in inputs.items() if field.is_image}
        self._names, self.cameras, seen = [*shapes], None, FeatureSizes(0)
        if shapes:
            self.cameras = Cameras(config.vision, [*shapes.values()], config.history, condition)
            seen = self.cameras.sizes
        # The slowest wave has the period of the range, so an angle's two ends meet.
        self.register_buffer("frequencies", math.pi * 2 ** torch.arange(config.octaves), False)
        state = sum(math.prod(field.shape) for field in inputs.values() if not field.is_image)
        width = config.history * state * (1 + 2 * config.octaves)
        self.sizes = seen._replace(vector=seen.vector + width)

    def forward(
        self, observation: Mapping[str, Tensor], state: Tensor, condition: Tensor | None
    ) -> Features:
        angles = (state[..., None] * self.frequencies).flatten(1)
        parts = [state, angles.sin(), angles.cos()]
        if self.cameras is None:
            return Features(torch.cat(parts, dim=1))
        points, cells = self.cameras([observation[name] for name in self._names], condition)
        return Features(torch.cat([points, *parts], dim=1), cells)


class _Own(nn.Module):
    """As for the agents that learn by acting, a lone "state" is an array, and not a dict."""

    def __init__(self, config: CloningConfig, inputs: Mapping[str, Field], condition: int) -> None:
        super().__init__()
        boxes = {
            name: box_of(_cropped(field, config.vision.crop)) for name, field in inputs.items()
        }
        self._is_lone = [*boxes] == ["state"]
        space = boxes["state"] if self._is_lone else gym.spaces.Dict([*boxes.items()])
        self.own = OwnEncoder(config.encoder or "", space, config.history)
        self.sizes = FeatureSizes(self.own.width)

    def forward(
        self, observation: Mapping[str, Tensor], state: Tensor, condition: Tensor | None
    ) -> Features:
        raw = {k: v if v.dtype == torch.uint8 else v.float() for k, v in observation.items()}
        return Features(self.own(raw["state"] if self._is_lone else raw))


def _cropped(field: Field, share: float) -> Field:
    if not field.is_image:
        return field
    height, width, channels = field.shape
    return Field((cropped_side(height, share), cropped_side(width, share), channels), field.dtype)
