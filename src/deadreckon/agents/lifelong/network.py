"""Everything in the policy that learns: encoders, a model over time, and an action head."""

import math
from collections.abc import Mapping

import gymnasium as gym
import torch
from torch import Tensor, nn

from deadreckon.agents.lifelong.config import ModelConfig
from deadreckon.data.demos import Field
from deadreckon.models.film import FilmEncoder
from deadreckon.models.heads import CategoricalHead, MixtureHead
from deadreckon.models.temporal import TEMPORAL

_CONDITION, _SYMBOLS = 64, 12


def is_picture(field: Field) -> bool:
    """A camera's image, or a small grid of symbols. Any other field is state."""
    return field.dtype == "uint8" and len(field.shape) == 3


class Network(nn.Module):
    def __init__(
        self, config: ModelConfig, inputs: Mapping[str, Field], language: int, actions: gym.Space
    ) -> None:
        super().__init__()
        state = sum(math.prod(field.shape) for field in inputs.values() if not is_picture(field))
        self.language = nn.Linear(language, _CONDITION)
        nn.init.normal_(self.language.weight, std=0.5)  # Its input has a length of about 1.
        self.state = nn.Linear(state + _CONDITION, config.hidden)
        self.pictures = nn.ModuleList()
        for field in filter(is_picture, inputs.values()):
            symbols = 0 if field.is_image else _SYMBOLS
            encoder = FilmEncoder(field.shape, _CONDITION, config.hidden, config.channels, symbols)
            self.pictures.append(encoder)
        # The instruction embedding gates the hidden units, so that tasks overlap less.
        self.gates = nn.Linear(language, 2 * config.hidden)
        nn.init.normal_(self.gates.weight)
        nn.init.constant_(self.gates.bias, 0.2)
        self.temporal = TEMPORAL[config.temporal](config.hidden, config.frames, config.layers)
        self.head: CategoricalHead | MixtureHead
        if isinstance(actions, gym.spaces.Discrete):
            self.head = CategoricalHead(config.hidden, int(actions.n))
        else:
            self.head = MixtureHead(config.hidden, math.prod(actions.shape or ()), config.modes)

    def encode(self, state: list[Tensor], pictures: list[Tensor], instruction: Tensor) -> Tensor:
        """The features [N, hidden] of N frames, each with the vector of its instruction."""
        condition = self.language(instruction)
        features = self.state(torch.cat([*state, condition], dim=1))
        for encoder, picture in zip(self.pictures, pictures, strict=True):
            features = features + encoder(picture, condition)
        return features.relu()

    def summarise(self, frames: Tensor, instruction: Tensor) -> Tensor:
        """What the head reads, [B, hidden], from features [B, history, hidden]."""
        before, after = self.gates(instruction).relu().chunk(2, dim=1)
        return self.temporal(frames * before[:, None]) * after
