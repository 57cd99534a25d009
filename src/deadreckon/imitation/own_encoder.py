"""A user's encoder of all of a policy's inputs."""

from collections.abc import Mapping

import gymnasium as gym
from torch import Tensor, nn

from deadreckon.data.demos import Field
from deadreckon.imitation.augmentation import cropped_side
from deadreckon.imitation.datasets import box_of
from deadreckon.nn.encoders import OwnEncoder


def cropped(field: Field, share: float) -> Field:
    """An input as an encoder gets it. Only cameras are cropped."""
    if not field.is_image:
        return field
    height, width, channels = field.shape
    return Field((cropped_side(height, share), cropped_side(width, share), channels), field.dtype)


class InputsEncoder(nn.Module):
    """From raw inputs to features [B, `width`], by the encoder at `name`.

    As for the agents that learn by acting, a lone "state" is an array, and not a dict.
    """

    def __init__(self, name: str, inputs: Mapping[str, Field], history: int = 1) -> None:
        super().__init__()
        boxes = {key: box_of(field) for key, field in inputs.items()}
        self._bytes = {key for key, field in inputs.items() if field.dtype == "uint8"}
        self._is_lone = [*boxes] == ["state"]
        space = boxes["state"] if self._is_lone else gym.spaces.Dict([*boxes.items()])
        self.own = OwnEncoder(name, space, history)
        self.width = self.own.width

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        raw = {k: v.byte() if k in self._bytes else v.float() for k, v in observation.items()}
        return self.own(raw["state"] if self._is_lone else raw)
