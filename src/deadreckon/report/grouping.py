"""Which runs may be averaged: those of one environment whose settings differ in the seed alone."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from deadreckon.config.imitation import FROM_DATA
from deadreckon.config.settings import DERIVED, RESOLVED
from deadreckon.errors import unknown
from deadreckon.report.runs import StoredRun, in_natural_order
from deadreckon.run.config import is_among
from deadreckon.types import Json, Settings
from deadreckon.wording import label

_ENVIRONMENT = re.compile(
    r"(^|\.)(env|environment|task|game|suite|domain|data|dataset)([._](id|name|path))?$"
)
_REGISTERED = re.compile(r"-v\d+$")
FOLDER = "(folder)"  # The setting that stands for whatever else tells runs apart.
_NAMES_IN_A_LABEL = 3
_CLASS = f"{RESOLVED}.class"
_MADE_WITH = _CLASS, *(f"{RESOLVED}.{part}" for part in ("kwargs", "attributes", "wrappers"))
_OPTIONAL = {
    *("env_kwargs", "wrappers", "eval_env", "eval_env_kwargs"),
    *("encoder", "learner", "pretrained", "model.factory", "preset", "kept"),
    *("data", "select", "weight"),
}


@dataclass(frozen=True, eq=False)
class Group:
    """The seeds of one setting, on one environment."""

    environment: str
    label: str  # The same for this setting on other environments.
    settings: Settings  # Without the seed, the environment and what is ignored.
    runs: list[StoredRun]


def group_runs(
    runs: Sequence[StoredRun], ignore: Collection[str], free: Mapping[str | None, Collection[str]]
) -> list[Group]:
    """Settings in `ignore` separate no runs, nor do those that `free` lists for a run's agent.

    What `free` lists for None holds for every agent that it does not name.
    """
    known = {key for run in runs for key in run.settings}
    for name in ignore:
        if not any(is_among(key, [name]) for key in known):
            raise unknown("setting", name, sorted(known))
    alike: dict[tuple[str, str], list[StoredRun]] = defaultdict(list)
    for run, environment in _environments(runs, ignore).items():
        skip = [*ignore, *(free.get(run.agent, free.get(None, ())) if run.agent else ())]
        alike[environment, _canonical(_settings(run, skip))].append(run)
    parts = []
    for (environment, text), equal in alike.items():
        settings = json.loads(text)
        for folder, some in _by_folder(equal, ignore).items():
            parts.append((environment, settings | ({FOLDER: folder} if folder else {}), some))
    names = _distinguishing_names([(environment, settings) for environment, settings, _ in parts])
    parts.sort(key=lambda part: (in_natural_order(part[0]), _rank(part[1], names)))
    return [
        Group(environment, _label(settings, names), settings, seeds)
        for environment, settings, seeds in parts
    ]


def _environments(runs: Sequence[StoredRun], ignore: Collection[str]) -> dict[StoredRun, str]:
    """Each run's by name. A lambda's or a class's is followed by what tells its namesakes apart."""
    names = {run: _named_environment(run, ignore) for run in runs}
    namesakes: dict[tuple[str, str], dict[StoredRun, Settings]] = defaultdict(dict)
    for run, name in names.items():
        made = _among(run, _MADE_WITH, ignore)
        made = {k: v for k, v in made.items() if not (k.endswith("seed") and v == run.seed)}
        if run.agent and made and not _REGISTERED.search(name):
            namesakes[name, _canonical(_among(run, ["env_kwargs", "wrappers"], ()))][run] = made
    for made_with in namesakes.values():
        by_class: dict[Json, list[Settings]] = defaultdict(list)
        for own in made_with.values():
            by_class[own.get(_CLASS)].append(own)
        telling = {kind: differing(alike) for kind, alike in by_class.items()}
        for run, own in made_with.items():
            kind = own.get(_CLASS)
            words = [str(kind)] if len(by_class) > 1 else []
            words += [f"{k.rpartition('.')[2]}={label(own[k])}" for k in telling[kind] if k in own]
            if words := [*dict.fromkeys(words)]:  # An argument may also be an attribute.
                names[run] += f" ({', '.join(words)})"
    return names


def _among(run: StoredRun, names: Collection[str], ignore: Collection[str]) -> Settings:
    kept = (key for key in run.settings if is_among(key, names) and not is_among(key, ignore))
    return {key: run.settings[key] for key in kept if run.settings[key] not in (None, [], {})}


def _named_environment(run: StoredRun, ignore: Collection[str]) -> str:
    """The values of settings such as env, env_id, task.name and data. Empty if there are none."""
    kept = (key for key in sorted(run.settings) if not is_among(key, ignore))
    named = {key: name for key in kept if (name := _environment_name(run, key))}
    if run.agent and len(named) > 1 and not named.get("suite", "").startswith("libero_"):
        named.pop("suite", None)  # For our agents, data or an env takes the default suite's place.
    return " / ".join(named.values())


def differing(settings: Sequence[Settings]) -> list[str]:
    """The names whose values are not the same in all of `settings`."""
    names = dict.fromkeys(name for one in settings for name in one)
    return [name for name in names if len({_picked(one, [name]) for one in settings}) > 1]


def _environment_name(run: StoredRun, key: str) -> str | None:
    """The text of a setting that names the environment, or lists data sets."""
    if is_among(key, ["env_kwargs", *DERIVED]) or not _ENVIRONMENT.search(key):
        return None
    if run.agent and key == "data" and run.settings.get("env") not in (None, [], FROM_DATA):
        return None  # The score is the environment's, so runs on other data are rivals.
    items = value if isinstance(value := run.settings[key], list) else [value]
    return " + ".join(map(str, items)) if all(isinstance(item, str) for item in items) else None


def _canonical(value: Settings) -> str:
    return json.dumps(value, sort_keys=True)


def _picked(settings: Settings, names: Iterable[str]) -> str:
    return _canonical({name: settings[name] for name in names if name in settings})


def _settings(run: StoredRun, skip: Collection[str]) -> Settings:
    def is_seed(key: str, value: Json) -> bool:
        is_nested = key.endswith(".seed") and not (run.agent and is_among(key, ["env_kwargs"]))
        return key == "seed" or (is_nested and run.seed in (None, value))

    def says_nothing(key: str, value: Json) -> bool:
        # The driver derives some entries from the other settings and the installed packages.
        is_unused = key in _OPTIONAL and value in (None, [], {})
        return bool(run.agent) and (is_unused or is_among(key, DERIVED))

    def is_whole(value: Json) -> bool:  # One config's 1.0 is another's 1.
        return isinstance(value, float) and value.is_integer() and abs(value) < 1e15

    return {
        key: int(value) if is_whole(value) else value
        for key, value in run.settings.items()
        if not (is_seed(key, value) or _environment_name(run, key) or is_among(key, skip))
        and not says_nothing(key, value)
    }


def _by_folder(runs: list[StoredRun], ignore: Collection[str]) -> dict[str, list[StoredRun]]:
    """Split runs with equal settings by their folders, where they are not seeds of one thing.

    A seed that occurs twice is a copy, or was run with other code. Runs that stored no settings
    could be anything.
    """

    def are_distinct(some: list[StoredRun]) -> bool:
        draws = [
            (
                run.seed,
                _picked(run.settings, (key for key in run.settings if is_among(key, ignore))),
            )
            for run in some
            if run.seed is not None
        ]
        return len(set(draws)) == len(draws)

    if runs[0].settings.keys() - {"seed"} and are_distinct(runs):
        return {"": runs}
    stems: dict[str, list[StoredRun]] = defaultdict(list)
    for run in runs:
        number = r"\d+" if run.seed is None else run.seed
        word = r"[-_/]?seed[-_=]?" + ("" if run.seed is None else r"|[-_/]s?|^")
        stems[re.sub(f"({word}){number}$", "", run.name)].append(run)
    split: dict[str, list[StoredRun]] = {}
    for stem, some in stems.items():
        split |= {stem: some} if are_distinct(some) else {run.name: [run] for run in some}
    return split


def _distinguishing_names(parts: list[tuple[str, Settings]]) -> dict[str, list[str]]:
    """For each agent, the names that tell its settings apart within an environment."""
    rivals: dict[str, dict[str, list[Settings]]] = defaultdict(lambda: defaultdict(list))
    for environment, settings in parts:
        rivals[_agent(settings)][environment].append(settings)
    distinguishing = {}
    for agent, by_environment in rivals.items():
        sets = list(by_environment.values())
        names = sorted({name for one in sets for name in differing(one)})
        # Of many, keep only enough to tell the settings apart, and prefer the short ones.
        lengths = {n: max(len(_picked(one, [n])) for some in sets for one in some) for n in names}
        for name in sorted(names, key=lengths.__getitem__, reverse=True):
            rest = [other for other in names if other != name]
            if len(names) > _NAMES_IN_A_LABEL and all(
                len({_picked(one, rest) for one in some}) == len(some) for some in sets
            ):
                names = rest
        distinguishing[agent] = names
    return distinguishing


def _agent(settings: Settings) -> str:
    return label(settings.get("agent", ""), limit=10**6)


def _label(settings: Settings, names: Mapping[str, list[str]]) -> str:
    agent = _agent(settings)
    words = [
        settings[name] if name == FOLDER else f"{name}={label(settings[name], limit=10**6)}"
        for name in names[agent]
        if name in settings
    ]
    if agent and (len(names) > 1 or not words):
        words.insert(0, agent)
    if words:
        return ", ".join(words)
    # What is left is a user's own loop that has none of the settings which tell runs apart.
    if lacking := [name for name in names[agent] if name != FOLDER]:
        return f"without {', '.join(lacking)}"
    return "own loop" if len(names) > 1 or names[agent] else "all runs"


def _rank(settings: Settings, names: Mapping[str, list[str]]) -> list[tuple[int, object]]:
    values = [_agent(settings), *(settings.get(name, "") for name in names[_agent(settings)])]
    return [
        (0, value) if isinstance(value, int | float) else (1, in_natural_order(str(value)))
        for value in values
    ]
