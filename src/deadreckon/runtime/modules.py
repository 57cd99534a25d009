"""A module beneath its wrappers, copies of it, and whether a set of weights fits it."""

import copy
import inspect
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import nn

from deadreckon.errors import InputError
from deadreckon.types import StateDict

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

FROZEN_FOR_NOW: set[int] = set()
"""The ids of the parameters inside a `frozen` block, whose flags a checkpoint must not keep."""

WIDE = weakref.WeakKeyDictionary[nn.Module, dict[str, torch.Tensor]]()
"""For each target of `soft_update`, the float32 averages behind its 16-bit tensors."""


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside DistributedDataParallel, DataParallel and torch.compile."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(module.module)
    return unwrap(module.get_submodule("_orig_mod")) if "_orig_mod" in module._modules else module


def uncompiled(name: str) -> str:
    """The name of a weight or a layer, without what torch.compile has put into it."""
    if "_orig_mod" not in name:
        return name
    return ".".join(word for word in name.split(".") if word != "_orig_mod")


def is_sharded(tensor: object) -> "TypeGuard[DTensor]":
    dtensors = sys.modules.get("torch.distributed.tensor")  # Nobody has one before importing this.
    return dtensors is not None and isinstance(tensor, dtensors.DTensor)


def weights_of(module: nn.Module) -> StateDict:
    """The state dict, with the same keys whichever layers are compiled or wrapped."""
    return _renamed(unwrap(module).state_dict(), uncompiled)


def load_weights(module: nn.Module, weights: StateDict, what: str) -> None:
    """Load what `weights_of` gave. If it does not fit, `what` opens the message."""
    module, weights = unwrap(module), _renamed(weights, uncompiled)
    have = module.state_dict()
    check_fit(_renamed(have, uncompiled), weights, what, any_shape=self_sizing(module))
    names = {uncompiled(name): name for name in [*getattr(have, "_metadata", ()), *have]}
    try:
        module.load_state_dict(_renamed(weights, lambda name: names.get(name, name)))
    except RuntimeError as error:
        raise InputError(f"{what}: {' '.join(str(error).split())}") from error


def self_sizing(module: nn.Module) -> set[str]:
    """The buffers whose layers resize them as they load, as quantization's observers do."""
    return {
        uncompiled(name)
        for prefix, layer in unwrap(module).named_modules()
        for kind in type(layer).__mro__
        if "_load_from_state_dict" in vars(kind) and not kind.__module__.startswith("torch.nn.")
        for name, _ in layer.named_buffers(prefix)
    }


def duplicate(module: nn.Module, share: Iterable[torch.Tensor] = ()) -> nn.Module:
    """A deep copy, in which the tensors in `share` are not copied."""
    memo: dict[int, object] = {id(tensor): tensor for tensor in share}
    # Pruning and weight norm keep computed weights as attributes, which torch refuses to copy.
    for value in (value for inner in module.modules() for value in vars(inner).values()):
        if isinstance(value, torch.Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
    for buffer in filter(nn.parameter.is_lazy, module.buffers()):  # Which it refuses as well.
        memo[id(buffer)] = nn.UninitializedBuffer().to(buffer.device, buffer.dtype)
    twin = copy.deepcopy(module, memo)
    # A compiled method is a function, which is not copied, and so would call the original.
    for layer in twin.modules():
        for name, value in vars(layer).items():
            if inspect.isfunction(value) and hasattr(value, "_torchdynamo_orig_callable"):
                method = inspect.unwrap(value, stop=inspect.ismethod)
                if inspect.ismethod(method) and id(method.__self__) in memo:
                    vars(layer)[name] = copy.deepcopy(method, memo)
    return twin


def check_fit(
    have: Mapping[str, object],
    given: Mapping[str, object],
    what: str,
    any_shape: Collection[str] = (),
) -> None:
    """Raise unless two state dicts have the same keys and shapes. `what` opens the message."""
    problems = [f"{key!r} is missing" for key in have if key not in given]
    problems += [f"{key!r} is unexpected" for key in given if key not in have]
    for key, ours in have.items():
        theirs = given.get(key)
        if not isinstance(ours, torch.Tensor) or not isinstance(theirs, torch.Tensor):
            continue
        lazy = nn.parameter.is_lazy(ours) or nn.parameter.is_lazy(theirs)
        if not lazy and ours.shape != theirs.shape and key not in any_shape:
            problems.append(f"{key!r} has shape {tuple(theirs.shape)}, not {tuple(ours.shape)}")
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise InputError(f"{what}: {'; '.join(problems[:5])}{more}.")


def _renamed(weights: StateDict, rename: Callable[[str], str]) -> StateDict:
    if all(rename(key) == key for key in weights):
        return weights
    renamed = OrderedDict((rename(key), value) for key, value in weights.items())
    versions = getattr(weights, "_metadata", {})  # Of each layer's format, by the layer's name.
    vars(renamed)["_metadata"] = {rename(name): value for name, value in versions.items()}
    return renamed


def has_only_plain_layers(module: nn.Module) -> bool:
    """Whether all are ours, or those of torch's that have no training mode and no branches."""
    weighted = nn.Linear, nn.Conv2d, nn.LayerNorm, nn.Embedding, nn.LSTMCell
    fixed = nn.ReLU, nn.Tanh, nn.MaxPool2d, nn.Flatten, nn.Unflatten, nn.Identity
    kinds = set(map(type, module.modules())) - {*weighted, *fixed, nn.Sequential, nn.ModuleList}
    return all(kind.__module__.startswith("deadreckon.") for kind in kinds)
