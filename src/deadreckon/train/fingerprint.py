"""What a run was made from: how its environments behave, and what its data holds.

It is the entry `fingerprint` of config.json and of a policy's config, and is checked wherever a run
is resumed, found finished or evaluated. A trainer has that of its data as `fingerprint`.
"""

import contextlib
import warnings
from collections.abc import Collection
from pathlib import Path

import numpy as np

from deadreckon import files, fingerprints
from deadreckon.config.settings import FINGERPRINT, LOCATION, RESOLVED, marked
from deadreckon.config.training import RLConfig, TrainConfig
from deadreckon.envs.making import EnvMaker
from deadreckon.envs.vector import Envs
from deadreckon.errors import InputError, RunError
from deadreckon.fingerprints import FORMER, changes, sketch
from deadreckon.imports import Reference
from deadreckon.policy.saved import SavedPolicy, find_policy
from deadreckon.redaction import REDACTED
from deadreckon.run.config import differences
from deadreckon.run.folder import checkpoint_steps
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import generator, preserve_rng, seed_all
from deadreckon.train.collector import Collector
from deadreckon.train.environment import evaluation_maker, inspect_env, maker_for
from deadreckon.train.evaluation import RandomPolicy
from deadreckon.train.results import read_agent_config
from deadreckon.types import Record, Settings

_STEPS, _ROWS = 64, 8
_OF_THE_ENVIRONMENT = {"env", "env_kwargs", "wrappers", "eval_env", "eval_env_kwargs"}
_CHANGED = "has changed since training began"
_RENDERING = 0.05  # How much of a picture another renderer may draw differently.


def behaviour(envs: Envs) -> Record:
    """What newly opened `envs` answer to a few seeded random actions."""
    policy, rows = RandomPolicy(envs.action_space), slice(_ROWS)
    collector = Collector(envs, policy.act, generator("fingerprint"), policy.device)
    seen, rewards, ends = (
        nested.leaves(nested.to_numpy(nested.take(envs.observation, rows))),
        [],
        [],
    )
    for _ in range(_STEPS):
        taken = collector.step()[0].for_replay[2:]
        reward, observation, *flags = nested.to_numpy(nested.take(taken, rows))
        seen += nested.leaves(observation)
        rewards.append(reward)
        ends += flags
    pictures = [each for each in seen if each.dtype == np.uint8 and each.ndim > 2]
    numbers = [each for each in seen if each.dtype != np.uint8 or each.ndim <= 2]
    return {
        "observations": sketch(each for each in numbers if each.dtype.kind in "biuf"),
        "pictures": sketch(pictures, _RENDERING),
        "rewards": sketch(rewards),
        "episode ends": fingerprints.hashed(map(np.ndarray.tolist, ends)),
    }


class Fingerprint:
    """That of one launch, beside that of the run in `folder` if there is something to continue.

    Make it before the trainer, so that no other copy of an environment is open.
    """

    def __init__(self, config: TrainConfig, folder: Path | None) -> None:
        self._folder, self._before = folder, _of_run(folder)
        self._stamp = _stamp(config)
        self._envs, self._changes = _environments(config, self._before)

    def checked(self, stored: Settings, data: Record) -> Record:
        """What to add to the `stored` config, given the data's fingerprint. Raises on a change."""
        found = [*self._changes, *_data_changes(self._before, data)]
        if self._folder and found:
            found += _other_arguments(read_agent_config(self._folder), stored, ())
            raise _changed(self._folder, found)
        kept = {name: value for name, value in data.items() if name != FORMER}
        for known in kept, self._before.get("data"):
            if self._stamp and known:
                with contextlib.suppress(OSError):  # Without the note, the data is read again.
                    files.write_json(_note(self._stamp, known), None)
        return {"envs": self._envs, "data": kept}


def is_current(config: TrainConfig, folder: Path) -> bool:
    """Whether a finished run is known to be from these very files, without reading them.

    Raises if its environment has changed. It needs no environment or data that is absent here.
    """
    before = _of_run(folder)
    if found := _environment_changes(config, before, read_agent_config(folder), ()):
        raise _changed(folder, found)
    stamp = _stamp(config)
    return not (stamp and before.get("data")) or _note(stamp, before["data"]).exists()


def check_environment(saved: SavedPolicy, changed: Collection[str]) -> None:
    """Raise unless it is the one that a policy was trained in, or the user has asked for another.

    `changed` names the settings that the user has given.
    """
    if {name.partition(".")[0] for name in changed} & _OF_THE_ENVIRONMENT:
        return
    record = find_policy(saved.folder)[1]
    skip = [f"{RESOLVED}.attributes"]  # They may be such as a port.
    if found := _environment_changes(saved.config, _of_policy(record), record["config"], skip):
        raise InputError(
            f"{found[0]}. To score the policy there all the same, name the environment with --env, "
            "or in Python env=."
        )


def check_data(saved: SavedPolicy, data: Record) -> None:
    """Raise unless `data` is the fingerprint of what a policy was trained and tested on."""
    if found := _data_changes(_of_policy(find_policy(saved.folder)[1]), data):
        raise InputError(f"{found[0]}. Put it back, or what was held out cannot be identified.")


def _environments(config: TrainConfig, before: Record) -> tuple[list[Record], list[str]]:
    """The behaviour of each environment that `config` names, and a phrase for each that changed.

    Only what an environment repeats counts, so one that is not repeatable has an empty record.
    """
    workers = config.workers if isinstance(config, RLConfig) else 0
    if isinstance(config, RLConfig) and config.env:
        has_two = config.eval_env or config.eval_env_kwargs
        makers = [maker_for(config), *([evaluation_maker(config)] if has_two else [])]
    else:
        named, arguments = getattr(config, "env", None) or (), getattr(config, "env_kwargs", {})
        names = [named] if isinstance(named, str) else [*named]
        makers = [EnvMaker(name, arguments, getattr(config, "wrappers", ())) for name in names]
    if len(earlier := before.get("envs", ())) != len(makers):
        return [_repeated(maker, workers, _probe(maker, workers)) for maker in makers], []
    found = []
    for maker, then in zip(makers, earlier, strict=True):
        differs = then and changes(then, now := _probe(maker, workers))
        if differs and (what := changes(then, _repeated(maker, workers, now))):
            found.append(f"{maker.source} {_CHANGED}: it gives other {' and '.join(what)}")
    return earlier, found


def _repeated(maker: EnvMaker, workers: int, first: Record) -> Record:
    second = first and _probe(maker, workers)
    return first if second and not changes(first, second) else {}


def _probe(maker: EnvMaker, workers: int) -> Record:
    """Empty if the environment fails, which whatever goes on to use it will report."""
    with preserve_rng(), warnings.catch_warnings(action="ignore"):
        seed_all(0)  # Some environments draw from the global generators.
        with contextlib.suppress(InputError, RunError), Envs(maker, workers=workers) as envs:
            return behaviour(envs)
    return {}


def _environment_changes(
    config: TrainConfig, before: Record, stored: Settings, skip: Collection[str]
) -> list[str]:
    """First what it is made with, which a few steps may not show, such as a time limit."""
    if RESOLVED in stored and isinstance(config, RLConfig):
        try:
            now = inspect_env(maker_for(config), config).arguments
        except (InputError, RunError):
            if isinstance(config.env, Reference):
                raise
            return []
        if found := _other_arguments(stored, {RESOLVED: now}, skip):
            return [f"{config.env} {_CHANGED}: {'; '.join(found)}"]
    return _environments(config, before)[1] if before.get("envs") else []


def _other_arguments(before: Settings, now: Settings, skip: Collection[str]) -> list[str]:
    if not (RESOLVED in before and RESOLVED in now):
        return []
    found = differences({RESOLVED: before[RESOLVED]}, {RESOLVED: now[RESOLVED]}, skip)
    return [change for change in found if f'was "{REDACTED}/' not in change]  # An unknown path.


def _changed(folder: Path, found: list[str]) -> InputError:
    return InputError(
        f"{'; '.join(found)}. Restore that for the run in {folder}, or start a new run in another "
        "folder (--fresh picks one)."
    )


def _data_changes(before: Record, now: Record) -> list[str]:
    what = ["content" if name == FORMER else name for name in changes(before.get("data", {}), now)]
    return [f"The data {_CHANGED}, in its {', '.join(what)}"] if what else []


def _of_run(folder: Path | None) -> Record:
    if not (folder and (checkpoint_steps(folder) or (folder / "summary.json").exists())):
        return {}
    if FINGERPRINT in (config := read_agent_config(folder)):
        return _well_formed(config[FINGERPRINT])
    with contextlib.suppress(InputError):
        return _of_policy(find_policy(folder)[1])
    return {}


def _of_policy(record: Record) -> Record:
    if FINGERPRINT in record["config"]:
        return _well_formed(record["config"][FINGERPRINT])
    return {"data": {FORMER: record["spec"][FORMER]}} if FORMER in record["spec"] else {}


def _well_formed(stored: object) -> Record:
    match stored:
        case {"envs": [*envs], "data": dict(data)} if all(isinstance(e, dict) for e in envs):
            return {"envs": envs, "data": data}
    raise InputError(f"The stored {FINGERPRINT} is not as deadreckon writes it.")


def _stamp(config: TrainConfig) -> str | None:
    """Of the run's data files, if any is here."""
    values = (value for name, value in marked(config, LOCATION).items() if name != "pretrained")
    paths = [Path(path) for path in nested.leaves([*values])]
    return fingerprints.stamp(paths) if any(path.exists() for path in paths) else None


def _note(stamp: str, data: Record) -> Path:
    """It exists once files with this stamp have been found to hold this data."""
    return files.cache_folder("fingerprints") / fingerprints.hashed([stamp, data])
