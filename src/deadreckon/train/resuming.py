"""Whether a launch may continue the run in a folder, and whether that has anything left to do."""

from pathlib import Path

from deadreckon.config.recipe import Recipe
from deadreckon.config.settings import DERIVED, FINGERPRINT, RESOLVED
from deadreckon.config.training import TrainConfig
from deadreckon.errors import InputError
from deadreckon.run import folder as folders
from deadreckon.run.config import differences, plain_config
from deadreckon.run.gpus import OTHER_GPUS
from deadreckon.train.launch import earlier_config
from deadreckon.train.results import SCORING, read_summary
from deadreckon.types import Record

_RANDOM = "graphs", "reanalyse_batch"  # These may change, but then draw other random numbers.


def finished_summary(name: str, recipe: Recipe, config: TrainConfig, folder: Path) -> Record | None:
    """The summary, if the run is done. Raises if the folder holds one with other settings."""
    now = {"agent": name, **plain_config(config)}
    folders.check_usable(folder, None, ())
    before = earlier_config(folder)
    if before is None:
        return None
    if changes := differences(before, now, [*recipe.may_change(before, now), *DERIVED]):
        raise folders.changed_settings(folder, changes)
    if not isinstance(steps := before.get("steps"), int):
        raise InputError(f"In {folder / 'config.json'}, steps must be a whole number.")
    summary = read_summary(folder)
    reached = steps if summary else max(folders.checkpoint_steps(folder), default=0)
    if config.steps < min(steps, reached):
        change = f"steps was {steps} and is now {config.steps}, which the run has passed"
        raise folders.changed_settings(folder, [change])
    if summary and folders.checkpoint_steps(folder) and not _has_whole_policy(folder):
        return None  # A resume takes no step, and writes it again.
    return summary if all(before.get(name) == now.get(name) for name in SCORING) else None


def may_change(recipe: Recipe, now: Record, folder: Path) -> tuple[list[str], list[str]]:
    """The settings in which this launch may differ from the last, and why it is then inexact.

    An environment's attributes are only a guess at its arguments, and may be such as a port. They
    make a resume inexact, but do not keep it from going on.
    """
    before = earlier_config(folder) or now
    free, attributes = recipe.may_change(before, now), f"{RESOLVED}.attributes"
    changes = [
        f"the environment has changed: {change.removeprefix(f'{attributes}.')}"
        for change in differences(before, now, free)
        if change.startswith(attributes)
    ]
    earlier = {name: before[name] for name in _RANDOM if name in before}
    changes += differences(earlier, {name: now.get(name, earlier[name]) for name in earlier}, ())
    was, gpu = (str(each.get("device")) for each in (before, now))
    if was.startswith("cuda:") and gpu.startswith("cuda:") and was != gpu:
        changes.append(OTHER_GPUS.format(was, gpu))
    # `finished_summary` has compared the settings, in the form that they have today.
    stored = folders.read_config(folder) if before is not now else now
    upgraded = [
        name for name in {*stored, *before} if stored.get(name, ...) != before.get(name, ...)
    ]
    return [*free, *upgraded, attributes, FINGERPRINT, "schema", "smoke"], changes


def _has_whole_policy(folder: Path) -> bool:
    from deadreckon.policy.saved import find_policy
    from deadreckon.run.weights import load_model

    try:
        load_model(find_policy(folder)[0] / "weights.safetensors")
    except InputError:
        return False
    return True
