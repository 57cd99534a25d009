"""Which settings a launch runs with, and in which folder. It needs no torch for most."""

import functools
import json
import operator
from pathlib import Path
from typing import NamedTuple

from deadreckon import files, imports
from deadreckon.config import settings
from deadreckon.config.recipe import Recipe
from deadreckon.config.settings import NETWORK, dotted, names_of, override, restore
from deadreckon.config.training import OffPolicyConfig, TrainConfig
from deadreckon.errors import InputError, blaming
from deadreckon.policy.trust import reach_of, require_trust
from deadreckon.run.config import flatten, plain_config
from deadreckon.run.folder import read_config
from deadreckon.train.results import agent_of
from deadreckon.types import Record, Settings


class Launch(NamedTuple):
    config: TrainConfig
    folder: Path
    kept: list[str]  # The settings of an existing run that a new one would not get.


def plan_launch(
    name: str,
    recipe: Recipe,
    typed: Settings,
    folder: files.PathLike | None = None,
    *,
    smoke: bool = False,
    fresh: bool = False,
    trust: bool = False,
) -> Launch:
    """A new run takes the defaults for what was not `typed`. An existing one keeps its own."""
    typed = dotted(recipe.defaults, typed)
    config = asked = settings.with_full_paths(recipe.configure(typed, smoke=smoke))
    names = "runs", name, config.subject, f"seed-{config.seed}"
    folder = Path(*map(files.safe_name, names)) if folder is None else Path(folder)
    source, kept = folder, []
    if (stored := None if fresh else earlier_config(folder)) and agent_of(stored) == name:
        with blaming(folder / "config.json"):
            before = restore(recipe.defaults, stored)
        shrunk = dotted(before, recipe.smoke if smoke else {})
        network = names_of(before, NETWORK)  # It may have come from a pretrained run.
        shrunk = {key: value for key, value in shrunk.items() if key not in network}
        config = _reattached(before, override(before, shrunk | typed))
        usual, own = (flatten(plain_config(each)) for each in (asked, config))
        kept = [f"{key}={json.dumps(own[key])}" for key in own if own[key] != usual.get(key)]
    elif isinstance(config, OffPolicyConfig) and config.pretrained:
        source = Path(config.pretrained)
        config = override(override(config, _network_of(source, recipe)), typed)
    config = settings.with_full_paths(config)
    if not trust and config != asked:
        by_default = set(reach_of(asked, but=typed))
        require_trust((r for r in reach_of(config, but=typed) if r not in by_default), source)
    settings.check_ranges(config)
    config.check()
    return Launch(config, folder, kept)


def earlier_config(folder: Path) -> Record | None:
    """The config that the run in `folder` was last started with, if there is one."""
    ours = all((folder / name).is_file() for name in ("provenance.json", "config.json"))
    return read_config(folder) if ours else None


def _reattached(before: TrainConfig, now: TrainConfig) -> TrainConfig:
    """An object that is passed again keeps its stored name, though its module's name may differ."""

    def renamed(stored: object, given: object) -> object:
        if isinstance(stored, tuple) and isinstance(given, tuple) and len(stored) == len(given):
            return tuple(map(renamed, stored, given))
        both = isinstance(stored, str) and isinstance(given, str) and stored != given
        if both and imports.same_object(str(stored), str(given)):
            return imports.refer_to(imports.resolve(given, "object"), stored)  # type: ignore[arg-type]
        return given

    old, new = (
        {**settings.marked(config, settings.OBJECT), "env": getattr(config, "env", None)}
        for config in (before, now)
    )
    return override(now, {k: renamed(old[k], new[k]) for k in old if old[k] and new.get(k)})


def _network_of(path: Path, recipe: Recipe) -> Record:
    """The settings of a pretrained policy that its weights depend on."""
    from deadreckon.policy.saved import find_policy

    folder, record = find_policy(path)
    try:
        config = restore(recipe.defaults, record["config"])
    except InputError:
        raise InputError(
            f"pretrained needs a policy of this agent's family. {folder} is of {record['agent']}."
        ) from None
    plain = plain_config(config)
    return {
        name: functools.reduce(operator.getitem, name.split("."), plain)
        for name in names_of(config, NETWORK)
    }
