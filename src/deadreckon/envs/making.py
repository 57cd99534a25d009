"""From a name to an environment, or to a message that says why not."""

import os
import warnings
from collections.abc import Callable

import gymnasium as gym

from deadreckon.errors import InputError, unknown

EnvSource = str | Callable[[], gym.Env]
"""A Gymnasium id, `module:id` for one that importing a module registers, or a function."""


def make_env(source: EnvSource, *, render: bool = False) -> gym.Env:
    """A new environment. With `render`, it draws RGB frames if it is able to."""
    if callable(source):
        return source()
    try:
        env = gym.make(source, disable_env_checker=True)
        if render and "rgb_array" in env.metadata.get("render_modes", ()):
            env.close()
            if not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
                os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Or pygame hunts for a screen.
            with warnings.catch_warnings(action="ignore"):  # They have been shown once already.
                return gym.make(source, disable_env_checker=True, render_mode="rgb_array")
        return env
    except (gym.error.NameNotFound, gym.error.NamespaceNotFound) as error:
        raise unknown("environment", source.rpartition(":")[2], gym.registry) from error
    except (gym.error.Error, ImportError) as error:
        reason = str(error).partition(". Environment registration via")[0]
        raise InputError(f"Cannot make the environment {source!r}: {reason}") from error
