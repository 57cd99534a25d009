"""What the policy's networks share: the encoders of one frame, and the choice of a head."""

import abc
import math
from collections.abc import Mapping

import gymnasium as gym
from torch import Tensor, nn

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.data.demos import Field
from deadreckon.imitation.heads import HEADS
from deadreckon.imitation.own_encoder import InputsEncoder, cropped
from deadreckon.imitation.vision import Cameras, Features, FeatureSizes
from deadreckon.nn.film import FilmEncoder
from deadreckon.nn.heads import CategoricalHead, MixtureHead

_CONDITION, _SYMBOLS = 64, 12


def is_picture(field: Field) -> bool:
    """A camera's image, or a small grid of symbols. Any other field is state."""
    return field.dtype == "uint8" and len(field.shape) == 3


class Network(nn.Module, abc.ABC):
    """Everything in the policy that learns. A subclass adds a model over time, and a `head`.

    The order in which layers are made is that of PackNet's masks and of an optimizer's state.

    Args:
        language: The width of an instruction's vector.
    """

    head: nn.Module

    def __init__(self, config: LifelongConfig, inputs: Mapping[str, Field], language: int) -> None:
        super().__init__()
        self.language = nn.Linear(language, _CONDITION)
        nn.init.normal_(self.language.weight, std=0.5)  # Its input has a length of about 1.
        self._config, vision = config, config.vision
        seen = {name: cropped(field, vision.crop) for name, field in inputs.items()}
        self.own = InputsEncoder(config.encoder, seen) if config.encoder else None
        left = {} if self.own else inputs
        self._cameras = [name for name in left if vision.backbone and inputs[name].is_image]
        self._pictures = {
            name: (seen[name].shape, 0 if field.is_image else _SYMBOLS)
            for name, field in left.items()
            if is_picture(field) and name not in self._cameras
        }
        self.cameras = None
        if shapes := [inputs[name].shape for name in self._cameras]:
            self.cameras = Cameras(vision, shapes, 1, _CONDITION, vision.stages)
        state = [math.prod(field.shape) for field in inputs.values() if not is_picture(field)]
        keypoints = [2 * vision.keypoints] * len(self._cameras)
        self._widths = [*([self.own.width] if self.own else state), *keypoints, _CONDITION]

    @abc.abstractmethod
    def encode(
        self, frames: Mapping[str, Tensor], state: list[Tensor], instruction: Tensor
    ) -> Features:
        """Of N cropped frames, each with its normalised state and its instruction's vector."""

    @abc.abstractmethod
    def summarise(self, frames: Tensor, instruction: Tensor) -> Tensor:
        """What the head reads at the newest steps, [B, steps, F], from [B, history, ...]."""

    def _vectors(
        self, frames: Mapping[str, Tensor], state: list[Tensor], instruction: Tensor
    ) -> tuple[list[Tensor], Tensor | None]:
        """A vector for each of `_widths`, ending with FiLM's condition, and the cameras' cells."""
        condition = self.language(instruction)
        if self.own:
            return [self.own(frames), condition], None
        if self.cameras is None:
            return [*state, condition], None
        points, cells = self.cameras([frames[name][:, None] for name in self._cameras], condition)
        return [*state, *points.chunk(len(self._cameras), dim=1), condition], cells

    def _film_encoders(self) -> nn.ModuleList:
        """One for each of `_pictures`: the grids of symbols, and cameras that have no backbone."""
        model = self._config.model
        return nn.ModuleList(
            FilmEncoder(shape, _CONDITION, model.hidden, model.channels, symbols)
            for shape, symbols in self._pictures.values()
        )

    def _new_head(self, width: int, actions: gym.Space) -> nn.Module:
        config, size = self._config, gym.spaces.flatdim(actions)
        if config.head.kind != "step":
            sizes = self.cameras.sizes if self.cameras else FeatureSizes(0)
            shape = config.chunk_length, size
            return HEADS[config.head.kind](config.head, sizes._replace(vector=width), shape)
        if isinstance(actions, gym.spaces.Discrete):
            return CategoricalHead(width, size)
        return MixtureHead(width, size, config.model.modes)
