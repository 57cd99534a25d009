"""The objects that join a checkpoint by name, and how each kind gives and takes its state."""

import random
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from deadreckon.errors import MALFORMED, InputError
from deadreckon.runtime.modules import check_fit, unwrap
from deadreckon.types import StateDict


class _Access(NamedTuple):
    get: Callable[[], object]
    set: Callable[..., object]


def capture(parts: Mapping[str, object]) -> StateDict:
    """The state of each part."""
    return {name: _access(name, part).get() for name, part in parts.items()}


def restore(parts: Mapping[str, object], states: StateDict) -> None:
    """Put each state back into its part. Names and shapes are checked before anything changes."""
    problems = [f"it has no part {name!r}" for name in parts if name not in states]
    problems += [f"its part {name!r} was not passed" for name in states if name not in parts]
    if problems:
        raise InputError(
            f"The checkpoint does not match restore(): {'; '.join(problems)}. "
            "Pass the same parts as before, or use a new folder."
        )
    for name, part in parts.items():
        what = f"The checkpoint does not fit part {name!r}"
        if isinstance(part, nn.Module) and isinstance(states[name], Mapping):
            check_fit(unwrap(part).state_dict(), states[name], what)
        elif isinstance(part, torch.Tensor):
            check_fit({name: part}, {name: states[name]}, what)
    for name, part in parts.items():
        try:
            _access(name, part).set(states[name])
        except MALFORMED as error:
            raise InputError(f"The checkpoint does not fit part {name!r}: {error}") from error


def streams(parts: Mapping[str, object]) -> dict[str, object]:
    """The parts that merely looking at advances: generators, and iterators such as `Batches`."""
    kinds = Iterator | random.Random | np.random.Generator | np.random.RandomState | torch.Generator
    return {name: part for name, part in parts.items() if isinstance(part, kinds)}


def _access(name: str, part: object) -> _Access:
    if isinstance(part, nn.Module):
        part = unwrap(part)  # So that a checkpoint outlives a change of world size or compiler.
    if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
        return _Access(part.state_dict, part.load_state_dict)
    if isinstance(part, np.random.Generator):
        bits = part.bit_generator
        return _Access(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(part, torch.Generator | np.random.RandomState):
        return _Access(part.get_state, part.set_state)
    if isinstance(part, random.Random):
        return _Access(part.getstate, part.setstate)
    if isinstance(part, torch.Tensor):
        return _Access(part.detach, part.detach().copy_)
    if isinstance(part, dict | list):
        return _Access(part.copy, lambda state: _refill(part, state))
    raise InputError(
        f"Cannot checkpoint {name!r}, of type {type(part).__qualname__}. A part has state_dict "
        "and load_state_dict, or is a random generator, a tensor, a dict or a list. "
        "Keep plain values, such as a best score, in a dict."
    )


def _refill(current: object, saved: object) -> object:
    """`saved`, inside the parameters and containers of `current`, which others may refer to."""
    if isinstance(current, torch.Tensor) and isinstance(saved, torch.Tensor):
        # Only a trained tensor is written in place. Any other may be a placeholder, shared by
        # entries that have since been rebound one by one.
        if not current.requires_grad or current.shape != saved.shape:
            return saved.to(current.device)
        current.detach().copy_(saved)
        return current
    if isinstance(current, dict) and isinstance(saved, dict):
        items = {key: _refill(current.get(key), item) for key, item in saved.items()}
        current.clear()
        current.update(items)
        return current
    if isinstance(current, list | tuple) and type(saved) is type(current):
        values = [_refill(*pair) for pair in zip(current, saved, strict=False)]
        values += saved[len(values) :]
        if isinstance(current, tuple):
            return tuple(values)
        current[:] = values
        return current
    return saved
