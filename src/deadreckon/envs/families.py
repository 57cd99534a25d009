"""What some families of environments need before they are fit to train on, and to resume."""

import importlib
import re
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from deadreckon import imports
from deadreckon.envs.atari import make_ale_game
from deadreckon.envs.registration import MODULES
from deadreckon.errors import require

# Their physics world outlives `reset`, so earlier episodes leave a trace in later ones.
_LEAKY = ("gymnasium.envs.box2d.bipedal_walker", "gymnasium.envs.box2d.car_racing")


def make_registered(name: str, /, **options: Any) -> gym.Env:
    """`gym.make`, with the ids of the families that we know registered, and Atari preprocessed."""
    if ":" in name:
        imports.make_importable(name.partition(":")[0])
    namespace = name.rpartition(":")[2].partition("/")[0]
    if namespace in MODULES:
        importlib.import_module(f"{__package__}.{MODULES[namespace]}")
    if namespace == "MinAtar" and not any(key.startswith("MinAtar/") for key in gym.registry):
        with warnings.catch_warnings(action="ignore"):
            require("minatar.gym", "games").register_envs()
    make = make_ale_game if namespace == "ALE" else gym.make
    return make(name, **{"disable_env_checker": True, **options})


def is_registered(module: str, name: str) -> bool:
    """Whether `name` is an id without its version. The module's own object beats another's id."""
    imports.make_importable(module)
    shadowed = hasattr(importlib.import_module(module), name)
    makers = (s.entry_point for s in gym.registry.values() if s.name == name and not s.namespace)
    modules = (maker if isinstance(maker, str) else maker.__module__ for maker in makers)
    package = module.partition(".")[0]
    return any(not shadowed or re.split("[.:]", each)[0] == package for each in modules)


def repeatable(make: Callable[[], gym.Env]) -> gym.Env:
    """What `make` returns, wrapped if its episodes depend on more than their seed and actions."""
    env = make()
    modules = {kind.__module__ for kind in type(env.unwrapped).__mro__}
    if "minatar.gym" in modules:
        return _Unstuck(env)
    return _Renewed(env, make) if modules.intersection(_LEAKY) else env


class _Unstuck(gym.Wrapper):
    """MinAtar's sticky actions would repeat the last action of the episode before."""

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[object, dict]:
        self.get_wrapper_attr("game").last_action = 0
        return self.env.reset(seed=seed, options=options)


class _Renewed(gym.Wrapper):
    """Plays each episode in a new instance."""

    def __init__(self, env: gym.Env, make: Callable[[], gym.Env]) -> None:
        super().__init__(env)
        self._make = make
        self._unused: gym.Env | None = env  # Not a flag, which a resume would set back.

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[object, dict]:
        if self._unused is None:
            self.env.close()
            self.env = self._make()
        self._unused = None
        return self.env.reset(seed=seed, options=options)
