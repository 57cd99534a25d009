"""The policy that follows an instruction, in training and after it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Discrete
from numpy.typing import ArrayLike
from torch import Tensor

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.network import Network, is_picture
from deadreckon.agents.lifelong.packing import Packing
from deadreckon.data.demos import resize
from deadreckon.envs.batch import TimeStep
from deadreckon.errors import InputError, unknown
from deadreckon.imitation.actor import ImitationActor
from deadreckon.imitation.policy import A, ImitationPolicy
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.types import Spec


class Batch(NamedTuple, Generic[A]):
    observation: dict[str, A]  # [B, history, ...] for each input.
    instruction: A  # [B]: its number among the policy's known ones.
    action: A  # [B, ...]


class Imitator(ImitationPolicy):
    """A network, with the normalisation and the instructions that it was trained on."""

    def __init__(self, config: LifelongConfig, spec: Spec) -> None:
        taught = spec["instructions"]["known"]
        super().__init__(spec, config.model.language, taught, is_picture, config.legacy_data)
        self.history, self.tasks = config.model.frames, spec["tasks"]
        self.image_size = spec["image_size"] and tuple(spec["image_size"])
        self.network = Network(config.model, self.inputs, self.instructions.width, self.actions)
        self.packing = Packing(self.network) if config.method == "packnet" else None
        self._restricted: dict[int, Imitator] = {}

    def forward(self, batch: Batch[Tensor]) -> Tensor:
        """The best action after each window: a number from 0, or a normalised vector."""
        return self.network.head(self._features(batch))

    def log_prob(self, batch: Batch[Tensor]) -> Tensor:
        """Of each demonstrated action, [B]."""
        return self.network.head.log_prob(self._features(batch), self.target(batch.action))

    def target(self, action: Tensor) -> Tensor:
        """Demonstrated actions, in the terms of `forward`."""
        if isinstance(self.actions, Discrete):
            return action.reshape(-1).long() - int(self.actions.start)
        return self.action_normaliser(action).reshape(len(action), -1)

    def for_task(self, task: int) -> "Imitator":
        """The policy that does one task. With PackNet, that is a copy without later weights."""
        if self.packing is None:
            return self
        twin = copy.deepcopy(self, {id(self.packing): None, id(self._restricted): {}})
        self.packing.restrict(twin.network, task)
        return twin

    @torch.inference_mode()
    def act(
        self, timestep: TimeStep, memory: np.ndarray | None, rng: np.random.Generator | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Memory is the features of the last frames, [B, history, hidden]."""
        masked = self.packing is not None  # The instruction then picks the task's mask.
        texts = self.or_default(timestep.instruction, len(timestep.first), required=masked)
        if masked:
            return self._restricted_to(texts).act(timestep, memory)
        observation = self.as_recorded(timestep.observation)
        for name in self.images:
            if observation[name].shape[1:] != (shape := self.inputs[name].shape):
                observation[name] = resize(observation[name], shape[:2])
        device, instruction = self.device, self.instructions(texts)
        frames = self._encode(nested.to_device(observation, device), instruction)[:, None]
        if self.history > 1:
            newest, frames = frames, frames.expand(-1, self.history, -1)
            if memory is not None:
                carried = torch.cat([nested.to_device(memory, device)[:, 1:], newest], dim=1)
                first = nested.to_device(timestep.first, device)
                frames = torch.where(first[:, None, None], frames, carried)
            memory = nested.to_numpy(frames)
        features = self.network.summarise(frames, instruction)
        if isinstance(self.actions, Discrete):
            choice = self.network.head(features, nested.to_device(timestep.legal, device))
            return choice.numpy(force=True) + self.actions.start, memory
        return self.denormalised(self.network.head(features).view(-1, *self.action_shape)), memory

    def _features(self, batch: Batch[Tensor]) -> Tensor:
        frames = {name: values.flatten(0, 1) for name, values in batch.observation.items()}
        instruction = self.instructions.table[batch.instruction]
        features = self._encode(frames, instruction.repeat_interleave(self.history, dim=0))
        return self.network.summarise(features.unflatten(0, (-1, self.history)), instruction)

    def _encode(self, frames: Mapping[str, Tensor], instruction: Tensor) -> Tensor:
        pictures = [frames[name] for name in self.images]
        return self.network.encode(self.normalised_state(frames), pictures, instruction)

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


class TaskActor(ImitationActor):
    """A saved lifelong policy. `act` takes `instruction=`."""

    def __init__(self, saved: SavedPolicy, seed: int = 0) -> None:
        self._whole: Imitator = saved.module
        self.tasks = [task["name"] for task in self._whole.tasks]
        """The tasks' names, in the order in which they were learned."""
        self.instructions = list(self._whole.instructions.numbers)
        """The instructions that it was trained on."""
        super().__init__(saved, seed)

    def reset(self, task: str | None = None) -> None:
        """Forget the episode so far. PackNet needs `task` where the instruction is ambiguous."""
        if task is not None and task not in self.tasks:
            raise unknown("task", task, self.tasks)
        self.module = self._whole if task is None else self._whole.for_task(self.tasks.index(task))
        super().reset()

    def act(
        self, observation: Nested, *, legal: ArrayLike | None = None, instruction: str | None = None
    ) -> Nested:
        self._whole.instructions.check(instruction)
        return super().act(observation, legal=legal, instruction=instruction)
