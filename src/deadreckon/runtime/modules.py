"""A module beneath its wrappers, copies of it, and whether a set of weights fits it."""

import copy
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from deadreckon.errors import InputError


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside DistributedDataParallel, DataParallel and torch.compile."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(module.module)
    return unwrap(module.get_submodule("_orig_mod")) if "_orig_mod" in module._modules else module


def duplicate(module: nn.Module, share: Iterable[torch.Tensor] = ()) -> nn.Module:
    """A deep copy, in which the tensors in `share` are not copied."""
    memo: dict[int, object] = {id(tensor): tensor for tensor in share}
    # Pruning and weight norm keep computed weights as attributes, which torch refuses to copy.
    for value in (value for inner in module.modules() for value in vars(inner).values()):
        if isinstance(value, torch.Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
    return copy.deepcopy(module, memo)


def check_fit(have: Mapping[str, object], given: Mapping[str, object], what: str) -> None:
    """Raise unless two state dicts have the same keys and shapes. `what` opens the message."""
    problems = [f"{key!r} is missing" for key in have if key not in given]
    problems += [f"{key!r} is unexpected" for key in given if key not in have]
    for key, ours in have.items():
        theirs = given.get(key)
        if not isinstance(ours, torch.Tensor) or nn.parameter.is_lazy(ours):
            continue
        if isinstance(theirs, torch.Tensor) and ours.shape != theirs.shape:
            problems.append(f"{key!r} has shape {tuple(theirs.shape)}, not {tuple(ours.shape)}")
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise InputError(f"{what}: {'; '.join(problems[:5])}{more}.")
