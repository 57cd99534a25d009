"""Windows of episodes as the model takes them, and the order in which training draws them."""

import math
import random
from collections.abc import Sequence
from typing import Generic, NamedTuple

import numpy as np

from deadreckon.agents.video_action.policy import Present, WorldPolicy
from deadreckon.data import demos
from deadreckon.imitation.datasets import recorded
from deadreckon.imitation.examples import instructions_of
from deadreckon.imitation.policy import A
from deadreckon.imitation.shuffling import Group, buffer_if_needed


class Example(NamedTuple, Generic[A]):
    present: Present[A]
    actions: A  # [B, chunk, ...]
    future: dict[str, A]  # [B, height, width, 3] for each camera.
    has_action: A  # [B, chunk]: False in plain video, and past an episode's end.
    has_future: A  # [B, cameras]: False past the end, and for a camera that the episode lacks.


class Examples:
    """One `Example` for each step of `episodes`. An array of indices gives a batch."""

    def __init__(
        self,
        policy: WorldPolicy,
        episodes: Sequence[demos.Episode],
        cache: int,
        disk_cache: int = 0,
    ) -> None:
        self._policy, chunk = policy, policy.config.chunk
        recent = [*range(1 - policy.config.history, 1)]
        offsets = {name: recent + [chunk] * (name in policy.images) for name in policy.inputs}
        if policy.acts:
            offsets["action"] = [*range(chunk)]
        self.windows = demos.Windows(
            [*map(policy.framing.letterboxed, episodes)],
            offsets,
            image_size=policy.framing.sizes,
            memory=cache * 10**6,
            disk=disk_cache * 10**6,
        )
        self.labelled = np.repeat([recorded(e, "action") for e in episodes], [*map(len, episodes)])
        """For each window, whether its episode has actions."""
        self._has_camera = np.array([[recorded(e, n) for n in policy.images] for e in episodes])
        self._has_state = np.array([all(recorded(e, n) for n in policy.state) for e in episodes])
        texts = (text for episode in episodes for text in instructions_of(episode))
        self._numbers = np.fromiter((policy.instructions.numbers[text] for text in texts), int)
        self._table = policy.instructions.table.numpy(force=True)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, indices: np.ndarray) -> Example[np.ndarray]:
        policy, (values, valid, episode, _) = self._policy, self.windows[indices]
        recent = {name: values[name][:, : policy.config.history] for name in policy.inputs}
        shape = len(indices), policy.config.chunk
        return Example(
            present=Present(recent, self._table[self._numbers[indices]], self._has_state[episode]),
            actions=values["action"] if policy.acts else np.zeros((*shape, 1), np.float32),
            future={name: values[name][:, -1] for name in policy.images},
            has_action=valid["action"] if policy.acts else np.zeros(shape, bool),
            has_future=self._has_camera[episode] & valid[policy.images[0]][:, -1:],
        )


class Mixture:
    """An epoch for `Batches`, in which plain video has its share however much of it there is.

    Each example comes with a seed for its noise. `Batches` derives that from the epoch and the
    index alone, so a step is the same however its batch is spread over ranks.

    Args:
        fewest: Examples in an epoch, at least.
        buffer, seed: The size and the seed of a shuffle buffer, for data that needs one.
    """

    def __init__(
        self, examples: Examples, video_share: float, fewest: int, buffer: int = 0, seed: int = 0
    ) -> None:
        self._examples = examples
        kinds = np.flatnonzero(examples.labelled), np.flatnonzero(~examples.labelled)
        shares = (1 - video_share, video_share) if all(map(len, kinds)) else (1, 1)
        groups = [Group(*pair) for pair in zip(kinds, shares, strict=True) if len(pair[0])]
        shuffled = buffer_if_needed(examples.windows, buffer, seed, groups)
        self.is_shuffled = shuffled is not None
        """If so, `Batches` must keep the order."""
        self._order = _in_proportion(groups, fewest) if shuffled is None else shuffled

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, draw: int) -> tuple[int, int]:
        return draw, random.getrandbits(63)

    def collate(self, items: list[tuple[int, int]]) -> tuple[Example[np.ndarray], list[int]]:
        draws, seeds = zip(*items, strict=True)
        return self._examples[self.windows_of(draws)], list(seeds)

    def windows_of(self, draws: Sequence[int]) -> np.ndarray:
        return self._order.take(draws)


def _in_proportion(groups: Sequence[Group], fewest: int) -> np.ndarray:
    """Every window at least once, with each group repeated until it has its share."""
    total = max(fewest, *(len(indices) / share for indices, share in groups))
    repeated = [
        indices[np.linspace(0, len(indices), math.ceil(total * share), False).astype(int)]
        for indices, share in groups
    ]
    return np.concatenate(repeated)
