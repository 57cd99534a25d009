"""The steps of demonstrations as batches, and the order in which training draws them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, NamedTuple

import numpy as np

from deadreckon.config.imitation import ImitationConfig
from deadreckon.data import demos
from deadreckon.data.demos.cleaning import ends_at_rest
from deadreckon.data.demos.shuffling import WindowGroup, buffer_if_needed
from deadreckon.data.demos.views import recorded
from deadreckon.errors import InputError
from deadreckon.imitation.flags import step_weights
from deadreckon.imitation.policy import A, ChunkPolicy
from deadreckon.runtime import ranks
from deadreckon.runtime.seeds import generator

HAS_STATE = "(has state)"
"""The key of an observation for flags [B, 1], which are False in plain video."""

# Past its end an episode repeats its last action. If it was cut off in motion, that weighs so
# little that it teaches a policy to stop only where no other episode shows how to go on.
_PADDING = 0.01


class ChunkExamples(NamedTuple, Generic[A]):
    observation: dict[str, A]  # [B, history, ...] for each input, oldest first.
    instruction: A  # [B, width]
    actions: A  # [B, chunk, ...], after any earlier ones that the network is also trained on.
    weight: A  # [B, chunk]: 1 for a demonstrated action, little for padding, and 0 in plain video.
    future: dict[str, A]  # If the head predicts it: each camera's frame after the chunk.
    has_future: A  # [B, cameras]: False past the end, and for a camera that the episode lacks.


def instructions_of(episode: demos.Episode) -> list[str]:
    """For each step."""
    return [(text or "").strip() for text in episode.instructions]


def distinct_instructions(episodes: Sequence[demos.Episode]) -> list[str]:
    return list(dict.fromkeys(text for episode in episodes for text in instructions_of(episode)))


class Examples:
    """One for each step of `episodes`. An array of indices gives a `ChunkExamples`.

    Args:
        training: Keep them in the config's caches, and follow its `select` and `weight`.
    """

    def __init__(
        self, policy: ChunkPolicy, episodes: Sequence[demos.Episode], training: bool = False
    ) -> None:
        config, episodes = policy.config, [*map(policy.as_seen, episodes)]
        self._history, self._shape = config.history, policy.chunks.shape
        self._future = [*policy.views] if policy.network.head.predicts_frames else []
        recent, chunk = [*range(1 - config.history, 1)], config.chunk_length
        offsets = {name: recent + [chunk] * (name in self._future) for name in policy.sized}
        self._steps = np.arange(1 - policy.network.supervised if training else 0, chunk)
        if any(episode.has_actions for episode in episodes):
            offsets["action"] = self._steps.tolist()
        self.windows = demos.Windows(
            episodes,
            offsets,
            image_size={name: policy.sized[name].shape[:2] for name in policy.views},
            memory=config.cache * 10**6 if training else 0,
            disk=config.disk_cache * 10**6 if training else 0,
            doubles=policy.doubles,
        )
        self._acted = np.array([episode.has_actions for episode in episodes])
        rests = [training and e.has_actions and ends_at_rest(e) for e in episodes]
        self._padding = np.where(rests, 1, _PADDING)
        has_camera = [[recorded(episode, name) for name in self._future] for episode in episodes]
        self._has_camera = np.array(has_camera, bool)
        self._has_state = np.array([all(recorded(e, n) for n in policy.state) for e in episodes])
        numbers = {text: number for number, text in enumerate(distinct_instructions(episodes))}
        self._numbers = np.fromiter((numbers[t] for e in episodes for t in instructions_of(e)), int)
        self._texts = [*numbers]
        vectors_of = policy.instructions if training and self._future else policy.vectors_of
        self._vectors = vectors_of(self._texts).numpy(force=True)  # Video may have its own.
        self.weights = step_weights(config, episodes) if training else None
        """How often to draw each, unless that is equally often."""
        self._totals = None if self.weights is None else np.append(0, self.weights.cumsum())

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, indices: np.ndarray) -> ChunkExamples[np.ndarray]:
        values, valid, episode, _ = self.windows[indices]
        actions = values.pop("action", np.zeros((len(indices), *self._shape), np.float32))
        is_shown = valid.get("action", np.zeros(actions.shape[:2], bool))
        weight = np.where(is_shown, 1, self._padding[episode, None]) * self._acted[episode, None]
        if self.weights is not None:  # The rest of a correction's chunk may be no correction.
            rows = (indices[:, None] + self._steps).clip(0, len(self) - 1)
            weight *= ~is_shown | (self.weights[rows] > 0)
        observation = {name: each[:, : self._history] for name, each in values.items()}
        if not self._has_state.all():
            observation[HAS_STATE] = self._has_state[episode, None]
        future = {name: values[name][:, -1] for name in self._future}
        in_episode = valid[self._future[0]][:, -1:] if future else True
        has_future = self._has_camera[episode] & in_episode
        instruction, weight = self._vectors[self._numbers[indices]], weight.astype(np.float32)
        return ChunkExamples(observation, instruction, actions, weight, future, has_future)

    def batches(
        self, indices: np.ndarray, size: int
    ) -> Iterator[tuple[ChunkExamples[np.ndarray], list[str]]]:
        """These examples, at most `size` at a time, with the text of their instructions."""
        for some in np.array_split(indices, -(-len(indices) // size)):
            yield self[some], [self._texts[number] for number in self._numbers[some]]

    def draw(self, rng: np.random.Generator, spans: np.ndarray) -> np.ndarray:
        """An index from each of `spans` [N, 2], which have a start and a stop."""
        if self._totals is None:
            return rng.integers(*spans.T)
        if not np.diff(self._totals[spans]).all():
            raise InputError("select and weight leave no step of a task, or of its memory.")
        return np.searchsorted(self._totals, rng.uniform(*self._totals[spans].T), "right") - 1


class Draws:
    """A data set for `Batches`. An item is the whole batch of one step on one rank.

    Args:
        shares: Of each batch, for some groups of examples, by the start and the stop of each.
            The default is one group of all.
    """

    def __init__(
        self,
        config: ImitationConfig,
        examples: Examples,
        size: int,
        shares: Mapping[tuple[int, int], float] | None = None,
    ) -> None:
        self.examples, self._seed, self._size = examples, config.seed, size
        self._world, self._buffer = ranks.world_size(), None
        shares = shares or {(0, len(examples)): 1}
        self._spans, self._bounds = np.array([*shares]), np.cumsum([*shares.values()])[:-1]
        if config.shuffle_buffer:
            groups = [group for item in shares.items() for group in self._groups(*item)]
            self._buffer = buffer_if_needed(
                examples.windows, config.shuffle_buffer, config.seed, groups
            )

    def __len__(self) -> int:
        return 2**40

    def __getitem__(self, item: int) -> ChunkExamples[np.ndarray]:
        return self.examples[self.indices(*divmod(item, self._world))]

    def indices(self, done: int, rank: int) -> np.ndarray:
        """For the step after `done` others."""
        if self._buffer:
            first = (done * self._world + rank) * self._size
            return self._buffer.take(np.arange(first, first + self._size) % len(self._buffer))
        rng = generator(self._seed, "lesson", done, rank)
        places = (np.arange(self._size) + rng.random()) / self._size  # Each group gets its share.
        return self.examples.draw(rng, self._spans[self._bounds.searchsorted(places)])

    def _groups(self, span: tuple[int, int], share: float) -> list[WindowGroup]:
        """One for each weight that the span's examples have."""
        indices, weights = np.arange(*span), self.examples.weights
        own = np.ones(len(indices)) if weights is None else weights[indices]
        alike = (own == weight for weight in np.unique(own[own > 0]))
        return [WindowGroup(indices[each], share * own[each].sum() / own.sum()) for each in alike]
