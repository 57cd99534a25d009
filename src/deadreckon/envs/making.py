"""From a name to an environment, or to a message that says why not."""

import os
import warnings
from collections.abc import Callable

import gymnasium as gym

from deadreckon.envs.families import make_registered, repeatable
from deadreckon.errors import InputError, unknown

EnvSource = str | Callable[[], gym.Env]
"""A Gymnasium id, `module:id` for one that importing a module registers, or a function."""


def make_env(source: EnvSource, *, render: bool = False) -> gym.Env:
    """A new environment. With `render`, it draws RGB frames if it is able to."""
    if isinstance(source, str):
        return repeatable(lambda: _make_named(source, render))
    if not callable(source):
        raise InputError(f"Pass an environment's id, or a function that makes one, not {source}.")
    return repeatable(source)


def _make_named(name: str, render: bool) -> gym.Env:
    try:
        env = make_registered(name)
        if render and "rgb_array" in env.metadata.get("render_modes", ()):
            env.close()
            if not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
                os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Or pygame hunts for a screen.
            with warnings.catch_warnings(action="ignore"):  # They have been shown once already.
                return make_registered(name, render_mode="rgb_array")
        return env
    except (gym.error.NameNotFound, gym.error.NamespaceNotFound) as error:
        raise unknown("environment", name.rpartition(":")[2], gym.registry) from error
    except (gym.error.Error, ImportError) as error:
        reason = str(error).partition(". Environment registration via")[0]
        raise InputError(f"Cannot make the environment {name!r}: {reason}") from error
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot make the environment {name!r}: it raised {error!r}.") from error
