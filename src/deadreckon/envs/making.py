"""From a name or a function to an environment, or to a message that says why not."""

import contextlib
import copy
import importlib
import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import gymnasium as gym

from deadreckon import imports
from deadreckon.envs import osmesa, vector
from deadreckon.envs.families import is_registered, make_registered, repeatable
from deadreckon.errors import InputError, unknown
from deadreckon.games import environment, openspiel
from deadreckon.games.loading import is_game, rules_of
from deadreckon.games.rules import Rules
from deadreckon.run.config import refuse_redacted
from deadreckon.types import Settings

osmesa.prepare_if_chosen()  # Before any environment's module is imported.

Source = TypeVar("Source")
Factory = Callable[..., object]
"""It returns an environment, a vector environment or a game."""


@dataclass
class EnvMaker:
    """Makes copies of an environment, with its constructor's arguments and its wrappers.

    `source` is a Gymnasium id, `module:id` for one that importing a module registers, a vector
    environment, or a function that makes an environment. `module:name` may name such a function.
    It may also stand for a game, and a name may then end in `@OPPONENT`.
    """

    source: str | Factory | gym.vector.VectorEnv
    kwargs: Settings = field(default_factory=dict)
    wrappers: Sequence[str] = ()
    lanes: Sequence[Callable[[], gym.Env]] = ()
    """What a vector environment was taken apart into, once one has been made."""
    opponent: str | None = None
    """In a game for two, this takes the place of the one that `source` names."""
    _rules: Rules | None = field(default=None, repr=False, compare=False)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_rules": None}  # A worker makes its own game.

    def rules(self) -> Rules | None:
        """Those of the game that `source` stands for, if it does."""
        if self._rules is None:
            self.make().close()
        return self._rules

    def make(self, index: int = 0, render: bool = False) -> gym.Env:
        """Copy number `index`. With `render`, it draws RGB frames if it is able to."""
        name = getattr(self.source, "__name__", self.source)
        refuse_redacted({"env_kwargs": self.kwargs})
        try:
            return repeatable(partial(self._wrapped, index, render))
        except (gym.error.NameNotFound, gym.error.NamespaceNotFound) as error:
            if isinstance(name, str) and not isinstance(name, imports.Reference):
                raise unknown("environment", name.rpartition(":")[2], gym.registry) from error
            raise InputError(f"Cannot make the environment {name!r}: {error}") from error
        except (gym.error.Error, ImportError) as error:
            reason = str(error).partition(". Environment registration via")[0]
            raise InputError(f"Cannot make the environment {name!r}: {reason}") from error
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"Cannot make the environment {name!r}: it raised {error!r}."
            ) from error

    def _wrapped(self, index: int, render: bool) -> gym.Env:
        env = self._rendering(index) if render else self._bare(index)
        for wrapper in self.wrappers:
            env = _checked(imports.resolve(wrapper, "wrappers")(env), f"The wrapper {wrapper}")
        return env

    def _rendering(self, index: int) -> gym.Env:
        if not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Or pygame hunts for a screen.
        with warnings.catch_warnings(action="ignore"):  # They have been shown once already.
            with contextlib.suppress(TypeError):  # It takes no such argument.
                return self._bare(index, render_mode="rgb_array")
            return self._bare(index)

    def _bare(self, index: int, **options: str) -> gym.Env:
        source, opponent = split_opponent(self.source)
        if not self.lanes and self._rules is None:
            factory = partial(self._factory(), **{**self.kwargs, **options})
            if is_game(made := factory()):
                self._rules = rules_of(made)
            elif opponent:
                raise InputError(f"{source} is not a game, so it cannot have an opponent.")
            elif isinstance(made, gym.vector.VectorEnv):
                self.lanes = vector.take_apart(made, factory, ours=made is not self._target())
            else:
                return _checked(made, "The environment's factory")
        if self._rules is not None:
            return environment.Game(self._rules, self.opponent or opponent or "random")
        return self.lanes[index % len(self.lanes)]()

    def _factory(self) -> Factory:
        target = self._target()
        if isinstance(target, str):
            module, prefix, game = target.partition(openspiel.PREFIX)
            if prefix and module[-1:] in ("", ":"):
                return partial(_spiel_game, module[:-1], game)
            return partial(make_registered, target)
        if isinstance(target, gym.vector.VectorEnv) or is_game(target):
            return lambda: target
        if isinstance(target, gym.Env) and isinstance(self.source, imports.Reference):
            return lambda: copy.deepcopy(target)
        if not callable(target):
            raise InputError(
                f"Pass an environment's id, or a function that makes one, not {target}."
            )
        return target

    def _target(self) -> object:
        source = split_opponent(self.source)[0]
        named = isinstance(source, str) and names_an_object(source)
        return imports.resolve(source, "env") if named else source  # type: ignore[arg-type]


EnvSource = str | Factory | gym.vector.VectorEnv | EnvMaker


def maker_of(source: EnvSource) -> EnvMaker:
    return source if isinstance(source, EnvMaker) else EnvMaker(source)


def make_env(source: EnvSource, *, render: bool = False) -> gym.Env:
    return maker_of(source).make(render=render)


def split_opponent(source: Source) -> tuple[Source | str, str | None]:
    """A source without its `@OPPONENT`, and that opponent."""
    typed = isinstance(source, str) and not isinstance(source, imports.Reference)
    found = re.fullmatch(r"(.+)@(\w*)", str(source)) if typed else None
    return (found[1], found[2] or None) if found else (source, None)


def names_an_object(name: str) -> bool:
    """Whether `name` stands for a factory rather than an id. For `module:name`, this imports."""
    if (
        isinstance(name, imports.Reference)
        or imports.is_lost(name)
        or re.fullmatch(r".+:.+\(\)", name)
    ):
        return True
    module, colon, rest = name.partition(":")
    could_be = colon and all(part.isidentifier() for part in f"{module}.{rest}".split("."))
    return bool(could_be) and not is_registered(module, rest)


def _spiel_game(module: str, name: str) -> object:
    if module:  # It registers a game that is written in Python.
        imports.make_importable(module)
        importlib.import_module(module)
    return openspiel.load(name)


def _checked(made: object, source: str) -> gym.Env:
    if isinstance(made, gym.Env):
        for space in ("observation_space", "action_space"):
            if not isinstance(getattr(made, space, None), gym.Space):
                raise InputError(f"{type(made).__name__} has no {space} from gymnasium.spaces.")
        return made
    old = any(kind.__module__ == "gym.core" for kind in type(made).__mro__)
    advice = " That is of the old Gym package: convert it with shimmy." if old else ""
    raise InputError(
        f"{source} must return a gymnasium.Env or a game, and returned {made!r:.80}.{advice}"
    )
