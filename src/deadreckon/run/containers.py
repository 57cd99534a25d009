"""A dict or list as a part of a checkpoint, refilled so that the script's own names stay right.

After `total += 1`, the array in a dict is the one that the script built, and other names may refer
to it: it must be written in place. After `state["x"] = state["x"] + 1`, the first value may be a
constant that other code still uses: it must be left alone. Only the run that saved can tell which
of the two happened, so it notes the entries that have been rebound.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np
import torch

_MUTABLE = dict | list | tuple | deque | set | np.ndarray | torch.Tensor  # Or holding such.
_Path = tuple[object, ...]


class Entries:
    """The objects inside a container, as they were when it was named."""

    def __init__(self, container: dict | list) -> None:
        self._container = container
        self._first = dict(_walk(container))
        self._rebound: list[_Path] = []

    def rebound(self) -> list[_Path]:
        """The paths at which the first object has been replaced."""
        for path, first in list(self._first.items()):
            if _at(self._container, path) is not first:
                self._rebound.append(path)
                del self._first[path]  # Which frees a large placeholder.
        return self._rebound

    def refill(self, saved: object, rebound: list[_Path] | None, from_cpu: bool = True) -> None:
        """Without `rebound`, which format 1 lacks, arrays and untrained tensors count as such.

        If the parts were saved `from_cpu`, a tensor goes to the device of the one that it replaces.
        """
        if not isinstance(saved, dict if isinstance(self._container, dict) else list):
            raise TypeError(f"it was a {type(saved).__name__}")
        if rebound is None:
            arrays = (i for i in self._first.items() if isinstance(i[1], np.ndarray | torch.Tensor))
            rebound = [path for path, array in arrays if not getattr(array, "requires_grad", False)]
        replaced = set(rebound)

        def visit(now: object, saved: object, path: _Path) -> object:
            first = self._first.get(path) if path else now
            if isinstance(now, torch.Tensor) and isinstance(saved, torch.Tensor):
                device = now.device if from_cpu and saved.device.type == "cpu" else saved.device
                saved = saved.detach().to(device).requires_grad_(saved.requires_grad)
            if isinstance(now, defaultdict) and type(saved) is dict:
                saved = defaultdict(now.default_factory, saved)  # No file can hold the factory.
            if isinstance(saved, dict | list | tuple):
                values = {k: visit(_model(now, k), v, (*path, k)) for k, v in _items(saved)}
                saved = _refilled(saved, values)
            return saved if first is None or path in replaced else _written(first, saved)

        visit(self._container, saved, ())


def _items(container: object) -> list[tuple[object, object]]:
    if isinstance(container, dict):
        return list(container.items())
    return list(enumerate(container)) if isinstance(container, list | tuple) else []


def _walk(container: object, path: _Path = ()) -> Iterator[tuple[_Path, object]]:
    for key, item in _items(container):
        if isinstance(item, _MUTABLE):
            yield (*path, key), item
            yield from _walk(item, (*path, key))


def _at(container: object, path: _Path) -> object:
    for key in path:
        if isinstance(container, dict):
            container = container.get(key)
        elif isinstance(container, list | tuple) and isinstance(key, int) and key < len(container):
            container = container[key]
        else:
            return None
    return container


def _model(container: object, key: object) -> object:
    """What the script has at `key`, or would get there from a `defaultdict`."""
    if isinstance(container, defaultdict) and container.default_factory and key not in container:
        return container.default_factory()
    return _at(container, (key,))


def _refilled(saved: dict | list | tuple, values: dict) -> object:
    if isinstance(saved, dict):
        dict.update(saved, values)  # Not its own `update`, which adds in a Counter.
        return saved
    return type(saved)(values.values())


def _written(first: object, saved: object) -> object:
    """`first` with the contents of `saved`, or `saved` itself if they cannot go into it."""
    if isinstance(first, torch.Tensor) and isinstance(saved, torch.Tensor):
        if (first.shape, first.layout) != (saved.shape, saved.layout):
            return saved
        with torch.no_grad():
            first.copy_(saved)
    elif isinstance(first, np.ndarray) and isinstance(saved, np.ndarray):
        if (first.shape, first.dtype) != (saved.shape, saved.dtype):
            return saved
        if first.flags.writeable:
            np.copyto(first, saved)
    elif isinstance(first, dict) and isinstance(saved, dict):
        first.clear()
        for key, value in saved.items():
            first[key] = value
    elif isinstance(first, set) and isinstance(saved, set):
        first.clear()
        first.update(saved)
    elif isinstance(first, list | deque) and isinstance(saved, list | deque):
        first.clear()
        first.extend(saved)
    elif not (isinstance(first, tuple) and isinstance(saved, tuple) and _holds(first, saved)):
        return saved
    return first


def _holds(first: tuple, saved: tuple) -> bool:
    """Whether a tuple already has these very items, or equal plain ones."""
    return len(first) == len(saved) and all(
        a is b or (not isinstance(a, _MUTABLE) and type(a) is type(b) and a == b)
        for a, b in zip(first, saved, strict=True)
    )
