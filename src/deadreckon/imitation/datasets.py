"""Getting demonstrations, and fitting them to an environment."""

import contextlib
import dataclasses
import functools
import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import filelock
import gymnasium as gym
import numpy as np

from deadreckon import files, fingerprints, stats
from deadreckon.compat import demonstrations
from deadreckon.data import demos
from deadreckon.data.demos import Episode, Field, video
from deadreckon.data.demos.cameras import picture_shape, standardised
from deadreckon.data.demos.episodes import listing
from deadreckon.data.demos.views import Blank, in_memory
from deadreckon.envs import spaces
from deadreckon.envs.experts import expert_of, named_fields, record
from deadreckon.envs.making import EnvMaker, make_env, maker_of
from deadreckon.errors import InputError, require
from deadreckon.runtime.nested import Nested
from deadreckon.types import Record

_CACHED = "MetaWorld/", "BabyAI/", "robosuite/"  # Slow to record, and never edited by the user.
_CLIPPED = 0.1  # The share of actions that may miss their bounds by more than those are wide.
_LARGE = 16_384  # Bytes a step, beyond which a field is sampled like a camera: depth, or points.
_log = logging.getLogger("deadreckon")


@dataclasses.dataclass(frozen=True)
class Splits:
    train: Sequence[Episode]
    validation: Sequence[Episode]
    test: Sequence[Episode]

    @property
    def episodes(self) -> list[Episode]:
        return [*self.train, *self.validation, *self.test]


def recorded(episode: Episode, field: str) -> bool:
    return field in episode.columns and not isinstance(episode.columns[field], Blank)


def expert_demonstrations(source: str | EnvMaker, count: int) -> Sequence[Episode]:
    """What an environment's scripted expert does, from the same starts on every call."""
    maker = maker_of(source)
    name = str(maker.source)
    if maker.kwargs or maker.wrappers or not name.startswith(_CACHED):
        with make_env(maker) as env:
            episodes = record(env, expert_of(env, name), count, seed=0)
            fps = env.metadata.get("render_fps")
            held = [in_memory(name, f"demo_{n}", each, fps) for n, each in enumerate(episodes)]
            return standardised(held)
    require("h5py", "data")
    path = files.cache_folder("demonstrations") / f"{files.safe_name(name)}-{count}.hdf5"
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        with contextlib.suppress(InputError):  # It is absent or damaged, and can be made again.
            return demos.read(path)
        with make_env(name) as env:
            _log.warning("Collecting %d demonstrations of %s into %s.", count, name, path.parent)
            episodes = record(env, expert_of(env, name), count, seed=0)
            demos.write(path, episodes, env=name, overwrite=True)
        return demos.read(path)


def read_all(paths: Iterable[str]) -> list[Episode]:
    """Each episode only once, however many paths lead to it: a copy could land in the test set."""
    episodes = [episode for path in paths for episode in demos.read(path)]
    kept = without(episodes, ())
    if repeats := len(episodes) - len(kept):
        _log.warning("%d episodes are named more than once. Each is used once.", repeats)
    return kept


def without(episodes: Iterable[Episode], others: Iterable[Episode]) -> list[Episode]:
    """The distinct `episodes` that are not among `others`, going by their files and names."""
    resolved = functools.cache(Path.resolve)
    kept: dict[tuple[Path, str], Episode] = {}
    for episode in episodes:
        kept.setdefault((resolved(episode.source), episode.name), episode)
    for episode in others:
        kept.pop((resolved(episode.source), episode.name), None)
    return list(kept.values())


def fingerprint(splits: Iterable[Splits], inputs: Iterable[str], *, from_files: bool) -> Record:
    """Of which episodes each split has, and of their actions and `inputs`.

    Every number counts, but only three pictures of each camera in an episode, and a sample of each
    video file's bytes. What is not `from_files` is recorded anew by an expert, so its numbers may
    round differently, and its pictures come from another renderer.
    """
    parts = [part for each in splits for part in (each.train, each.validation, each.test)]
    episodes, sampled = [*itertools.chain(*parts)], functools.cache(fingerprints.sampled)

    def values(name: str) -> Iterator[np.ndarray]:
        for episode in (each for each in episodes if recorded(each, name)):
            column = episode.columns[name]
            if column.file.suffix.lower() in video.SUFFIXES:
                yield np.frombuffer(sampled(column.file).encode(), np.uint8)
            elif not (column.field.is_image or column.field.bytes > _LARGE):
                yield from episode.blocks(name)
            elif from_files:
                yield episode.read(name, [0, len(episode) // 2, -1])

    def outline(episode: Episode) -> object:
        texts = ((0, episode.instruction), *episode.later_instructions)
        return json.dumps([episode.name, int(episode.length), texts], default=int)

    summarise = fingerprints.hashed if from_files else fingerprints.sketch
    return {
        "episodes": fingerprints.hashed([*map(outline, part)] for part in parts),
        **{f"values of {name!r}": summarise(values(name)) for name in ["action", *inputs]},
        fingerprints.FORMER: demonstrations.digest(parts),
    }


def error_interval(errors: Sequence[float]) -> tuple[float, float] | None:
    """Student's interval for the mean error on held-out episodes, which cannot be negative."""
    if len(errors) < 2:
        return None
    low, high = stats.mean_interval(errors)
    return max(0.0, low), high


def complete(episodes: Sequence[Episode], fields: Sequence[str]) -> list[Episode]:
    """The episodes that have every one of `fields`. The others are named in the log."""
    for name in fields:
        lacking = [episode for episode in episodes if name not in episode.columns]
        if len(lacking) == len(episodes):
            raise InputError(f"No usable episode of {episodes[0].source} has the field {name!r}.")
        if lacking:
            counts = len(lacking), len(episodes)
            which = listing([f"{each.name} of {each.source}" for each in lacking], most=3)
            _log.warning("Leaving out %d of %d episodes, which lack %r: %s.", *counts, name, which)
        episodes = [episode for episode in episodes if name in episode.columns]
    return list(episodes)


def spaces_for(
    inputs: Mapping[str, Field], action: Field, envs: Mapping[str, gym.Env]
) -> tuple[gym.Space, gym.Space]:
    """The observation and action spaces of `envs`, which must fit the data, or else the data's."""
    if not envs:
        boxes: dict[str, gym.Space] = {name: box_of(field) for name, field in inputs.items()}
        return boxes["state"] if [*boxes] == ["state"] else gym.spaces.Dict(boxes), box_of(action)
    first = next(iter(envs.values()))
    for name, env in envs.items():
        check_env(name, env, inputs, action)
        if (space := env.action_space) != (usual := first.action_space):
            raise InputError(f"{name} takes actions from {space}, and the first task from {usual}.")
    return first.observation_space, first.action_space


def checked_actions(
    episodes: Sequence[Episode], action: Field, space: gym.Space | None
) -> gym.Space:
    """An environment's action `space`, if the episodes keep to it. Without one, the data's."""
    is_choice = np.dtype(action.dtype).kind in "biu" and action.shape in ((), (1,))
    if space is None and is_choice:
        taken = np.concatenate([each.read("action").astype(int).ravel() for each in episodes])
        low, high = taken.min(initial=0), taken.max(initial=0)
        return gym.spaces.Discrete(high - low + 1, start=low)
    if isinstance(space, gym.spaces.Discrete):
        for episode in episodes:
            if not np.isin(episode.read("action"), space.start + np.arange(space.n)).all():
                raise InputError(f"{episode} has an 'action' outside the environment's {space}.")
    if isinstance(space, gym.spaces.Box):
        _warn_of_clipping(episodes, space)
    return box_of(action) if space is None else space


def _warn_of_clipping(episodes: Sequence[Episode], space: gym.spaces.Box) -> None:
    """A controller often overshoots its bounds, so only a wide and common miss counts."""
    taken = np.concatenate([each.read("action") for each in episodes]).astype(float)
    is_far = abs(taken - taken.clip(space.low, space.high)) > space.high.astype(float) - space.low
    if (share := is_far.reshape(len(taken), -1).any(1).mean()) > _CLIPPED:
        message = "%.0f%% of the actions lie far outside the environment's %s. Check their units."
        _log.warning(message, 100 * share, space)


def box_of(field: Field) -> gym.spaces.Box:
    if field.dtype == "uint8":
        return gym.spaces.Box(0, 255, field.shape, np.uint8)
    return gym.spaces.Box(-np.inf, np.inf, field.shape)


def matched(observation: Nested, inputs: Mapping[str, Field]) -> dict[str, np.ndarray]:
    """An environment's observation under the data's names. A lone array fits a lone input."""
    offered = named_fields(observation)
    if len(inputs) == 1 and list(offered) == ["state"]:
        return dict.fromkeys(inputs, offered["state"])
    if lacking := [name for name in inputs if name not in offered]:
        raise InputError(
            f"The demonstrations have {lacking}, and the environment's observations have only "
            f"{list(offered)}. Choose fields that both have, with --inputs, or see --rename."
        )
    return {name: offered[name] for name in inputs}


def check_env(name: str, env: gym.Env, inputs: Mapping[str, Field], action: Field) -> None:
    """Raise unless a policy for these fields can act in `env`. Cameras may differ in size."""
    space = env.action_space
    continuous = isinstance(space, gym.spaces.Box) and space.shape == action.shape
    discrete = isinstance(space, gym.spaces.Discrete) and action.shape in ((), (1,))
    if not (continuous or discrete):
        raise InputError(f"{name} takes actions from {space}, and the data's have {action.shape}.")
    spaces.describe(env.observation_space)
    for key, value in matched(
        spaces.as_array_space(env.observation_space).sample(), inputs
    ).items():
        offered, wanted = np.shape(value), inputs[key]
        if offered != wanted.shape and not (picture_shape(offered) and wanted.is_image):
            raise InputError(
                f"{name} gives {key!r} of shape {offered}, and the data {wanted.shape}."
            )
