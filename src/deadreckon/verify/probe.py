"""What a `Run` does under `deadreckon verify`: it writes down its state after each step."""

import contextlib
import inspect
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from deadreckon.run import codec, parts
from deadreckon.run.state import State
from deadreckon.runtime import ranks
from deadreckon.runtime.seeds import AnyGenerator, GlobalStreams, preserve_rng
from deadreckon.types import Record
from deadreckon.verify import guard, verification

# A variable with more is taken for the data set, and not read.
_MOST_ITEMS, _MOST_BYTES = 10_000, 2**28


class Probe:
    """Follows the first run of its process that takes a step."""

    _followed: "Probe | None" = None

    def __init__(self, asked: Path, folder: Path) -> None:
        self._plan = verification.Itinerary(**json.loads(os.environ[verification.PLAN_VARIABLE]))
        self._about = {"asked": str(asked := asked.resolve()), "folder": str(folder)}
        self._count = self._plan.done
        if not folder.is_relative_to(asked):
            guard.protect(asked)

    def begin(self, state: State) -> None:
        if self._count in (0, self._plan.pause) and self._is_followed():
            record = {"event": "begin", "count": self._count + 1, "step": state.step}
            self._write(record, state.parts.named, True)

    def end(self, state: State, ends_loop: bool = False) -> tuple[bool, bool]:
        """Returns whether to save now, and whether to stop."""
        if not self._is_followed():
            return False, False
        self._count += 1
        pausing, stopping = self._count == self._plan.pause, self._count >= self._plan.last
        record = {"event": "end", "count": self._count, "step": state.step, "ends_loop": ends_loop}
        record["inexact"] = state.launch.inexact
        self._write(record, state.parts.named, pausing or stopping)
        return pausing, stopping

    def _is_followed(self) -> bool:
        Probe._followed = Probe._followed or self
        return Probe._followed is self

    def _write(self, record: Record, named: Mapping[str, object], with_variables: bool) -> None:
        states = {name: parts.access(name, part).get() for name, part in named.items()}
        record["parts"] = {name: dict(_leaves(name, state)) for name, state in states.items()}
        record["streams"] = {name: _digest(s) for name, s in GlobalStreams().state_dict().items()}
        if with_variables:
            with preserve_rng():
                record["variables"] = _variables()
        with Path(f"{self._plan.trace}-{ranks.rank()}").open("a") as file:
            file.write(json.dumps(self._about | record) + "\n")


def _digest(value: object) -> str:
    return parts.fingerprint(codec.encode(value, "value"))[:16]


def _leaves(path: str, state: object) -> Iterator[tuple[str, str]]:
    if isinstance(state, codec.Sealed):
        if "digest" not in vars(state):
            vars(state)["digest"] = _digest(dict(state))
        yield path, vars(state)["digest"]
    elif isinstance(state, Mapping) and state:
        for key, item in state.items():
            yield from _leaves(f"{path}.{key}", item)
    elif isinstance(state, list | tuple) and any(isinstance(item, Mapping) for item in state):
        for index, item in enumerate(state):
            yield from _leaves(f"{path}[{index}]", item)
    else:
        yield path, _digest(state)


def _variables() -> dict[str, tuple[str, str]]:
    """The kind and digest of each thing that the loop's own code can see, named or not."""
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_globals.get("__package__") in (__package__, parts.__package__)
        or frame.f_code.co_flags & inspect.CO_GENERATOR  # Such as a progress bar's.
    ):
        frame = frame.f_back
    found: dict[str, tuple[str, str]] = {}
    for name, value in {**frame.f_globals, **frame.f_locals}.items():
        if not name.startswith("_"):
            for path, thing in [(name, value), *_attributes(name, value)]:
                with contextlib.suppress(Exception):  # It may be anything, and is only a clue.
                    found[path] = _described(path, thing)
    return found


def _attributes(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Those of the user's own objects, which a `state_dict` may have left out."""
    layers = value.named_modules(prefix=name) if isinstance(value, nn.Module) else [(name, value)]
    for prefix, owner in layers:
        ours = type(owner).__module__.partition(".")[0] in ("torch", "deadreckon", "builtins")
        if not ours and not inspect.isclass(owner):
            held = getattr(owner, "__dict__", {}).items()
            private = vars(nn.Module()) if isinstance(owner, nn.Module) else ()
            yield from ((f"{prefix}.{key}", item) for key, item in held if key not in private)
        if isinstance(owner, nn.Module):
            unsaved = owner._non_persistent_buffers_set
            yield from ((f"{prefix}.{key}", owner._buffers[key]) for key in unsaved)


def _described(name: str, thing: object) -> tuple[str, str]:
    if isinstance(thing, DataLoader):
        return verification.LOADER, ""
    if isinstance(thing, AnyGenerator):
        return verification.GENERATOR, _digest(parts.access(name, thing).get())
    if hasattr(thing, "load_state_dict"):
        state = dict(_leaves(name, parts.access(name, thing).get()))
        return verification.STATEFUL, _digest(sorted(state.items()))
    if isinstance(thing, np.ndarray | torch.Tensor):
        large = thing.nbytes > _MOST_BYTES
    else:
        large = isinstance(thing, Sized) and len(thing) > _MOST_ITEMS
    return verification.VALUE, "" if large else _digest(thing)
