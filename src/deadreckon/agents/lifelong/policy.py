"""The policy that follows an instruction, in training and after it, whatever its head."""

import abc
import copy
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.gated import GatedNetwork
from deadreckon.agents.lifelong.network import Network, is_picture
from deadreckon.agents.lifelong.packing import Packing
from deadreckon.agents.lifelong.resnet_t import ResNetT
from deadreckon.data.demos import resize
from deadreckon.data.demos.views import coloured
from deadreckon.envs.step import TimeStep
from deadreckon.errors import InputError
from deadreckon.imitation.augmentation import centre_crop
from deadreckon.imitation.examples import Batch
from deadreckon.imitation.policy import ImitationPolicy
from deadreckon.imitation.vision import Features
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.types import Spec

Rng = np.random.Generator | None
"""For the noise of a head that samples. Without a generator, the noise is zero."""


class Imitator(ImitationPolicy, abc.ABC):
    """A network, with the normalisation and the instructions that it was trained on."""

    earlier_actions = 0
    """How many actions before a window's last step the loss also covers."""

    def __init__(self, config: LifelongConfig, spec: Spec) -> None:
        taught = spec["instructions"]["known"]
        super().__init__(config, spec, config.model.language, taught, is_picture)
        self.config, self.history, self.tasks = config, config.model.frames, spec["tasks"]
        kind = ResNetT if config.model.temporal == "resnet-t" else GatedNetwork
        self.network: Network = kind(config, self.inputs, self.instructions.width, self.actions)
        self.packing = Packing(self.network) if config.method == "packnet" else None
        self._restricted: dict[int, Imitator] = {}

    @abc.abstractmethod
    def forward(self, batch: Batch[Tensor], rng: Rng = None) -> Tensor:
        """The action to take after each window: a number from 0, or a normalised vector."""

    @abc.abstractmethod
    def losses(self, batch: Batch[Tensor]) -> Tensor:
        """The head's loss on each example, [B]. The batch's cameras are already cropped."""

    @abc.abstractmethod
    def _act(
        self, timestep: TimeStep, instruction: Tensor, carry: Nested, rng: Rng
    ) -> tuple[np.ndarray, Nested]:
        """`act`, for inputs that are as training saw them, and on the policy's device."""

    def target(self, action: Tensor) -> Tensor:
        """Actions [B, ...] in the data's units, in the terms of `forward`."""
        if isinstance(self.actions, Discrete):
            return action.reshape(-1).long() - int(self.actions.start)
        return self.action_normaliser(action).reshape(len(action), -1)

    def for_task(self, task: int) -> "Imitator":
        """The policy that does one task. With PackNet, that is a copy without later weights."""
        if self.packing is None:
            return self
        memo: dict[int, object] = {id(self.packing): None, id(self._restricted): {}}
        memo |= {id(weights): weights for weights in self.packing.unowned(self.network)}
        restricted = copy.deepcopy(self, memo)
        self.packing.restrict(restricted.network, task)
        return restricted

    @torch.inference_mode()
    def act(
        self, timestep: TimeStep, carry: Nested, rng: Rng = None, sample: bool = False
    ) -> tuple[np.ndarray, Nested]:
        timestep = nested.to_numpy(timestep)
        masked = self.packing is not None  # The instruction then picks the task's mask.
        texts = self.or_default(timestep.instruction, len(timestep.first), required=masked)
        if masked:
            return self._restricted_to(texts).act(timestep, carry, rng)
        observation = self.as_recorded(timestep.observation)
        for name in self.cameras:
            frames, (*size, channels) = observation[name], self.inputs[name].shape
            frames = frames if frames.shape[3] == channels else coloured(frames)
            observation[name] = frames if [*frames.shape[1:3]] == size else resize(frames, size)
        inputs = self._centred(nested.to_device(observation, self.device))
        timestep = TimeStep(inputs, timestep.first, timestep.legal)
        return self._act(timestep, self.instructions(texts), carry, rng)

    def _centred(self, observation: Mapping[str, Tensor]) -> dict[str, Tensor]:
        crop = self.config.vision.crop
        return {**observation, **{n: centre_crop(observation[n], crop) for n in self.cameras}}

    def _encode_windows(self, observation: Mapping[str, Tensor], numbers: Tensor) -> Features:
        """Vectors [B, steps, F] for the newest steps of windows, and the cells of the last."""
        frames = {name: values.flatten(0, 1) for name, values in observation.items()}
        instruction, windows = self.instructions.table[numbers], (-1, self.history)
        each, cells = self._encode(frames, instruction.repeat_interleave(self.history, dim=0))
        vectors = self.network.summarise(each.unflatten(0, windows), instruction)
        return Features(vectors, None if cells is None else cells.unflatten(0, windows)[:, -1])

    def _encode_step(
        self, timestep: TimeStep, instruction: Tensor, recent: np.ndarray | None
    ) -> tuple[Features, np.ndarray | None]:
        """`recent` is the features of the last frames, [B, history, ...], each encoded once."""
        newest, cells = self._encode(timestep.observation, instruction)
        frames = newest[:, None].expand(-1, self.history, -1)
        if recent is not None:
            carried = torch.cat([nested.to_device(recent, self.device)[:, 1:], newest[:, None]], 1)
            first = nested.to_device(timestep.first, self.device)
            frames = torch.where(first[:, None, None], frames, carried)
        features = Features(self.network.summarise(frames, instruction)[:, -1], cells)
        return features, nested.to_numpy(frames) if self.history > 1 else None

    def _encode(self, frames: Mapping[str, Tensor], instruction: Tensor) -> Features:
        return self.network.encode(frames, self.normalised_state(frames), instruction)

    def _restricted_to(self, texts: Sequence[str]) -> "Imitator":
        known = self.instructions.numbers
        numbers = {known.get(text.strip()) for text in texts}
        fitting = [n for n, task in enumerate(self.tasks) if numbers <= set(task["instructions"])]
        if not fitting:
            raise InputError(
                f"PackNet must know the task, and none was taught by {texts[0]!r}. Name it with "
                f"reset(task=...), such as {self.tasks[0]['name']!r}."
            )
        if fitting[0] not in self._restricted:
            self._restricted[fitting[0]] = self.for_task(fitting[0])
        return self._restricted[fitting[0]]
