"""A policy that fits a corpus and its environments: untrained, or going on from another."""

import logging
from collections.abc import Mapping, Sequence

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from deadreckon.compat import demonstrations as former
from deadreckon.data.demos import Episode, Field, Windows
from deadreckon.data.demos.channels import View, is_pictorial, views_of
from deadreckon.data.demos.joints import find_angles
from deadreckon.data.demos.views import recorded
from deadreckon.envs import spaces
from deadreckon.errors import InputError
from deadreckon.imitation import live, pretrained
from deadreckon.imitation.chunks import Chunks
from deadreckon.imitation.corpus import Corpus, is_choice, vectors_among
from deadreckon.imitation.examples import distinct_instructions
from deadreckon.imitation.fitting import first_step
from deadreckon.imitation.flags import flag_names
from deadreckon.imitation.keys import matched
from deadreckon.imitation.network import box_of, space_of
from deadreckon.imitation.policy import ChunkPolicy
from deadreckon.nn import instructions
from deadreckon.runtime import nested
from deadreckon.types import Record

_SAMPLE = 10_000  # Windows that the statistics of chunks are taken from.
_CLIPPED = 0.1  # The share of actions that may miss their bounds by more than those are wide.
_log = logging.getLogger("deadreckon")


def describe(
    corpus: Corpus, envs: Mapping[str, gym.Env], earlier: ChunkPolicy | None = None
) -> Record:
    """The spec of a policy for `corpus`. It warns if a first observation is unlike the data."""
    config, inputs, train = corpus.config, corpus.inputs, corpus.train
    action = corpus.action or Field((1,), "float32")  # Without actions, a placeholder.
    labelled = [episode for episode in train if episode.has_actions]
    starts = [first_step(name, env, inputs, action, config) for name, env in envs.items()]
    offered = [env.action_space for env in envs.values()]
    if len({*map(str, offered)}) > 1:
        raise InputError(f"The tasks' actions differ: {offered}.")
    every = [episode for task in corpus.tasks for episode in task.episodes]
    actions = _action_space(every if labelled else [], action, next(iter(envs.values()), None))
    # Only training's words count: any other would have weights that nothing has trained.
    known, texts = distinct_instructions(every), distinct_instructions(train)
    taught = distinct_instructions(labelled or train)
    if unchecked := former.is_unchecked(config):
        texts, taught = former.instructions(config, every, texts)
    before = earlier.spec["instructions"] if earlier else {}
    language = instructions.describe(config.language, texts, before, ordered=not unchecked)
    fields = inputs | ({"action": action} if labelled else {})
    shown = {name: [each for each in train if recorded(each, name)] for name in fields}
    views: dict[str, View] = {}
    for name, field in inputs.items():
        if unchecked:
            views |= {name: View(name)} if field.is_image else {}
        elif is_pictorial(name, field):
            views |= views_of(shown[name], name)
    vectors = vectors_among(fields) if config.data and config.clean else []
    angles = {name: find_angles(shown[name], name) for name in vectors}
    named = {n: next(filter(None, (e.names.get(n) for e in shown[n])), ()) for n in fields}
    learned = map(corpus.digest, labelled or train) if corpus.digests else ()
    # An environment that recorded its own demonstrations needs no comparing with them.
    first = matched(starts[0].observation, inputs) if starts and config.data else None
    upright = any(env.metadata.get("upright") for env in envs.values())
    rates = [*(each.fps for each in train), *(e.metadata.get("render_fps") for e in envs.values())]
    spec = {
        "observation_space": spaces.describe(space_of(inputs)),
        "action_space": spaces.describe(actions),
        "acts": bool(labelled),
        "inputs": {name: [list(field.shape), field.dtype] for name, field in inputs.items()},
        "asked": bool(config.inputs),
        "renames": corpus.renames,
        "flags": flag_names(config),
        "names": {name: [*joints] for name, joints in named.items() if joints},
        "fps": next(map(float, filter(None, rates)), None),
        "views": {name: [*view] for name, view in views.items()},
        "angles": {name: [*each] for name, each in angles.items() if each},
        "ranges": live.measure_ranges(train, fields),
        "upside_down": live.upside_down(train, inputs, first, upright),
        "profiles": live.profiles(train, [name for name in inputs if inputs[name].is_image]),
        "instructions": {**language, "known": known},
        "taught": taught,
        "trained_on": sorted({*corpus.seen, *learned}),
    }
    if earlier:
        pretrained.inherit(spec, earlier)
    return former.with_square_cameras(config, spec, every)


def fit(policy: ChunkPolicy, episodes: Sequence[Episode], earlier: ChunkPolicy | None) -> None:
    """Fit the statistics to these training episodes, and take over what `earlier` has learned."""
    episodes = [*map(policy.as_seen, episodes)]
    for name, normaliser in policy.state.items():
        shown = [each for each in episodes if recorded(each, name)]
        normaliser.fit(shown, name, policy.normalised_to)
    policy.instructions.fit(earlier.instructions if earlier else None)
    labelled = [episode for episode in episodes if episode.has_actions]
    if labelled and not policy.network.head.is_categorical:
        _fit_chunks(policy, labelled, pretrained.chunks_of(earlier, policy))
    former.refit_actions(policy, labelled)
    if earlier:
        pretrained.take_weights(earlier, policy)


def _action_space(episodes: Sequence[Episode], action: Field, env: gym.Env | None) -> gym.Space:
    """The environment's, if the episodes keep to it. Without one, the data's."""
    taken = (each.read("action").astype(float) for each in episodes if each.has_actions)
    if env is None:
        if not is_choice(action):
            return box_of(action)
        choices = np.concatenate([np.unique(each) for each in taken]).astype(int)
        low, high = choices.min(initial=0), choices.max(initial=0)
        return gym.spaces.Discrete(high - low + 1, start=low)
    if isinstance(space := env.action_space, gym.spaces.Discrete):
        if not all(np.isin(each, space.start + np.arange(space.n)).all() for each in taken):
            raise InputError(f"The data has an 'action' outside the environment's {space}.")
    elif isinstance(space, gym.spaces.Box) and episodes:
        # A controller often overshoots its bounds, so only a wide and common miss counts.
        width = space.high.astype(float) - space.low
        far = (abs(each - each.clip(space.low, space.high)) > width for each in taken)
        share = np.concatenate([each.reshape(len(each), -1).any(1) for each in far]).mean()
        if share > _CLIPPED:
            found = f"{share:.0%} of the actions lie far outside the environment's {space}"
            _log.warning("%s. Check their units.", found)
    return space


def _fit_chunks(policy: ChunkPolicy, episodes: Sequence[Episode], old: Chunks | None) -> None:
    chunks, config = policy.chunks, policy.config
    offsets = dict.fromkeys(policy.state, range(1)) | {"action": range(config.chunk_length)}
    windows = Windows(episodes, offsets)
    chosen = np.arange(0, len(windows), 1 + len(windows) // _SAMPLE)
    sample = nested.to_device(windows[chosen], "cpu")
    actions, state = sample.values["action"], policy.state_of(sample.values)[:, 0]
    followed = chunks.followed(actions, state)
    chunks.follows, chunks.targets = followed * config.relative, _targets(policy, followed)
    if old:  # What it has learned is in these terms, but for the actions that never moved.
        chunks.follows = old.follows.where(old.high > old.low, chunks.follows)
        chunks.targets = old.targets.where(old.targets.any(0), chunks.targets)

    def steps_of(episode: Episode) -> tuple[Tensor, Tensor]:
        values = nested.to_device({n: episode.read(n)[:, None] for n in offsets}, "cpu")
        return values["action"][:, 0], policy.state_of(values)[:, 0]

    chunks.fit_limits(map(steps_of, episodes))
    chunks.fit_scale(actions, state, sample.valid["action"] | former.is_unchecked(config))
    if old:
        pretrained.keep_scales(old, chunks)
    if count := int(chunks.follows.sum()):
        message = "%d of the action's %d numbers follow the state, and are learned relative to it."
        _log.warning(message, count, chunks.shape[1])


def _targets(policy: ChunkPolicy, followed: Tensor) -> Tensor:
    """A joint that hardly moved does not seem to follow. Its name or its neighbours show it."""
    targets, names, start = followed.clone(), policy.spec["names"], 0
    actions = names.get("action", ())
    for field in policy.state:
        size = policy.state[field].centre.numel()
        own = torch.zeros_like(followed)
        if actions and field in names:
            same_name = [[a == b for b in actions] for a in names[field]]
            own[start : start + size] = torch.tensor(same_name)
        if size == own.shape[1] and not own.any():
            own[start : start + size] = torch.eye(size)
        # Names alone do not do, since a velocity may be named as its joint is.
        if (own * followed).any() and (own * followed).sum() >= followed[:, own.any(0)].sum() / 2:
            targets = own.where(own.any(0), targets)
        start += size
    return targets
