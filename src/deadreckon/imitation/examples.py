"""The steps of demonstrations, as the batches that a policy learns from."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple

import numpy as np

from deadreckon.data import demos
from deadreckon.imitation.policy import A, ImitationPolicy

_EPOCH = 1_024


class Batch(NamedTuple, Generic[A]):
    observation: dict[str, A]  # [B, history, ...] for each input, oldest first.
    instruction: A  # [B]: its number among the policy's known ones.
    actions: A  # [B, chunk, ...]. Past an episode's end, its last action repeats.


def instructions_of(episode: demos.Episode) -> list[str]:
    """For each step."""
    return [(text or "").strip() for text in episode.instructions]


def distinct_instructions(episodes: Sequence[demos.Episode]) -> list[str]:
    return list(dict.fromkeys(text for episode in episodes for text in instructions_of(episode)))


class Examples:
    """One for each step of `episodes`. An array of indices gives a `Batch`.

    Args:
        inputs: The fields to read, with the size that each camera is brought to.
        earlier: Actions before the step's own that come ahead of each chunk.
        cache, disk_cache: Megabytes, for what `Windows` keeps in memory and on the disk.
        texts: Gives an episode's instruction at each step.
    """

    def __init__(
        self,
        policy: ImitationPolicy,
        episodes: Sequence[demos.Episode],
        inputs: Mapping[str, demos.Field],
        *,
        history: int,
        chunk: int,
        earlier: int = 0,
        cache: int = 64,
        disk_cache: int = 0,
        texts: Callable[[demos.Episode], list[str]] = instructions_of,
    ) -> None:
        offsets = dict.fromkeys(inputs, range(1 - history, 1)) | {"action": range(-earlier, chunk)}
        sizes = {name: field.shape[:2] for name, field in inputs.items() if field.is_image}
        self.windows = demos.Windows(
            episodes, offsets, image_size=sizes, memory=cache * 10**6, disk=disk_cache * 10**6
        )
        numbers = policy.instructions.numbers
        self._instructions = np.array([numbers[text] for e in episodes for text in texts(e)])

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, indices: np.ndarray) -> Batch[np.ndarray]:
        values = self.windows[indices].values
        actions = values.pop("action")
        return Batch(values, self._instructions[indices], actions)


class RandomBatches:
    """A data set for `Batches`, which seeds each item. An item here is a whole batch."""

    def __init__(self, examples: Examples, size: int) -> None:
        self._examples, self._size = examples, size

    def __len__(self) -> int:
        return _EPOCH

    def __getitem__(self, item: int) -> Batch[np.ndarray]:
        return self._examples[np.random.randint(len(self._examples), size=self._size)]
