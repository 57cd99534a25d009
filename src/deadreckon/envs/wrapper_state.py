"""What an environment's wrappers remember, such as a frame stack or running statistics."""

import copy
import enum
import itertools
import logging
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from deadreckon.types import StateDict

_SCALARS = bool | int | float | str | np.generic | None
_NOT_STATE = (
    *(gym.Env, gym.vector.VectorEnv, gym.Space, EnvSpec),
    *(Callable, types.ModuleType, logging.Logger, enum.Enum),
)
_OF_A_MODULE = torch.nn.Module.state_dict


def layers_of(env: Any) -> Iterator[Any]:
    """Each wrapper from the outside in, and then the environment itself."""
    yield env
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from layers_of(env.env)


class WrapperState:
    """The data attributes of an environment's wrappers, and of the plain objects that they hold.

    If it saves itself, these are the wrappers outside the layer that does. Otherwise they are all
    but the `skipped` kinds, without their lists, deques and dicts, which may be ever-growing logs.
    """

    def __init__(self, env: Any, skipped: tuple[type, ...] = ()) -> None:
        *wrappers, _ = layers_of(env)
        self._containers = saves_itself(env)
        if self._containers:
            wrappers = [*itertools.takewhile(lambda w: not hasattr(w, "state_dict"), wrappers)]
        else:
            wrappers = [each for each in wrappers if not isinstance(each, skipped)]
        self._wrappers = wrappers
        self._settings = {
            (path, name): value
            for path, owner in self._owners()
            for name, value in getattr(owner, "__dict__", {}).items()
            if isinstance(value, _SCALARS)
        }

    def state_dict(self) -> StateDict:
        return {path: self._changed(path, owner) for path, owner in self._owners()}

    def load_state_dict(self, state: StateDict) -> None:
        for path, owner in list(self._owners()):
            if path in state:
                for name, value in (self._initial(path, owner) | state[path]).items():
                    value, now = copy.deepcopy(value), getattr(owner, name, None)
                    both = isinstance(value, torch.Tensor) and isinstance(now, torch.Tensor)
                    setattr(owner, name, value.to(now.device) if both else value)  # type: ignore[union-attr]

    def _initial(self, path: str, owner: object) -> StateDict:
        """A checkpoint omits the numbers that had not changed, and a reset since may have."""
        return {
            name: value
            for (home, name), value in self._settings.items()
            if home == path and self._is_data(getattr(owner, name, ...))
        }

    def _changed(self, path: str, owner: object) -> StateDict:
        """A number that is as it was when the wrapper was made is a setting, and not state."""
        if isinstance(owner, np.random.BitGenerator):
            return {"state": owner.state}
        return {
            name: copy.deepcopy(value)
            for name, value in vars(owner).items()
            if self._settings.get((path, name), ...) is not value and self._is_data(value)
        }

    def _is_data(self, value: object) -> bool:
        if isinstance(value, list | tuple | deque | dict) and self._containers:
            items = [*value, *value.values()] if isinstance(value, dict) else value
            return type(value) in (list, tuple, deque, dict) and all(map(self._is_data, items))
        is_array = isinstance(value, np.ndarray | torch.Tensor) and value.dtype != object
        return is_array or (isinstance(value, _SCALARS) and not hasattr(value, "__dict__"))

    def _owners(self) -> Iterator[tuple[str, object]]:
        for number, wrapper in enumerate(self._wrappers):
            yield from _owners(wrapper, f"{number}:{type(wrapper).__name__}", depth=2)


def saves_itself(env: Any) -> bool:
    """Whether it has a `state_dict` and a `load_state_dict`. A torch module's hold only weights."""
    saves, loads = (
        [getattr(layer, name) for layer in layers_of(env) if hasattr(layer, name)]
        for name in ("state_dict", "load_state_dict")
    )
    return bool(saves and loads) and getattr(saves[0], "__func__", None) is not _OF_A_MODULE


class LastingState:
    """What outlives a reset of a batched simulator: its wrappers' state, and its own plain numbers.

    Those are such as a count of all its steps, or a level. Its arrays may be views of the physics.
    """

    def __init__(self, env: Any) -> None:
        *_, self._inner = layers_of(env)
        self._wrappers, self._first = WrapperState(env), self._numbers()
        self.initial = self.state_dict()

    def state_dict(self) -> StateDict:
        changed = {k: v for k, v in self._numbers().items() if v != self._first.get(k)}
        return {"wrappers": self._wrappers.state_dict(), "numbers": changed}

    def load_state_dict(self, state: StateDict) -> None:
        self._wrappers.load_state_dict(state["wrappers"])
        getattr(self._inner, "__dict__", {}).update(self._first | state["numbers"])

    def _numbers(self) -> dict[str, float]:
        held = getattr(self._inner, "__dict__", {})
        return {name: value for name, value in held.items() if type(value) in (int, float)}


def _owners(owner: object, path: str, depth: int) -> Iterator[tuple[str, object]]:
    yield path, owner
    for name, value in vars(owner).items():
        if isinstance(value, np.random.Generator):
            yield f"{path}.{name}", value.bit_generator
        elif name == "env" or isinstance(value, torch.Tensor):
            continue
        elif depth and hasattr(value, "__dict__") and not isinstance(value, _NOT_STATE):  # type: ignore[arg-type]
            yield from _owners(value, f"{path}.{name}", depth - 1)
