"""Demonstrations or logs as transitions, in the terms of an agent's spaces."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

from deadreckon import fingerprints
from deadreckon.config.training import OfflineConfig, TransitionsConfig
from deadreckon.data.demos import Demonstrations, Episode, Field
from deadreckon.data.demos.endings import check_rewards, terminations
from deadreckon.data.demos.gathering import expert_demonstrations, read_all
from deadreckon.data.demos.labels import is_label
from deadreckon.envs import spaces
from deadreckon.envs.actions import DISCRETE, DiscreteActions
from deadreckon.envs.experts import named_fields
from deadreckon.errors import InputError
from deadreckon.replay.buffer import Recorded, Replay
from deadreckon.replay.source import ReplaySource
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.train.environment import maker_for
from deadreckon.types import Record, Spec
from deadreckon.wording import some

_RECORDED = 50
_OVERSHOOT, _STRAYS = 0.5, 0.05  # Of the bounds' width, and the share of steps beyond that.
_log = logging.getLogger("deadreckon")


def read_logs(config: TransitionsConfig) -> list[Episode]:
    """Without any `data`, what the environment's scripted expert does."""
    if not config.data:
        return [*expert_demonstrations(maker_for(config), _RECORDED)]
    episodes = read_all(config.data)
    for field, advice in ("action", ""), ("reward", " To imitate it, use bc or diffusion-policy."):
        if lacking := [each for each in episodes if field not in each.columns]:
            raise InputError(
                f"This agent needs {field}s, and {lacking[0].source} has none in {len(lacking)} "
                f"episodes ({some([each.name for each in lacking])}).{advice}"
            )
    if len(texts := {each.instruction for each in episodes} - {None}) > 1:
        message = "This agent does not read instructions (%s). Its observations must tell the task."
        _log.warning(message, some(sorted(map(repr, texts))))
    check_rewards(episodes, is_alone=isinstance(config, OfflineConfig) and not config.online)
    return episodes


def spec_from(episodes: Sequence[Episode]) -> Spec:
    """The spaces that the episodes show, for want of an environment."""
    fields, extras = Demonstrations("", episodes).fields, episodes[0].extras
    seen = {
        n: _space(episodes, n, f) for n, f in fields.items() if not (is_label(n) or n in extras)
    }
    for name, space in seen.items():
        if isinstance(space, gym.spaces.Discrete):
            message = "The policy takes only the values of %r that the data spans: %s. %s"
            _log.warning(message, name, space, "If there are more, name the environment in --env.")
    observations = seen["state"] if [*seen] == ["state"] else _nested(seen)
    actions = _space(episodes, "action", fields["action"])
    if "legal" in fields and isinstance(actions, gym.spaces.Discrete):
        actions = gym.spaces.Discrete(fields["legal"].shape[0], start=actions.start)
    return {
        "observation_space": spaces.describe(observations),
        "action_space": spaces.describe(actions),
        "players": 1,
        "from_data": True,
    } | ({"masked": True} if fields.keys() & {"legal", "action_mask"} else {})


def _nested(fields: dict[str, gym.Space]) -> gym.Space:
    """The inverse of `named_fields`."""
    if "" in fields:
        return fields[""]
    groups: dict[str, dict[str, gym.Space]] = {}
    for name, space in fields.items():
        group, _, rest = name.partition(".")
        groups.setdefault(group, {})[rest] = space
    if groups.keys() == {*(places := [*map(str, range(len(groups)))])}:
        return gym.spaces.Tuple([_nested(groups[place]) for place in places])
    return gym.spaces.Dict([(group, _nested(inner)) for group, inner in groups.items()])


def _space(episodes: Sequence[Episode], name: str, field: Field) -> gym.Space:
    is_whole = np.dtype(field.dtype).kind in "iu"
    if name != "action" and not (is_whole and not field.shape):
        kinds = {"uint8": (0, 255, np.uint8)}
        low, high, dtype = kinds.get(field.dtype, (-np.inf, np.inf, np.float32))
        return gym.spaces.Box(low, high, field.shape, dtype)
    values = np.concatenate([each.read(name) for each in episodes])
    values = np.concatenate([values, *([e.read_final(name)] for e in episodes if name in e.final)])
    if not is_whole:
        return gym.spaces.Box(values.min(0).astype(np.float32), values.max(0).astype(np.float32))
    low, high = values.min(0, initial=0).astype(int), values.max(0).astype(int)
    kind = gym.spaces.MultiDiscrete if field.shape else gym.spaces.Discrete
    return kind(high - low + 1, start=low)


class Logs:
    """`episodes` as a `source` for an agent with this `spec`, and their `fingerprint`.

    An episode that was cut off, and lacks its final observation, loses its last step.
    """

    def __init__(
        self, episodes: Sequence[Episode], spec: Spec, seed: int, device: torch.device
    ) -> None:
        self._observations, self._actions = spaces.spaces_of(spec)
        is_discrete = isinstance(self._actions, DISCRETE)
        self._choices = DiscreteActions(self._actions) if is_discrete else None
        self._is_masked, self._digests = "masked" in spec, list[str]()
        self._bounds = Bounds(self._actions)
        replay = Replay.of_episodes(self._read(episodes), sum(len(e) + 1 for e in episodes), seed)
        if not len(replay):
            raise InputError(f"{episodes[0].source} has no step whose outcome was recorded.")
        self._bounds.check(episodes[0].source)
        self.source = ReplaySource(replay, device, self._choices)
        self.fingerprint: Record = {"transitions": fingerprints.hashed(self._digests)}

    def _read(self, episodes: Sequence[Episode]) -> Iterator[Recorded]:
        for episode, terminated in zip(episodes, terminations(episodes), strict=True):
            try:
                states, action = self._states(episode, terminated), self._bounds.fitted(episode)
            except InputError as error:
                raise InputError(f"{episode.source}, episode {episode.name}: {error}") from None
            if steps := len(nested.leaves(states)[0]) - 1:
                reward, notes = episode.read("reward").ravel(), self._notes(episode, states, steps)
                found = Recorded(states, action[:steps], reward[:steps], terminated, notes)
                self._digests.append(fingerprints.hashed(nested.leaves(found)))
                yield found

    def _states(self, episode: Episode, terminated: bool) -> Nested:
        example = self._observations.sample()
        names = [*named_fields(example)]
        if lacking := [name for name in names if name not in episode.columns]:
            raise InputError(f"It lacks the observations {lacking}, and has {[*episode.columns]}.")
        columns = [episode.read(name) for name in names]
        if episode.final.keys() >= {*names}:
            last = [episode.read_final(name)[None] for name in names]
        else:  # Nothing depends on the state after a termination.
            last = [each[-1:] if terminated else each[:0] for each in columns]
        columns = [*map(np.concatenate, zip(columns, last, strict=True))]
        states = nested.like(example, columns)
        return spaces.as_batch(self._observations, states, len(columns[0]), None)

    def _notes(self, episode: Episode, states: Nested, steps: int) -> dict[str, np.ndarray]:
        if not self._choices:
            return {}
        illegal = np.zeros((steps, sum(self._choices.branches)), bool)
        if isinstance(states, dict) and "action_mask" in states:
            masks = states["action_mask"][1:]
        elif "legal" in episode.columns:
            masks = episode.read("legal")[1:]
        elif self._is_masked:
            raise InputError(
                f"The environment masks actions, and {episode.source} has no field 'legal' that "
                "says which were allowed. deadreckon data collect records it."
            )
        else:
            return {"next_illegal": illegal}
        legal = self._choices.legal(torch.as_tensor(masks != 0).flatten(1))
        illegal[: len(masks)] = ~nested.to_numpy(legal)
        return {"next_illegal": illegal}


class Bounds:
    """A controller often overshoots its bounds a little, and the environment then clips."""

    def __init__(self, space: gym.Space) -> None:
        self._space, self._misses = space, [np.zeros(1)]

    def fitted(self, episode: Episode) -> np.ndarray:
        """Its actions, as the environment would have taken them."""
        space, action = self._space, episode.read("action")
        if not (isinstance(space, gym.spaces.Box) and action[0].size == space.low.size):
            return spaces.as_batch(space, action, len(action), None, "action")
        action, width = action.reshape(-1, *space.shape), space.high.astype(float) - space.low
        miss = abs(action - (inside := action.clip(space.low, space.high)))
        self._misses.append((miss / np.maximum(width, 1e-9)).reshape(len(action), -1).max(1))
        return inside.astype(space.dtype)

    def check(self, source: Path) -> None:
        """Raise if too many of those so far were too far out."""
        misses = np.concatenate(self._misses)
        if (far := (misses > _OVERSHOOT).mean()) > _STRAYS:
            raise InputError(
                f"{far:.0%} of the actions in {source} lie far outside the environment's "
                f"{self._space}. Check their units."
            )
        if outside := (misses > 1e-3).mean():
            message = "%.2g%% of the data's actions lie outside %s, and are clipped."
            _log.warning(message, 100 * outside, self._space)
