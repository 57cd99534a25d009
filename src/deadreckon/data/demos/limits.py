"""What a data set may say about itself. It may be damaged, or come from anyone."""

import contextlib
import math
from pathlib import Path
from typing import Any

from deadreckon.data.demos.episodes import Episode, fault

MOST_STEPS = 10_000_000  # In an episode: four days at 30 frames a second.
MOST_STEP_BYTES = 2**27  # An 8K frame fits.


def room(path: Path) -> int:
    """The most bytes that an array in this file can have. Gzip packs about 1,000 to 1 at best."""
    return 2**24 + 2_000 * path.stat().st_size


def check_size(episode: Episode) -> None:
    for name, column in episode.columns.items():
        shape = (episode.length, *column.field.shape)
        if episode.length > MOST_STEPS or column.field.bytes > MOST_STEP_BYTES:
            raise fault(column.file, episode.name, name, f"claims the shape {shape}: too large")


def number(value: Any) -> float | None:
    """`value` as a number, an int if it is whole. None for anything that is not one."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        found = float(value.item() if hasattr(value, "item") else value)
        if math.isfinite(found):
            return int(found) if found.is_integer() else found
    return None


def frame_rate(value: object) -> float | None:
    rate = number(value)
    return float(rate) if rate and 1e-3 <= rate <= 1e6 else None
