"""A LIBERO suite's tasks, each with the demonstrations in its own file."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from deadreckon.data import demos
from deadreckon.envs import libero_suites
from deadreckon.errors import InputError


def demonstrations(task: libero_suites.Task, folders: Sequence[str]) -> list[demos.Episode]:
    """From the suite's folder or the one above it, under the instruction that rollouts give."""
    within = Path(task.demonstrations)
    for path in (Path(folder, name) for folder in folders for name in (within, within.name)):
        if path.is_file():
            episodes = demos.read(path)
            return [dataclasses.replace(each, instruction=task.instruction) for each in episodes]
    raise InputError(
        f"{' and '.join(folders)} has no {within.name}. --data must be LIBERO's folder "
        f"{within.parent}, or the one that holds it."
    )
