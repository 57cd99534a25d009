"""What SAC, DQN and MuZero share: a network, an update that sees only tensors, and replay."""

import abc
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import nn

from deadreckon import imports
from deadreckon.config.settings import ENCODER, marked
from deadreckon.config.training import AlreadyLoaded, OffPolicyConfig
from deadreckon.envs.batch import TimeStep
from deadreckon.errors import InputError
from deadreckon.optim.updater import Updater
from deadreckon.policy.saved import fill, find_policy
from deadreckon.replay.buffer import Replay, Windows
from deadreckon.replay.priorities import Priorities
from deadreckon.run.weights import load_model
from deadreckon.runtime.modules import check_fit
from deadreckon.runtime.nested import Nested
from deadreckon.train.loss import Loss
from deadreckon.train.protocols import Decision
from deadreckon.types import Spec, StateDict, Values

Network = TypeVar("Network", bound=nn.Module)
Config = TypeVar("Config", bound=OffPolicyConfig)
Batch = TypeVar("Batch")


class OffPolicyAgent(nn.Module, abc.ABC, Generic[Network, Config, Batch]):
    """An agent that learns from replay. It is a module, and all of its parameters are trained.

    A subclass may override `loss`. Any module that it adds in `__init__` is trained and saved.
    """

    _part: ClassVar[str]
    """The name of the checkpoint's part that holds the weights."""
    _stored_as: ClassVar[Mapping[str, str]]
    """How the names of weights begin here, and how they begin in that part."""

    def __init__(self, policy: Network, config: Config) -> None:
        super().__init__()
        self._window = config.return_steps  # The steps of replay that one example needs.
        self.policy, self.config = policy, config
        self._priorities: Priorities | None = None
        self._has_modes = True

    @abc.abstractmethod
    def explore(
        self, timestep: TimeStep, memory: Nested, rng: np.random.Generator, step: int
    ) -> Decision:
        """Act for the sake of learning, in the stride that ends at environment step `step`."""

    @abc.abstractmethod
    def loss(self, batch: Batch) -> Loss:
        """What an update minimises."""

    def update(self, batch: Batch) -> Loss:
        """One gradient step. Its shapes are fixed, and it never waits for the device."""
        self._set_mode(training=True)
        loss = self.loss(batch)
        if not isinstance(loss, Loss):
            raise InputError(
                "loss must return a Loss, such as super().loss(batch).plus(name=term)."
            )
        self.updater(loss.total)
        self._set_mode(training=False)
        if self.updater.grad_norm is None:
            return loss
        return replace(loss, metrics=loss.metrics | {"grad_norm": self.updater.grad_norm})

    def learn(self, replay: Replay) -> Values:
        """Sample one batch, and update on it."""
        windows, weights = self._draw(replay)
        loss = self.update(self._batch(replay, windows, weights))
        if self._priorities and loss.errors is not None:
            self._priorities.update(windows.rows[:, 0], loss.errors.numpy(force=True))
        return loss.metrics

    def sample(self, replay: Replay) -> Batch:
        """A batch for `update`, with its targets, as tensors on the agent's device."""
        return self._batch(replay, *self._draw(replay))

    def parts(self) -> StateDict:
        return {self._part: _Renamed(self, self._stored_as), "updater": self.updater}

    @functools.cached_property
    def updater(self) -> Updater:
        """Made on first use, once a subclass has added its modules and all are on the device."""
        return self._make_updater()

    @functools.cached_property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @abc.abstractmethod
    def _make_updater(self) -> Updater: ...

    @abc.abstractmethod
    def _batch(self, replay: Replay, windows: Windows, weights: np.ndarray) -> Batch: ...

    def _draw(self, replay: Replay) -> tuple[Windows, np.ndarray]:
        size = self.config.batch_size
        if self._priorities:
            return self._priorities.sample(replay, size, self._window)
        return replay.sample(size, self._window), np.ones(size, np.float32)

    def _set_mode(self, training: bool) -> None:
        """Dropout and batch statistics apply in updates alone, and never in a frozen module."""
        if self._has_modes:
            self.train(training)
            for module in self._frozen_modules:
                module.eval()

    @functools.cached_property
    def _frozen_modules(self) -> list[nn.Module]:
        return [m for m in self.modules() if {p.requires_grad for p in m.parameters()} == {False}]


Agent = TypeVar("Agent", bound=OffPolicyAgent)


def build_agent(
    base: type[Agent],
    network: Callable[[Config, Spec], nn.Module],
    config: Config,
    spec: Spec,
    device: torch.device,
) -> Agent:
    """`base`, or the subclass of it that `config.learner` names, around a new network."""
    kind = imports.resolve(config.learner, "learner") if config.learner else base
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(f"learner must be a subclass of {base.__name__}, and is {kind!r}.")
    policy = network(config, spec)
    if config.pretrained and not isinstance(config.pretrained, AlreadyLoaded):
        folder, _ = find_policy(Path(config.pretrained))
        weights = load_model(folder / "weights.safetensors").weights
        fill(policy, weights, f"The network in {folder} does not fit {config.env}")
    agent = kind(policy, config).to(device).eval()
    # Our own layers are the same in both modes, and switching costs a tenth of a small update.
    agent._has_modes = bool(config.learner or marked(config, ENCODER))
    return agent


class _Renamed:
    """A module as a part of a checkpoint, whose keys outlive the names of its attributes."""

    def __init__(self, module: nn.Module, stored_as: Mapping[str, str]) -> None:
        self._module, self._stored_as = module, stored_as

    def state_dict(self) -> StateDict:
        return {self._key(name): value for name, value in self._module.state_dict().items()}

    def load_state_dict(self, state: StateDict) -> None:
        check_fit(self.state_dict(), state, "its networks have changed")
        current = self._module.state_dict()
        current.update({name: state[self._key(name)] for name in current})
        self._module.load_state_dict(current)

    def _key(self, name: str) -> str:
        start = next((start for start in self._stored_as if name.startswith(start)), None)
        return name if start is None else self._stored_as[start] + name.removeprefix(start)
