"""From a name or a function to an environment, or to a message that says why not."""

import contextlib
import copy
import importlib
import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from deadreckon import imports
from deadreckon.envs import osmesa
from deadreckon.envs.families import is_registered, make_registered, repeatable
from deadreckon.envs.normalising import switch_off_normalisers
from deadreckon.envs.seats import Seats
from deadreckon.envs.simulator import attribute, close, is_batched
from deadreckon.errors import InputError, unknown
from deadreckon.games import environment, openspiel
from deadreckon.games.loading import is_game, is_zoo, rules_of, seating
from deadreckon.games.rules import Rules
from deadreckon.games.tables import Table
from deadreckon.run.config import refuse_redacted
from deadreckon.runtime.seeds import GlobalStreams
from deadreckon.types import Settings

osmesa.prepare_if_chosen()  # Before any environment's module is imported.

_OF_MAKE_VEC = "num_envs", "vectorization_mode", "vector_kwargs", "wrappers"

Source = TypeVar("Source")
Factory = Callable[..., object]
"""It returns an environment, a vector environment or a game."""


@dataclass
class EnvMaker:
    """Makes an environment, with its constructor's arguments and its wrappers.

    `source` is a Gymnasium id, `module:id` for one that importing a module registers, a vector
    environment, or a function that makes an environment. `module:name` may name such a function.
    It may also stand for a game, and a name may then end in `@OPPONENT`.
    """

    source: str | Factory | gym.vector.VectorEnv
    kwargs: Settings = field(default_factory=dict)
    wrappers: Sequence[str] = ()
    opponent: str | None = None
    """In a game for two, this takes the place of the one that `source` names."""
    num_envs: int | None = None
    """For a function that takes it."""
    raw: bool = False
    """Whether to switch off normalising wrappers, for a policy that keeps its own statistics."""
    prefers_own_size: bool = False
    """Whether `num_envs` is only for a function that has no default of its own."""
    seats: bool = False
    """Whether the agent can take every seat of a game that is not for one, or against a bot."""
    always_two: bool = False
    """Whether a `Game` counts as for two, whoever moves in it."""
    _table: Callable[[Any], Table] | None = field(default=None, repr=False, init=False)
    _rules: Rules | None = field(default=None, repr=False, init=False)
    _copies: Sequence[Callable[[], gym.Env]] = field(default=(), repr=False, init=False)
    _spare: gym.Env | None = field(default=None, repr=False, init=False)
    _is_single: bool = field(default=False, repr=False, init=False)

    def __getstate__(self) -> dict[str, object]:
        """Without what a worker makes for itself."""
        return {**vars(self), "_rules": None, "_table": None, "_spare": None}

    @property
    def identity(self) -> object:
        """Equal for makers of the same thing."""
        parts = self.source, *self.wrappers
        return [getattr(part, "target", part) for part in parts], dict(self.kwargs), self.raw

    @property
    def is_instance(self) -> bool:
        """Whether the source is a simulator that its user has made, and will close."""
        target = self._target()
        return not isinstance(target, type) and is_batched(target)

    def rules(self) -> Rules | None:
        """Those of the game that `source` stands for, if it does."""
        if self._rules is None:
            self.make().close()
        return self._rules

    def batched(self) -> Any:
        """A new batched simulator, or None if the source is an ordinary environment.

        Finding that out takes a copy, which the next `make` returns.
        """
        if self._is_single:
            return None
        streams = GlobalStreams().state_dict()
        with self._explaining():
            if not is_batched(env := self._bare(0)):
                self._spare, self._is_single = env, True
                return None
            try:
                return self._wrapped(env)
            except (AssertionError, TypeError, ValueError):  # Its wrappers are for single copies.
                if not self.take_copies_of(env):
                    raise
                self._close_if_ours(env)
                return None
            finally:  # The caller's draws do not depend on whether one had to be made.
                GlobalStreams().load_state_dict(streams)

    def take_copies_of(self, env: Any) -> bool:
        """From now on, make the copies of a vector environment one by one, if it says how."""
        spec = getattr(env, "spec", None)
        if type(env) in (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv):
            self._copies = [*env.env_fns]
        elif isinstance(spec, EnvSpec) and spec.entry_point and type(env) is _vector_class(spec):
            arguments = {k: v for k, v in spec.kwargs.items() if k not in _OF_MAKE_VEC}
            self._copies = [partial(gym.make, spec.id, **arguments)]
        self._is_single |= bool(self._copies)
        return bool(self._copies)

    def make(self, index: int = 0, render: bool = False) -> gym.Env:
        """Copy number `index`. With `render`, it draws RGB frames if it is able to."""
        with self._explaining():
            env = repeatable(lambda: self._wrapped(self._single(index, render)))
        if (
            render
            and env.render_mode is None
            and "rgb_array" in env.metadata.get("render_modes", ())
        ):
            env.unwrapped.render_mode = "rgb_array"  # For a factory that cannot pass it on.
        return env

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        name = getattr(self.source, "__name__", self.source)
        refuse_redacted({"env_kwargs": self.kwargs})
        try:
            yield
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

    def _wrapped(self, env: Any) -> Any:
        if self.wrappers and isinstance(env, Seats):
            raise InputError(
                "wrappers are for one agent's environment. Wrap a game of several in the function "
                "that makes it."
            )
        for wrapper in self.wrappers:
            env = _checked(imports.resolve(wrapper, "wrappers")(env), f"The wrapper {wrapper}")
        if self.raw:
            switch_off_normalisers(env)
        return env

    def _single(self, index: int, render: bool) -> gym.Env:
        spare, self._spare = self._spare, None
        if spare is not None and not render:
            return spare
        if spare is not None:
            spare.close()
        if not is_batched(env := self._rendering(index) if render else self._bare(index)):
            return env
        rows, has_copies = attribute(env, "num_envs"), self.take_copies_of(env)
        self._close_if_ours(env)
        if not has_copies:
            raise InputError(
                f"The simulator steps {rows} environments at once, so it cannot be made in single "
                "copies. Imitation, data collect and --workers each need those."
            )
        return self._bare(index)

    def _close_if_ours(self, env: Any) -> None:
        if not self.is_instance:
            close(env)

    def _rendering(self, index: int) -> Any:
        if not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Or pygame hunts for a screen.
        with warnings.catch_warnings(action="ignore"):  # They have been shown once already.
            with contextlib.suppress(TypeError):  # It takes no such argument.
                return self._bare(index, render_mode="rgb_array")
            return self._bare(index)

    def _bare(self, index: int, **options: str) -> Any:
        if self._copies:
            return self._copies[index % len(self._copies)]()
        source, opponent = split_opponent(self.source)
        named = self.opponent or opponent
        if self._rules is None:
            factory = self._factory()
            if not is_game(
                made := factory(**{**self._size_for(factory), **self.kwargs, **options})
            ):
                if opponent:
                    raise InputError(f"{source} is not a game, so it cannot have an opponent.")
                return _checked(made, "The environment's factory")
            if self.always_two and getattr(made, "players", 2) is None:
                made.players = 2  # type: ignore[attr-defined]
            found = self._table or (
                seating(made, "self" in (opponent, named)) if self.seats else rules_of(made)
            )
            if not isinstance(found, Rules):
                self._table = found
                return Seats(found(made), named or "self")
            self._rules = found
        return environment.Game(self._rules, named or "random")

    def _size_for(self, factory: Factory) -> dict[str, int]:
        with contextlib.suppress(KeyError, ValueError):  # A built-in function has no signature.
            taken = inspect.signature(factory).parameters["num_envs"]
            if self.num_envs and (taken.default is taken.empty or not self.prefers_own_size):
                return {"num_envs": self.num_envs}
        return {}

    def _factory(self) -> Factory:
        target = self._target()
        if isinstance(target, str):
            module, prefix, game = target.partition(openspiel.PREFIX)
            if prefix and module[-1:] in ("", ":"):
                return partial(_spiel_game, module[:-1], game)
            return partial(make_registered, target)
        is_env = isinstance(target, gym.Env) and isinstance(self.source, imports.Reference)
        if is_zoo(target) or (is_env and not self.is_instance):
            return lambda: copy.deepcopy(target)
        if self.is_instance or is_game(target):
            return lambda: target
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


def _vector_class(spec: EnvSpec) -> object:
    found = spec.vector_entry_point
    return load_env_creator(found) if isinstance(found, str) else found


def maker_of(source: EnvSource) -> EnvMaker:
    return source if isinstance(source, EnvMaker) else EnvMaker(source)


def make_env(source: EnvSource) -> gym.Env:
    return maker_of(source).make()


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


def _checked(made: object, source: str) -> Any:
    if is_batched(made):
        return made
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
