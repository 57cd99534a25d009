"""What a run folder says about how far it got. Reading it needs no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deadreckon import files
from deadreckon.errors import InputError
from deadreckon.run.config import flatten
from deadreckon.run.folder import read_config

_DRIVER_SETTINGS = {"steps", "save_every", "wandb.job_type"}


def read_summary(folder: Path) -> dict[str, Any] | None:
    """The final result. None while the run is unfinished, or is being extended."""
    if not (folder / "summary.json").exists():
        return None
    summary = files.read_json(folder / "summary.json")
    if not isinstance(summary, dict):
        raise InputError(f"{folder / 'summary.json'} does not hold named results.")
    if not isinstance(interval := summary.get("interval") or [0, 0], list) or len(interval) != 2:
        raise InputError(f"The interval in {folder / 'summary.json'} is not a pair of numbers.")
    return summary if summary.get("steps") == read_config(folder).get("steps") else None


def agent_of(config: Mapping[str, Any]) -> str | None:
    """The agent that a run trains. None for a user's own loop, which may have that setting too."""
    ours = isinstance(config.get("agent"), str) and flatten(config).keys() >= _DRIVER_SETTINGS
    return config["agent"] if ours else None
