"""The episodes of a run: read, brought to one form, cleaned, and split."""

import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from deadreckon import fingerprints
from deadreckon.compat import demonstrations as former
from deadreckon.config.imitation import FROM_DATA, ImitationConfig
from deadreckon.data import demos
from deadreckon.data.demos import Episode, Field, cleaning, joints, splits, video
from deadreckon.data.demos.channels import is_pictorial
from deadreckon.data.demos.normalising import needs_doubles
from deadreckon.data.demos.recorded_env import recorded_env
from deadreckon.data.demos.views import recorded
from deadreckon.envs.making import EnvMaker
from deadreckon.errors import InputError
from deadreckon.imitation.flags import flag_names, selected
from deadreckon.imitation.inputs import choose_inputs
from deadreckon.runtime.seeds import generator
from deadreckon.types import Record, Spec
from deadreckon.wording import some

_LARGE = 16_384  # Bytes a step, beyond which a field is sampled like a camera: depth, or points.
_MOST_JOINTS = 256


@dataclasses.dataclass(frozen=True)
class Task:
    """Episodes, and where a policy that learned from them is scored. Only lifelong has several."""

    name: str
    env: EnvMaker | None
    train: Sequence[Episode] = ()
    validation: Sequence[Episode] = ()
    test: Sequence[Episode] = ()

    @property
    def episodes(self) -> list[Episode]:
        return [*self.train, *self.validation, *self.test]

    def scored(self, split: str) -> tuple[Sequence[Episode], str]:
        """The episodes that stand for a split, and the word for them."""
        held_out = getattr(self, split)
        return (held_out, "unseen ") if held_out else (self.train, "training ")


@dataclasses.dataclass
class Corpus:
    """Every episode has every input. `add_task` splits them."""

    config: ImitationConfig
    episodes: list[Episode]
    inputs: dict[str, Field]
    action: Field | None  # None if there is only video.
    renames: list[str]
    digests: Mapping[tuple[Path, str], str]  # Of each episode as it was read, if from --data.
    seen: Collection[str]  # The digests of those that a pretrained policy has learned from.
    tasks: list[Task] = dataclasses.field(default_factory=list)
    split_notes: list[str] = dataclasses.field(default_factory=list)  # For a run to print.

    @property
    def train(self) -> list[Episode]:
        return [episode for task in self.tasks for episode in task.train]

    def digest(self, episode: Episode) -> str:
        return self.digests.get((episode.source, episode.name), f"{id(episode)}")

    def require_actions(self) -> None:
        if self.action is None:
            raise InputError(f"No episode of {self.config.data[0]} has the field 'action'.")

    def add_task(
        self,
        name: str,
        env: EnvMaker | None,
        episodes: Sequence[Episode],
        *,
        always_hold_out: bool = False,
        shuffled: bool = False,
    ) -> None:
        """With an environment to score in, only the episodes that the data says are held out."""
        config, parts = self.config, [[*episodes], [], []]
        rates = sorted({round(episode.fps) for episode in episodes if episode.fps})
        if len(rates) > 1 and not former.is_unchecked(config):
            raise InputError(
                f"The demonstrations were recorded at {rates} steps a second, and a chunk of "
                "actions can have only one rate."
            )
        if config.holdout and (always_hold_out or not env):
            parts = self._divided(episodes)
        elif config.holdout:
            parts[0] = splits.by_own_splits(episodes)[0]
        # The split comes first, so that a run on fewer demonstrations has the same test.
        order = generator(config.seed, "episodes").permutation(len(parts[0]))
        kept = order[: config.demonstrations]
        parts[0] = [parts[0][number] for number in (kept if shuffled else np.sort(kept))]
        self.tasks.append(Task(name, env, *parts))
        held = [f"{len(p)} ({some([e.name for e in p])})" if p else 0 for p in parts[1:]]
        self.split_notes.append(
            f"{name}: {len(parts[0])} of {len(episodes)} episodes train, {held[0]} validate, and "
            f"{held[1]} test."
        )

    def _divided(self, episodes: Sequence[Episode]) -> list[list[Episode]]:
        """A copy of an earlier task's episode goes to the part that has that one."""
        config, seen = self.config, {*self.seen, *map(self.digest, self.train)}
        validation, test = (
            {self.digest(each) for task in self.tasks for each in getattr(task, part)}
            for part in ("validation", "test")
        )
        taken = validation | test
        others = [each for each in episodes if self.digest(each) not in taken]
        parts = splits.divide(others, config.shares, config.seed, self.digest, seen)
        for part, held_out in zip(parts[1:], (validation, test), strict=True):
            part += [each for each in episodes if self.digest(each) in held_out]
        return parts

    def instruct_by_task(self) -> None:
        """Give its task's name to each episode that has no instruction."""
        for number, task in enumerate(self.tasks):
            parts = task.train, task.validation, task.test
            named = ([instructed(each, task.name) for each in part] for part in parts)
            self.tasks[number] = Task(task.name, task.env, *named)

    @functools.cached_property
    def fingerprint(self) -> Record:
        """Of which episodes each split has, and of their actions and inputs.

        Every number counts, but only three pictures of each camera in an episode, and a sample of
        each video file's bytes. What an expert records anew may round differently, and its
        pictures may come from another renderer.
        """
        parts = [part for each in self.tasks for part in (each.train, each.validation, each.test)]
        sampled, from_files = functools.cache(fingerprints.sampled), bool(self.config.data)

        def values(name: str) -> Iterator[np.ndarray]:
            for episode in (each for each in itertools.chain(*parts) if recorded(each, name)):
                column = episode.columns[name]
                if column.file.suffix.lower() in video.SUFFIXES:
                    yield np.frombuffer(sampled(column.file).encode(), np.uint8)
                elif not (column.field.is_image or column.field.bytes > _LARGE):
                    yield from episode.blocks(name)
                elif from_files:
                    yield episode.first_middle_last(name)

        def outline(episode: Episode) -> object:
            texts = ((0, episode.instruction), *episode.later_instructions)
            return json.dumps([episode.name, int(episode.length), texts], default=int)

        summarise = fingerprints.hashed if from_files else fingerprints.sketch
        names = ["action", *self.inputs, *flag_names(self.config)]
        return {
            "episodes": fingerprints.hashed([*map(outline, part)] for part in parts),
            **{f"values of {n!r}": summarise(values(n)) for n in names},
            fingerprints.FORMER: former.digest(parts),
        }


def load_corpus(
    config: ImitationConfig,
    episodes: Sequence[Episode],
    maker: EnvMaker | None = None,
    earlier: Spec | None = None,
    *,
    for_earlier: bool = False,
) -> Corpus:
    """Fit `episodes` to the environment, if there is one, and to each other.

    Args:
        earlier: The spec of a trained policy, whose order and units of joints they are given.
        for_earlier: Give them that policy's own inputs too.
    """
    episodes, earlier = former.as_known(config, episodes), earlier or {}
    is_checked = config.data and not former.is_unchecked(config)
    digests = {(e.source, e.name): splits.digest(e) for e in episodes} if is_checked else {}
    with maker.make() if maker else contextlib.nullcontext() as env:
        episodes, names, renames = choose_inputs(config, episodes, env, earlier, for_earlier)
    if config.select and not (episodes := [e for e in episodes if selected(config, e).any()]):
        raise InputError(f"No training step is left by the flags {[*config.select]}.")
    acts = ["action"] * (episodes[0].has_actions)
    demos.Demonstrations("", episodes).check([*names, *acts])
    # Windows refuses fields whose shapes differ. A camera's may.
    cameras = {n: f for n in names if is_pictorial(n, f := episodes[0].columns[n].field)}
    numbers = {name: (0,) for name in [*names, *acts] if name not in cameras}
    fields = demos.Windows(episodes, numbers, memory=0).fields if numbers else {}
    if config.data and config.clean:
        episodes = _cleaned(config, episodes, fields, [*cameras], earlier, for_earlier)
    inputs = {name: (fields | cameras)[name] for name in names}
    for name in (name for name in names if name in fields and not former.is_unchecked(config)):
        if needs_doubles(episodes, name):
            inputs[name] = inputs[name]._replace(dtype="float64")
    seen = {*earlier.get("trained_on", ())}
    return Corpus(config, episodes, inputs, fields.get("action"), renames, digests, seen)


def instructed(episode: Episode, text: str) -> Episode:
    has_one = (episode.instruction or "").strip()
    return episode if has_one else dataclasses.replace(episode, instruction=text)


def vectors_among(fields: Mapping[str, Field]) -> list[str]:
    """Those that may hold readings of joints."""
    return [name for name, field in fields.items() if _is_vector(name, field)]


def _is_vector(name: str, field: Field) -> bool:
    if field.dtype in ("bool", "uint8") or (name == "action" and is_choice(field)):
        return False
    return len(field.shape) == 1 and field.shape[0] <= _MOST_JOINTS


def is_choice(action: Field) -> bool:
    return np.dtype(action.dtype).kind in "biu" and action.shape in ((), (1,))


def _cleaned(
    config: ImitationConfig,
    episodes: list[Episode],
    fields: Mapping[str, Field],
    cameras: Sequence[str],
    policy: Spec,
    must_fit: bool,
) -> list[Episode]:
    vectors = vectors_among(fields)
    state = [name for name in fields if name != "action" and fields[name].bytes <= _LARGE]
    shortens = "action" in vectors and not config.keeps_every_step
    if shortens and state:
        episodes = cleaning.without_padding(episodes, state)
    for name in vectors:
        ends = (policy.get("ranges") or {}).get(name, ())
        fits = np.shape(ends)[1:] == fields[name].shape
        names = policy["names"].get(name, ()) if fits else ()
        wanted = joints.Convention("the policy", names, np.array(ends)) if fits else None
        episodes = cleaning.without_sentinels(joints.in_order(episodes, name, names), name)
        try:
            episodes = joints.in_one_unit(episodes, name, wanted)
        except InputError:
            if must_fit:
                raise
            episodes = joints.in_one_unit(episodes, name)  # Fine-tuning can learn other units.
    return cleaning.without_pauses(episodes, state, cameras) if shortens else episodes


def maker_for(config: ImitationConfig) -> EnvMaker | None:
    name, kwargs = config.task, {}
    if name is None:
        return None
    if config.env_follows_data:
        if found := recorded_env(config.data):
            name, kwargs = found[0] if name == FROM_DATA else name, found[1]
        elif name == FROM_DATA:
            raise InputError(f"{config.data[0]} names no environment. Give its id with --env.")
    return EnvMaker(name, {**kwargs, **config.env_kwargs}, config.wrappers)
