"""The policy that follows an instruction, in training and after it."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.network import Network, is_picture
from deadreckon.agents.lifelong.packing import Packing
from deadreckon.data import demos
from deadreckon.envs import spaces
from deadreckon.envs.batch import TimeStep
from deadreckon.errors import InputError, unknown
from deadreckon.imitation.datasets import matched
from deadreckon.models.instructions import Instructions
from deadreckon.policy.actor import Actor
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import nested

if TYPE_CHECKING:
    from deadreckon.agents.lifelong.lessons import Lesson


class Imitator(nn.Module):
    """A network, with the normalisation and the instructions that it was trained on."""

    def __init__(self, config: LifelongConfig, spec: Mapping[str, Any]) -> None:
        super().__init__()
        self.history, self.tasks = config.model.frames, spec["tasks"]
        self.image_size = spec["image_size"] and tuple(spec["image_size"])
        self.inputs = {
            name: demos.Field(tuple(s), kind) for name, (s, kind) in spec["inputs"].items()
        }
        self.actions: Any = spaces.rebuild(spec["action_space"])
        self.discrete = isinstance(self.actions, gym.spaces.Discrete)
        self._pictures = [name for name, field in self.inputs.items() if is_picture(field)]
        self._state = [name for name in self.inputs if name not in self._pictures]
        self.normalisers = nn.ModuleList(
            demos.Normaliser(self.inputs[n].shape) for n in self._state
        )
        self.action_normaliser = demos.Normaliser(self.actions.shape or ())
        self.instructions = Instructions(config.model.language, **spec["instructions"])
        self.network = Network(config.model, self.inputs, self.instructions.width, self.actions)
        self.packing = Packing(self.network) if config.method == "packnet" else None
        self._restricted: dict[int, Imitator] = {}

    def fit(self, episodes: Sequence[demos.Episode]) -> None:
        """Take the normalisation from these training episodes."""
        normaliser: Any
        for name, normaliser in zip(self._state, self.normalisers, strict=True):
            normaliser.fit(episodes, name)
        if not self.discrete:
            self.action_normaliser.fit(episodes, "action")

    def forward(self, lesson: "Lesson") -> torch.Tensor:
        """The best action after each window: a number from 0, or a normalised vector."""
        return self.network.head(self._summarise(lesson))

    def loss(self, lesson: "Lesson") -> torch.Tensor:
        """The negative log-likelihood of each demonstrated action, [B]."""
        return self.network.head.loss(self._summarise(lesson), self.target(lesson.action))

    def target(self, action: torch.Tensor) -> torch.Tensor:
        """Demonstrated actions, in the terms of `forward`."""
        if self.discrete:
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
    def act(self, timestep: TimeStep, memory: Any, rng: Any = None) -> tuple[Any, Any]:
        """Memory is the features of the last frames, [B, history, hidden]."""
        told = timestep.instruction or [self._sole_instruction()] * len(timestep.first)
        if self.packing is not None:
            return self._restricted_to(told).act(timestep, memory)
        device = self.instructions.table.device
        seen = nested.to_device(self._named(timestep.observation), device)
        vectors = self.instructions(told)
        frames = self._encode(seen, vectors)[:, None]
        if self.history > 1:
            newest, frames = frames, frames.expand(-1, self.history, -1)
            if memory is not None:
                carried = torch.cat([nested.to_device(memory, device)[:, 1:], newest], dim=1)
                first = nested.to_device(timestep.first, device)
                frames = torch.where(first[:, None, None], frames, carried)
            memory = nested.to_numpy(frames)
        features = self.network.summarise(frames, vectors)
        if self.discrete:
            choice = self.network.head(features, nested.to_device(timestep.legal, device))
            return choice.numpy(force=True) + self.actions.start, memory
        action = self.action_normaliser.undo(
            self.network.head(features).view(-1, *self.actions.shape)
        )
        within = action.numpy(force=True).clip(self.actions.low, self.actions.high)
        return within.astype(self.actions.dtype), memory

    def _summarise(self, lesson: "Lesson") -> torch.Tensor:
        frames = {name: values.flatten(0, 1) for name, values in lesson.observation.items()}
        told = self.instructions.table[lesson.instruction]
        features = self._encode(frames, told.repeat_interleave(self.history, dim=0))
        return self.network.summarise(features.unflatten(0, (-1, self.history)), told)

    def _encode(self, frames: Mapping[str, torch.Tensor], told: torch.Tensor) -> torch.Tensor:
        state = [
            normaliser(frames[name]).reshape(len(told), math.prod(self.inputs[name].shape))
            for name, normaliser in zip(self._state, self.normalisers, strict=True)
        ]
        return self.network.encode(state, [frames[name] for name in self._pictures], told)

    def _named(self, observation: Any) -> dict[str, np.ndarray]:
        seen = matched(observation, self.inputs)
        for name in self._pictures:
            if seen[name].shape[1:] != (shape := self.inputs[name].shape):
                seen[name] = demos.resize(seen[name], shape[:2])
        return seen

    def _sole_instruction(self) -> str:
        first, *others = self.instructions.numbers
        if others and (self.instructions.encoder != "none" or self.packing is not None):
            raise InputError(f"This policy needs an instruction, such as instruction={first!r}.")
        return first

    def _restricted_to(self, told: Sequence[str]) -> "Imitator":
        known = self.instructions.numbers
        numbers = {known.get(text.strip()) for text in told}
        fitting = [n for n, task in enumerate(self.tasks) if numbers <= set(task["instructions"])]
        if not fitting:
            raise InputError(
                f"PackNet must know the task, and none was taught by {told[0]!r}. Name it with "
                f"reset(task=...), such as {self.tasks[0]['name']!r}."
            )
        if fitting[0] not in self._restricted:
            self._restricted[fitting[0]] = self.for_task(fitting[0])
        return self._restricted[fitting[0]]


class TaskActor(Actor):
    """A saved lifelong policy. `act` takes `instruction=`."""

    def __init__(self, saved: SavedPolicy, seed: int = 0) -> None:
        self._whole: Imitator = saved.module
        self.tasks = [task["name"] for task in self._whole.tasks]
        """The tasks' names, in the order in which they were learned."""
        self.instructions = list(self._whole.instructions.numbers)
        """The instructions that it was trained on."""
        super().__init__(saved, seed)

    def reset(self, task: str | None = None) -> None:
        """Forget the episode so far. PackNet needs `task` where the instruction does not tell."""
        if task is not None and task not in self.tasks:
            raise unknown("task", task, self.tasks)
        self.module = self._whole if task is None else self._whole.for_task(self.tasks.index(task))
        super().reset()

    def act(self, observation: Any, *, legal: Any = None, instruction: str | None = None) -> Any:
        self._whole.instructions.check(instruction)
        return super().act(observation, legal=legal, instruction=instruction)
