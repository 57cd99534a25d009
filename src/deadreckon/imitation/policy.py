"""What surrounds a network that learns from demonstrations: spaces, normalisation, language."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeVar

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from deadreckon.compat.demonstrations import normaliser_for
from deadreckon.config.training import TrainConfig
from deadreckon.data.demos import Episode, Field
from deadreckon.envs import spaces
from deadreckon.envs.episodes import Episodes
from deadreckon.envs.step import TimeStep
from deadreckon.errors import InputError
from deadreckon.imitation import live
from deadreckon.imitation.datasets import matched, recorded
from deadreckon.nn.instructions import Instructions, words_of
from deadreckon.policy.base import Export, Policy
from deadreckon.runtime.nested import Nested
from deadreckon.types import Record, Spec

A = TypeVar("A", np.ndarray, Tensor)  # A batch is read as arrays, and then moved to a device.
_log = logging.getLogger("deadreckon")


def describe(observations: gym.Space, actions: gym.Space, inputs: Mapping[str, Field]) -> Record:
    """The part of a spec that says what a policy observes and does."""
    return {
        "observation_space": spaces.describe(observations),
        "action_space": spaces.describe(actions),
        "inputs": {name: [list(field.shape), field.dtype] for name, field in inputs.items()},
    }


def describe_live(
    episodes: Sequence[Episode], inputs: Mapping[str, Field], starts: Sequence[Episodes]
) -> Record:
    """The part of a spec that fits live observations to these training episodes.

    It warns if the first observation of any of `starts` is unlike them.
    """
    ranges = live.measure_ranges(episodes, inputs)
    named = [matched(start.observation, inputs) for start in starts]
    watch = live.Ranges(ranges, inputs)
    for start in named:
        watch.check(start)
    upright = any(start.env.metadata.get("upright") for start in starts)
    turned = live.upside_down(episodes, inputs, named[0] if named else None, upright)
    return {"ranges": ranges, "upside_down": turned}


class ImitationPolicy(Policy):
    """A family adds its `network` and `act`, which works in NumPy, where cameras are resized.

    Args:
        language: The encoder of instructions.
        training_instructions: Those of the demonstrations.
        is_image: Picks the inputs for an image encoder. The others are state, and are normalised.
    """

    can_sample = False

    def __init__(
        self,
        config: TrainConfig,
        spec: Spec,
        language: str,
        training_instructions: Sequence[str],
        is_image: Callable[[Field], bool],
    ) -> None:
        super().__init__(config, spec)
        self.inputs = {name: Field(tuple(s), dtype) for name, (s, dtype) in spec["inputs"].items()}
        self.images = [name for name, field in self.inputs.items() if is_image(field)]
        normaliser = normaliser_for(config)
        self.state = {n: normaliser(f.shape) for n, f in self.inputs.items() if not is_image(f)}
        self.normalisers = nn.ModuleList(self.state.values())
        self.actions = spaces.rebuild(spec["action_space"])
        self.action_shape = self.actions.shape or ()
        self.action_normaliser = normaliser(self.action_shape)
        self.instructions = Instructions(language, **spec["instructions"])
        self._training_instructions = training_instructions
        self.needs_instruction = len(training_instructions) > 1 and language != "none"
        self.ranges = live.Ranges(spec.get("ranges", {}), self.inputs)
        self.cameras = [name for name, field in self.inputs.items() if field.is_image]
        self.upside_down = frozenset(spec.get("upside_down", ()))
        """The cameras whose live frames come upside down."""

    @property
    def device(self) -> torch.device:
        return self.instructions.table.device

    def exports(self, timestep: TimeStep) -> dict[str, Export]:
        raise InputError(
            "This policy samples or follows instructions in Python, and has no ONNX model. Use "
            "load_policy."
        )

    def fit(self, episodes: Sequence[Episode], to: Literal["unit", "range"] = "unit") -> None:
        """Fit the normalisation to these training episodes, and embed the known instructions."""
        for name, normaliser in self.state.items():
            normaliser.fit([episode for episode in episodes if recorded(episode, name)], name, to)
        labelled = [episode for episode in episodes if recorded(episode, "action")]
        if labelled and isinstance(self.actions, gym.spaces.Box):
            self.action_normaliser.fit(labelled, "action")
        self.instructions.fit()
        if self.instructions.encoder == "words":
            _warn_of_word_order(self._training_instructions)

    def as_recorded(self, observations: Nested) -> dict[str, np.ndarray]:
        """A batch of live observations, with the names and the kind of images that the data has."""
        observation = matched(observations, self.inputs)
        for name in self.cameras:
            observation[name] = self.turned(name, live.pictures(observation[name], name))
        return observation

    def turned(self, camera: str, frames: np.ndarray) -> np.ndarray:
        """Live frames [N, H, W, C] the way up that training saw them, and the reverse."""
        return np.ascontiguousarray(frames[:, ::-1]) if camera in self.upside_down else frames

    def normalised_state(self, observation: Mapping[str, Tensor]) -> list[Tensor]:
        """Each state input [B, ...], flattened to [B, width]."""
        values = (normalise(observation[name]) for name, normalise in self.state.items())
        return [value.reshape(value.shape[0], -1) for value in values]

    def denormalised(self, actions: Tensor) -> np.ndarray:
        """Continuous actions in the environment's units and bounds."""
        assert isinstance(self.actions, gym.spaces.Box)
        values = self.action_normaliser.undo(actions).numpy(force=True)
        return values.clip(self.actions.low, self.actions.high).astype(self.actions.dtype)

    def followed(self, timestep: TimeStep) -> Sequence[str] | None:
        """The instructions, if they decide what the policy does."""
        return timestep.instruction if self.needs_instruction else None

    def orient_to(self, env: gym.Env) -> None:
        """Stop turning frames over if `env` gives them upright, as training may not have known."""
        if env.metadata.get("upright"):
            self.upside_down = frozenset()

    def or_default(
        self, instructions: Sequence[str] | None, count: int, required: bool = False
    ) -> Sequence[str]:
        """The instructions of `count` episodes. A policy that was trained on only one needs none.

        Nor does one that ignores language, unless one is `required` for something else.
        """
        default, *others = self._training_instructions or [""]
        if instructions is None and (self.needs_instruction or (required and others)):
            raise InputError(f"This policy needs an instruction, such as instruction={default!r}.")
        return instructions if instructions and self._training_instructions else [default] * count


def _warn_of_word_order(texts: Sequence[str]) -> None:
    """A bag of words gives "red on blue" and "blue on red" one vector."""
    firsts: dict[tuple[str, ...], tuple[str, list[str]]] = {}
    for text in texts:
        words = words_of(text)
        other, order = firsts.setdefault(tuple(sorted(words)), (text, words))
        if order != words:
            _log.warning(
                "The policy cannot tell %r from %r, as the language 'words' ignores their order. "
                "Choose one-hot, or a text model.",
                *(other, text),
            )
            return
