"""From a config to an agent: the user's subclass, around a new or a pretrained policy."""

from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from deadreckon import imports
from deadreckon.config.training import AlreadyLoaded, OfflineConfig, RLConfig
from deadreckon.errors import InputError
from deadreckon.nn.normalisers import ReturnScale
from deadreckon.nn.precision import adopt_dense_layers
from deadreckon.policy.saved import fill, find_policy, read_weights
from deadreckon.run.config import plain_config
from deadreckon.train.agent import Agent

A = TypeVar("A", bound=Agent)


def build_agent(base: type[A], policy: nn.Module, config: Any, device: torch.device) -> A:
    """`base`, or the subclass of it that `config.learner` names."""
    kind = imports.resolve(config.learner, "learner") if config.learner else base
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(f"learner must be a subclass of {base.__name__}, and is {kind!r}.")
    agent = kind(policy.to(device), config).to(device).eval()
    adopt_dense_layers(config.precision, agent)
    agent.setup()
    return agent.to(device).eval()


def load_pretrained(policy: nn.Module, config: RLConfig) -> None:
    """The statistics of returns start afresh, unless they are of the same rewards."""
    if not config.pretrained or isinstance(config.pretrained, AlreadyLoaded):
        return
    folder, record = find_policy(Path(config.pretrained))
    (weights, spec), now = read_weights(folder, record), plain_config(config)
    same = isinstance(config, OfflineConfig) or all(
        record["config"].get(name) == now[name] for name in ("env", "env_kwargs", "wrappers")
    )
    for name, layer in policy.named_modules(remove_duplicate=False):
        if isinstance(layer, ReturnScale):
            fresh = layer.state_dict(prefix=f"{name}.")
            saved = {key: weights.pop(key) for key in list(weights) if key.startswith(f"{name}.")}
            weights |= saved if same and saved.keys() == fresh.keys() else fresh
    misfit = f"The network in {folder} does not fit {config.env} with these settings"
    fill(policy, weights, spec, misfit)
