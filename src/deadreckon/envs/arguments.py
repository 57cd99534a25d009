"""What an environment was made with, so that a run notices when that changes."""

import inspect

import gymnasium as gym
import numpy as np

from deadreckon.envs.simulator import attribute, copies_in, is_batched
from deadreckon.envs.spaces import as_array_space, describe
from deadreckon.envs.wrapper_state import layers_of
from deadreckon.run.config import config_hash, plain_config
from deadreckon.types import Record, Settings

_CHECKERS = gym.wrappers.OrderEnforcing | gym.wrappers.PassiveEnvChecker
_PLAIN = int | float | str | tuple | np.generic | np.ndarray  # A list or a dict may be a log.
_LONGEST = 200


def resolved_arguments(env: gym.Env) -> Record:
    """Its class, spaces and wrappers, with the arguments that Gymnasium recorded for them.

    Gymnasium records nothing about a plain call such as Maze(size=5). For those, `attributes` has
    the plain values that are kept under the name of a constructor's argument.
    """
    if copies := copies_in(env):
        return resolved_arguments(copies[0])
    if makers := attribute(env, "env_fns"):  # Its copies are in other processes.
        with makers[0]() as copy:
            return resolved_arguments(copy)
    *wrappers, inner = (layer for layer in layers_of(env) if not isinstance(layer, _CHECKERS))
    names, prefix = ("observation_space", "action_space"), "single_" * is_batched(env)
    spaces, spec = {name: attribute(env, prefix + name) for name in names}, attribute(inner, "spec")
    record: Record = {
        "class": type(inner).__name__,
        "kwargs": _brief(getattr(spec, "kwargs", {})),
        "wrappers": [
            {"class": type(wrapper).__name__, **_brief(vars(wrapper).get("_saved_kwargs", {}))}
            for wrapper in reversed(wrappers)
            if not type(wrapper).__module__.startswith("deadreckon.")
        ],
        **_brief({name: describe(as_array_space(s), types=False) for name, s in spaces.items()}),
    }
    unrecorded = [layer for layer in wrappers if "_saved_kwargs" not in vars(layer)]
    found = {type(layer).__name__: _attributes(layer) for layer in [*unrecorded, inner]}
    return record | {"attributes": {name: values for name, values in found.items() if values}}


def _attributes(layer: gym.Env) -> Record:
    held = {name.lstrip("_"): value for name, value in getattr(layer, "__dict__", {}).items()}
    names = inspect.signature(type(layer).__init__).parameters.keys() & held.keys()
    return _brief({n: held[n] for n in sorted(names) if isinstance(held[n], _PLAIN)})


def _brief(values: Settings) -> Record:
    """As JSON, with a digest in place of what is long."""
    return {
        name: config_hash({name: value}) if len(str(value)) > _LONGEST else value
        for name, value in plain_config(dict(values)).items()
        if name != "render_mode"
    }
