"""LIBERO's ResNet-T (Liu et al., 2023): a transformer over a token for each input of each frame."""

from collections.abc import Mapping

import gymnasium as gym
import torch
from torch import Tensor, nn

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.network import Network
from deadreckon.data.demos import Field
from deadreckon.imitation.vision import Features
from deadreckon.nn.temporal import CausalTransformer

_TRUNK = 16  # The width of the MLP before the step head, in tokens' widths: 1,024 for LIBERO's 64.


class ResNetT(Network):
    """The head reads the instruction's token. A chunk head brings its own MLP."""

    def __init__(
        self, config: LifelongConfig, inputs: Mapping[str, Field], language: int, actions: gym.Space
    ) -> None:
        super().__init__(config, inputs, language)
        model, width = config.model, config.model.hidden
        self.tokens = nn.ModuleList(nn.Linear(each, width) for each in self._widths)
        self.pictures = self._film_encoders()
        self.temporal = CausalTransformer(width, model.frames, model.layers)
        self.trunk = nn.Sequential()
        if config.head.kind == "step":
            width *= _TRUNK
            self.trunk.extend([nn.Linear(model.hidden, width), nn.ReLU()])
            self.trunk.extend([nn.Linear(width, width), nn.ReLU()])
        self.head = self._new_head(width, actions)

    def encode(
        self, frames: Mapping[str, Tensor], state: list[Tensor], instruction: Tensor
    ) -> Features:
        vectors, cells = self._vectors(frames, state, instruction)
        pictures = zip(self.pictures, self._pictures, strict=True)
        tokens = [encoder(frames[name], vectors[-1]) for encoder, name in pictures]
        tokens += [layer(vector) for layer, vector in zip(self.tokens, vectors, strict=True)]
        return Features(torch.cat(tokens, dim=1), cells)

    def summarise(self, frames: Tensor, instruction: Tensor) -> Tensor:
        tokens = frames.unflatten(2, (-1, self._config.model.hidden))
        return self.trunk(self.temporal(tokens)[:, :, -1])
