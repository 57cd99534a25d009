"""What a run folder says about how far it got. Reading it needs no torch."""

from pathlib import Path

from deadreckon import compat, files
from deadreckon.errors import InputError
from deadreckon.run.config import flatten
from deadreckon.run.folder import read_config, read_provenance
from deadreckon.types import Record, Settings

SCORING = "steps", "test_episodes", "episode_limit", "mcts_simulations", "stop_at"
"""The settings that may change between launches, and that the final score depends on."""

_DRIVER_SETTINGS = {"steps", "save_every", "wandb.job_type"}


def read_agent_config(folder: Path) -> Record:
    """A run's config, with today's settings if it is an agent's."""
    config = read_config(folder)
    return compat.upgrade_config(agent, config) if (agent := agent_of(config)) else config


def read_summary(folder: Path) -> Record | None:
    """The final result. None while the run is unfinished, or is being extended or scored again."""
    if not (folder / "summary.json").exists():
        return None
    summary = files.read_json(folder / "summary.json")
    if not isinstance(summary, dict):
        raise InputError(f"{folder / 'summary.json'} does not hold named results.")
    if not isinstance(interval := summary.get("interval") or [0, 0], list) or len(interval) != 2:
        raise InputError(f"The interval in {folder / 'summary.json'} is not a pair of numbers.")
    config = read_config(folder)
    current = all(summary[name] == config.get(name) for name in SCORING if name in summary)
    return summary if current and "steps" in summary else None


def mark_pruned(folder: Path, step: int) -> None:
    """Record that a search gave up on this run, for its validation scores up to `step`."""
    launches = len(read_provenance(folder)["launches"])
    files.write_json(folder / "pruned.json", {"step": step, "launches": launches})


def read_pruned(folder: Path) -> int | None:
    """The step at which a search pruned the run. None if none did, or the run was resumed since."""
    match (folder / "pruned.json").is_file() and files.read_json(folder / "pruned.json"):
        case {"step": int(step), "launches": launches}:
            return step if launches == len(read_provenance(folder)["launches"]) else None
    return None


def agent_of(config: Settings) -> str | None:
    """The agent that a run trains. None for a user's own loop, which may have that setting too."""
    ours = isinstance(config.get("agent"), str) and flatten(config).keys() >= _DRIVER_SETTINGS
    return config["agent"] if ours else None
