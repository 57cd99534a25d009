"""Refusing sizes that cannot fit in memory, before torch is loaded or anything is allocated.

Each estimate is a lower bound, so that nothing which could run is refused.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from deadreckon.errors import InputError, RunError
from deadreckon.run.config import flatten, plain_config
from deadreckon.runtime.capacity import host_memory

_WIDTHS = "hidden", "width", "channels"
_WEIGHT_BYTES = 4
_BYTES_EACH = {"envs": 4_000, "batch_size": 100, "rollout_size": 20}


def check_sizes(config: object) -> None:
    have = host_memory()
    for name, value in flatten(plain_config(config)).items():
        if (needed := _least_bytes(name, value)) > have:
            shown = " ".join(map(str, value)) if isinstance(value, list) else value
            raise InputError(
                f"{name} {shown} needs at least {needed // 10**9:,} GB, and there is "
                f"{have / 1e9:,.1f} GB of memory. Choose a smaller {name}."
            )


@contextlib.contextmanager
def refusing_what_does_not_fit() -> Iterator[None]:
    """Around the building of an experiment, for the sizes that no estimate has caught."""
    from deadreckon.run.memory import is_lack_of_memory

    try:
        yield
    except Exception as error:
        if isinstance(error, InputError | RunError) or not is_lack_of_memory(error):
            raise
        raise InputError(
            "The network and its data do not fit in memory. Choose smaller sizes."
        ) from error


def _least_bytes(name: str, value: Any) -> int:
    is_width = name.rpartition(".")[2] in _WIDTHS
    match value:
        case int(width) if is_width and width > 0:
            return _WEIGHT_BYTES * width**2
        case [*widths] if is_width and all(isinstance(width, int) for width in widths):
            return _WEIGHT_BYTES * sum(a * b for a, b in itertools.pairwise([1, *widths, 1]))
        case int(count):
            return count * _BYTES_EACH.get(name, 0)
    return 0
