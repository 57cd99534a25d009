"""What surrounds a network that learns from demonstrations: spaces, normalisation, language."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from deadreckon.data.demos import Episode, Field, Normaliser
from deadreckon.envs import spaces
from deadreckon.errors import InputError
from deadreckon.imitation.datasets import recorded
from deadreckon.models.instructions import Instructions
from deadreckon.types import Record, Spec

A = TypeVar("A", np.ndarray, Tensor)  # A batch is read as arrays, and then moved to a device.


def describe(observations: gym.Space, actions: gym.Space, inputs: Mapping[str, Field]) -> Record:
    """The part of a spec that says what a policy observes and does."""
    return {
        "observation_space": spaces.describe(observations),
        "action_space": spaces.describe(actions),
        "inputs": {name: [list(field.shape), field.dtype] for name, field in inputs.items()},
    }


class ImitationPolicy(nn.Module):
    """A family adds its `network` and `act`.

    Args:
        language: The encoder of instructions.
        taught: The instructions of the demonstrations.
        is_image: Picks the inputs for an image encoder. The others are state, and are normalised.
    """

    def __init__(
        self, spec: Spec, language: str, taught: Sequence[str], is_image: Callable[[Field], bool]
    ) -> None:
        super().__init__()
        self.inputs = {name: Field(tuple(s), dtype) for name, (s, dtype) in spec["inputs"].items()}
        self.images = [name for name, field in self.inputs.items() if is_image(field)]
        self.state = {n: Normaliser(f.shape) for n, f in self.inputs.items() if not is_image(f)}
        self.normalisers = nn.ModuleList(self.state.values())
        self.actions = spaces.rebuild(spec["action_space"])
        self.action_shape = self.actions.shape or ()
        self.action_normaliser = Normaliser(self.action_shape)
        self.instructions = Instructions(language, **spec["instructions"])
        self._taught, self.needs_instruction = taught, len(taught) > 1 and language != "none"

    @property
    def device(self) -> torch.device:
        return self.instructions.table.device

    def fit(self, episodes: Sequence[Episode]) -> None:
        """Fit the normalisation to these training episodes, and embed the known instructions."""
        for name, normaliser in self.state.items():
            normaliser.fit([episode for episode in episodes if recorded(episode, name)], name)
        labelled = [episode for episode in episodes if recorded(episode, "action")]
        if labelled and isinstance(self.actions, gym.spaces.Box):
            self.action_normaliser.fit(labelled, "action")
        self.instructions.fit()

    def normalised_state(self, observation: Mapping[str, Tensor]) -> list[Tensor]:
        """Each state input [B, ...], flattened to [B, width]."""
        values = (normalise(observation[name]) for name, normalise in self.state.items())
        return [value.reshape(len(value), -1) for value in values]

    def denormalised(self, actions: Tensor) -> np.ndarray:
        """Continuous actions in the environment's units and bounds."""
        assert isinstance(self.actions, gym.spaces.Box)
        values = self.action_normaliser.undo(actions).numpy(force=True)
        return values.clip(self.actions.low, self.actions.high).astype(self.actions.dtype)

    def or_default(
        self, instructions: Sequence[str] | None, count: int, required: bool = False
    ) -> Sequence[str]:
        """The instructions of `count` episodes. A policy that was taught only one needs none.

        Nor does one that ignores language, unless one is `required` for something else.
        """
        default, *others = self._taught or [""]
        if instructions is None and (self.needs_instruction or (required and others)):
            raise InputError(f"This policy needs an instruction, such as instruction={default!r}.")
        return instructions if instructions and self._taught else [default] * count
