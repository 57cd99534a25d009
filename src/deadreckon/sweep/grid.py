"""Every combination of a grid's values, and the folder that each gets."""

import hashlib
import itertools
import math
from collections.abc import Mapping
from pathlib import Path

from deadreckon import files
from deadreckon.errors import InputError
from deadreckon.redaction import redact
from deadreckon.sweep.space import Interval, Space
from deadreckon.types import Json

MAX_RUNS = 10_000


def check_size(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(f"That makes {runs:,} runs, and a sweep takes up to {MAX_RUNS:,}.")


def cells(space: Space, seeds: int) -> list[dict[str, Json]]:
    grid = {}
    for name, axis in space.items():
        if isinstance(axis, Interval):
            raise InputError(f"{name}={axis} is a range. Add --trials N to search it.")
        grid[name] = list(axis.values.values())
    check_size(seeds * math.prod(map(len, grid.values())))
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def cell_folder(cell: Mapping[str, Json]) -> Path:
    """Such as batch_size=64/lr=0.001, however the values were spelled or ordered."""
    shown = redact(dict(cell))
    return Path(*(f"{name}={_file_name(shown[name])}" for name in sorted(shown)))


def _file_name(value: Json) -> str:
    text = "x".join(map(str, value)) if isinstance(value, list) else str(value)
    name = files.safe_name(text)
    if name == text or isinstance(value, int | float):
        return text
    # Two values may lose what tells them apart, as "a/b" and "a:b" do.
    return f"{name}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:6]}"
