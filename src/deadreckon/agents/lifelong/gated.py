"""The default network: one vector for each frame, and a model over time that the task gates."""

from collections.abc import Mapping

import gymnasium as gym
import torch
from torch import Tensor, nn

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.network import Network
from deadreckon.data.demos import Field
from deadreckon.imitation.vision import Features
from deadreckon.nn.temporal import TEMPORAL


class GatedNetwork(Network):
    def __init__(
        self, config: LifelongConfig, inputs: Mapping[str, Field], language: int, actions: gym.Space
    ) -> None:
        super().__init__(config, inputs, language)
        model = config.model
        self.state = nn.Linear(sum(self._widths), model.hidden)
        self.pictures = self._film_encoders()
        # The instruction embedding gates the hidden units, so that tasks overlap less.
        self.gates = nn.Linear(language, 2 * model.hidden)
        nn.init.normal_(self.gates.weight)
        nn.init.constant_(self.gates.bias, 0.2)
        self.temporal = TEMPORAL[model.temporal](model.hidden, model.frames, model.layers)
        # A chunk head adds features to tokens or noise of unit size, which would drown them.
        norm = nn.Identity if config.head.kind == "step" else nn.LayerNorm
        self.norm = norm(model.hidden, elementwise_affine=False)
        self.head = self._new_head(model.hidden, actions)

    def encode(
        self, frames: Mapping[str, Tensor], state: list[Tensor], instruction: Tensor
    ) -> Features:
        vectors, cells = self._vectors(frames, state, instruction)
        features = self.state(torch.cat(vectors, dim=1))
        for encoder, name in zip(self.pictures, self._pictures, strict=True):
            features = features + encoder(frames[name], vectors[-1])
        return Features(features.relu(), cells)

    def summarise(self, frames: Tensor, instruction: Tensor) -> Tensor:
        before, after = self.gates(instruction).relu().chunk(2, dim=1)
        return self.norm(self.temporal(frames * before[:, None]) * after)[:, None]
