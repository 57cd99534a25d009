"""Which settings a launch runs with, and in which folder. It needs no torch for most."""

import functools
import json
import operator
import re
from pathlib import Path
from typing import NamedTuple

from deadreckon import files
from deadreckon.config import settings
from deadreckon.config.imitation import ImitationConfig
from deadreckon.config.recipe import Recipe
from deadreckon.config.settings import FREE, NETWORK, dotted, names_of, network_settings, override
from deadreckon.config.sizes import check_sizes
from deadreckon.config.training import RLConfig, TrainConfig
from deadreckon.errors import InputError, blaming
from deadreckon.policy.trust import Reach, reach_of, require_trust
from deadreckon.run.config import flatten, plain_config
from deadreckon.run.folder import redirected
from deadreckon.train.results import agent_of, read_agent_config
from deadreckon.types import Record, Settings

_SHOWN = 6


class LaunchPlan(NamedTuple):
    config: TrainConfig
    folder: Path
    smoke: bool  # Whether the run is a smoke run, or began as one.
    note: str  # What to say of the settings that an existing run keeps.


def plan_launch(
    name: str,
    recipe: Recipe,
    typed: Settings,
    folder: files.PathLike | None = None,
    *,
    smoke: bool | None = False,
    fresh: bool = False,
    trust: bool = False,
) -> LaunchPlan:
    """A new run takes the defaults for what was not `typed`. An existing one keeps its own."""
    typed, takes_either, smoke = dotted(recipe.defaults, typed), smoke is None, bool(smoke)
    asked = settings.with_full_paths(recipe.configure(typed, smoke=smoke))
    check_sizes(asked)
    inherited = _inherited(asked, typed, trust)
    config = recipe.configure({**inherited, **typed}, smoke=smoke) if inherited else asked
    folder = _default_folder(name, config, smoke) if folder is None else Path(folder)
    source, note = folder, ""
    stored = None if fresh else earlier_config(folder)
    if recipe.length and not (stored or smoke or "steps" in typed):
        typed = {**typed, "steps": recipe.length(config)}
        config = asked = settings.with_full_paths(recipe.configure(typed))
    if stored and agent_of(stored) == name:
        with blaming(folder / "config.json"):
            before = recipe.restore(stored)
        if (was_smoke := bool(stored.get("smoke"))) and not (smoke or takes_either):
            raise InputError(
                f"{folder} holds a smoke run, which would keep its small settings. To train in "
                "earnest, remove it or add --fresh. To go on with it, add --smoke."
            )
        shrunk = dotted(before, recipe.smoke_for(stored.get("envs")) if smoke else {})
        network = names_of(before, NETWORK)  # It may have come from a pretrained run.
        shrunk = {key: value for key, value in shrunk.items() if key not in network}
        if was_smoke:  # It may have had another release's values.
            shrunk = {key: shrunk[key] for key in names_of(before, FREE) if key in shrunk}
        config = override(before, {**shrunk, **before.implied(typed), **typed})
        is_online = isinstance(config, RLConfig)
        same_env = {name: getattr(config, name) for name in ("env", "envs") if is_online}
        same_length = {"steps": config.steps} if recipe.length else {}
        usual = recipe.configure({**inherited, **typed, **same_env, **same_length}, smoke=was_smoke)
        note = _kept(*map(settings.with_full_paths, (config, usual)))
        smoke = was_smoke
    elif pretrained := getattr(config, "pretrained", None):
        source = Path(pretrained)
        config = override(override(config, _network_of(source, name, recipe, inherited)), typed)
    elif recipe.for_data and config.subject not in recipe.tuned:
        config = override(config, recipe.for_data(config, typed))
    config = settings.with_full_paths(config)
    if not trust and config != asked:
        by_default = set(reach_of(asked, but=typed))
        require_trust((r for r in reach_of(config, but=typed) if r not in by_default), source)
    settings.check_ranges(config)
    config.check()
    if not config.eval_every and (config.callback or config.stop_at is not None):
        raise InputError("callback and stop_at follow validations, which eval_every=0 turns off.")
    return LaunchPlan(config, redirected(folder), smoke, note)


def _inherited(config: TrainConfig, typed: Settings, trust: bool) -> Settings:
    """Nothing if the policy has gone, which a run that has its weights does not mind."""
    pretrained = getattr(config, "pretrained", None)
    if not pretrained or type(config).inherited is TrainConfig.inherited:
        return {}
    from deadreckon.policy.saved import find_policy

    try:
        folder, record = find_policy(Path(pretrained))
    except InputError:
        return {}
    with blaming(folder / "policy.json"):
        if not trust:
            paths = config.read_to_inherit(record, typed)
            require_trust((Reach("read", path) for path in paths), Path(pretrained))
        return dotted(config, config.inherited(record, typed))


def _default_folder(name: str, config: TrainConfig, smoke: bool) -> Path:
    """A smoke run stays out of the real run's way, and any run out of its pretrained one's."""
    names = map(files.safe_name, (name, config.subject, f"seed-{config.seed}"))
    folder = Path("runs", *["smoke"] * smoke, *names)
    before = Path(getattr(config, "pretrained", None) or "").resolve()
    earlier = re.fullmatch(rf"{folder.name}(?:-round-(\d+))?", before.name)
    if earlier and before.parent == folder.parent.resolve():
        return folder.with_name(f"{folder.name}-round-{int(earlier[1] or 1) + 1}")
    return folder


def earlier_config(folder: Path) -> Record | None:
    """The config that the run in `folder` was last started with, if there is one."""
    ours = all((folder / name).is_file() for name in ("provenance.json", "config.json"))
    return read_agent_config(folder) if ours else None


def _kept(config: TrainConfig, usual: TrainConfig) -> str:
    own, new = (flatten(plain_config(each)) for each in (config, usual))
    kept = [
        f"{name}={json.dumps(value)}"
        for name, value in own.items()
        if value != new.get(name)
        and name not in ("env", "seed", "env_kwargs", "kept", "early_evals")
    ]
    more = f", and {len(kept) - _SHOWN} more" if len(kept) > _SHOWN else ""
    return f"The run keeps its own settings: {', '.join(kept[:_SHOWN])}{more}." if kept else ""


def _network_of(path: Path, agent: str, recipe: Recipe, inherited: Settings) -> Record:
    """The settings of a pretrained policy that its weights depend on."""
    from deadreckon.policy.saved import find_policy

    folder, record = find_policy(path)
    if isinstance(recipe.defaults, ImitationConfig) and not (inherited or record["agent"] == agent):
        raise InputError(
            f"pretrained takes a run of {agent}, and {folder} is of {record['agent']}."
        )
    try:
        config = recipe.restore(record["config"])
    except InputError:
        raise InputError(
            f"pretrained needs a policy of this agent's family. {folder} is of {record['agent']}."
        ) from None
    plain = plain_config(config)
    return {
        name: functools.reduce(operator.getitem, name.split("."), plain)
        for name in network_settings(config)
    }
