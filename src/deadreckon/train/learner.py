"""The shape of an agent: a network that is handed to it, a loss, and an update on tensors."""

import abc
import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar

import torch
from torch import nn

from deadreckon import imports
from deadreckon.config.settings import ENCODER, marked
from deadreckon.config.training import AlreadyLoaded, LearnerConfig, TrainConfig
from deadreckon.errors import InputError
from deadreckon.models.normalisers import STATISTICS, ReturnScale
from deadreckon.models.observations import Features
from deadreckon.optim.updater import Updater
from deadreckon.policy.saved import fill, find_policy
from deadreckon.run.config import plain_config
from deadreckon.run.weights import load_model
from deadreckon.train.loss import Loss
from deadreckon.types import Spec

Network = TypeVar("Network", bound=nn.Module)
Config = TypeVar("Config", bound=TrainConfig)
Acting = TypeVar("Acting", bound=LearnerConfig)
Batch = TypeVar("Batch")


class Learner(nn.Module, abc.ABC, Generic[Network, Config, Batch]):
    """An agent that is a module, all of whose parameters are trained.

    A subclass may override `loss`. Any module that it adds in `__init__` is trained and saved.
    """

    def __init__(self, policy: Network, config: Config) -> None:
        super().__init__()
        self._features = list(_encoders(policy))
        self.policy, self.config = policy, config
        self._has_modes = True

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

    @functools.cached_property
    def updater(self) -> Updater:
        """Made on first use, once a subclass has added its modules and all are on the device."""
        return self._make_updater()

    @functools.cached_property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @abc.abstractmethod
    def _make_updater(self) -> Updater: ...

    def _set_mode(self, training: bool) -> None:
        """Dropout and batch statistics apply in updates alone, and never in a frozen module."""
        if self._has_modes:
            self.train(training)
            for module in self._frozen_modules:
                module.eval()

    @functools.cached_property
    def _frozen_modules(self) -> list[nn.Module]:
        return [m for m in self.modules() if {p.requires_grad for p in m.parameters()} == {False}]


def _encoders(policy: nn.Module) -> Iterable[Features]:
    """Those with statistics, once each: an averaged copy of an encoder shares the original's."""
    found = {}
    for layer in policy.modules():
        if isinstance(layer, Features):
            found[tuple(part for part in layer.parts if isinstance(part, STATISTICS))] = layer
    return found.values()


Agent = TypeVar("Agent", bound=Learner)


def learner_class(base: type[Agent], name: str | None) -> type[Agent]:
    kind = imports.resolve(name, "learner") if name else base
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(f"learner must be a subclass of {base.__name__}, and is {kind!r}.")
    return kind


def build_learner(
    base: type[Agent],
    network: Callable[[Acting, Spec], nn.Module],
    config: Acting,
    spec: Spec,
    device: torch.device,
) -> Agent:
    """`base`, or the subclass of it that `config.learner` names, around a new network."""
    kind, policy = learner_class(base, config.learner), network(config, spec)
    if config.pretrained and not isinstance(config.pretrained, AlreadyLoaded):
        _load_pretrained(policy, Path(config.pretrained), config)
    agent = kind(policy, config).to(device).eval()
    # Most of our layers are the same in both modes, and switching costs a tenth of a small update.
    batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in agent.modules())
    agent._has_modes = bool(batch_norm or config.learner or marked(config, ENCODER))
    return agent


def _load_pretrained(policy: nn.Module, path: Path, config: LearnerConfig) -> None:
    """The statistics of returns start afresh, unless they are of the same rewards."""
    folder, record = find_policy(path)
    weights = load_model(folder / "weights.safetensors").weights
    now = plain_config(config)
    same = all(
        record["config"].get(name) == now[name] for name in ("env", "env_kwargs", "wrappers")
    )
    for name, layer in policy.named_modules(remove_duplicate=False):
        if isinstance(layer, ReturnScale):
            fresh = layer.state_dict(prefix=f"{name}.")
            saved = {key: weights.pop(key) for key in list(weights) if key.startswith(f"{name}.")}
            weights |= saved if same and saved.keys() == fresh.keys() else fresh
    fill(policy, weights, f"The network in {folder} does not fit {config.env} with these settings")
