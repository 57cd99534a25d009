"""The instances of batched simulators, which are costly, and of which some allow only one.

Within `reusing_simulators`, an instance that is given back serves whoever needs one next. So a run
makes one for training and one for everything else. If there cannot be a second, training steps
aside while its own is used. One that ignores seeds repeats itself only from its making, so each
user gets a new one of those.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from deadreckon.envs.making import EnvMaker
from deadreckon.envs.simulator import attribute, close
from deadreckon.envs.wrapper_state import LastingState, layers_of
from deadreckon.errors import InputError
from deadreckon.runtime.nested import Nested

Aside = Callable[[], contextlib.AbstractContextManager[None]]
"""Frees a simulator for the length of a block, and then takes up its episodes again."""


@dataclass
class Instance:
    env: Any
    key: object
    ours: bool  # Whether we made it, and so have to close it.
    busy: bool = False
    aside: Aside | None = None
    only: bool = False  # Whether a second one has proved impossible.
    # What its first user finds out.
    lasting: LastingState | None = None
    ignores_seeds: bool = False
    start: Nested = None  # The first observation of a new one.

    def close(self) -> None:
        if self.ours:
            close(self.env)


_KEPT = contextvars.ContextVar[list[Instance] | None]("simulators", default=None)


@contextlib.contextmanager
def reusing_simulators() -> Iterator[None]:
    """Keep the batched simulators that are made in the block, and close them at its end."""
    if _KEPT.get() is not None:
        yield
        return
    token = _KEPT.set(kept := list[Instance]())
    try:
        yield
    finally:
        _KEPT.reset(token)
        for instance in kept:
            instance.close()


@contextlib.contextmanager
def borrowed(
    maker: EnvMaker, count: int | None = None, aside: Aside | None = None
) -> Iterator[Instance | None]:
    """The maker's batched simulator, or None if its environment is to be made in copies.

    With a `count`, it must have that many rows. `aside` lets others borrow it meanwhile.
    """
    kept = _KEPT.get()
    instance = _find(maker, [] if kept is None else kept)
    if instance is None:
        yield None
        return
    with contextlib.ExitStack() as leaving:
        if kept is None:
            leaving.callback(instance.close)
        if count not in (None, rows := attribute(instance.env, "num_envs")):
            if not maker.take_copies_of(instance.env):
                raise InputError(
                    f"The simulator has {rows} environments, and {count} were asked for. Leave the "
                    "count out, or pass a function that takes num_envs."
                )
            leaving.close()
            yield None
            return
        if instance.busy and instance.aside:
            leaving.enter_context(instance.aside())
        else:
            instance.busy, instance.aside = True, aside
            leaving.callback(vars(instance).update, busy=False, aside=None)
        yield instance


def _find(maker: EnvMaker, kept: list[Instance]) -> Instance | None:
    ours = [instance for instance in kept if instance.key == maker.identity]
    free = next((each for each in ours if each.only or not each.busy), None)
    if free and (free.only or not free.ignores_seeds):
        return free
    lender = free or next((each for each in ours if each.aside), None)
    try:
        env = maker.batched()
    except InputError:
        if lender is None:
            raise
        env = lender.env
    if env is None:
        return None
    if lender and [*layers_of(env)][-1] is [*layers_of(lender.env)][-1]:
        lender.only = True
        return lender
    if free:
        kept[:] = [each for each in kept if each is not free]
        free.close()
    start = next((each.start for each in ours if each.start is not None), None)
    kept.append(Instance(env, maker.identity, ours=not maker.is_instance, start=start))
    return kept[-1]
