"""The steps that an on-policy agent has taken since it last learned."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch

from deadreckon.envs.step import Step
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.types import StateDict

T = TypeVar("T")

_GATHERED_BYTES = 2**22  # At a time. An update in between would push the rest out of the cache.
_FIELDS = Step._fields[: Step._fields.index("info")]


class Rollout:
    """It stays on the device, and joins a checkpoint, so that a run resumes in the middle of it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._steps: list[tuple[Nested, ...]] = []
        self.carry: Nested = None
        """The policy's, from before the first of the steps."""

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, step: Step) -> None:
        if not self._steps:
            self.carry = step.carry
        self._steps.append(step[: len(_FIELDS)])

    def catch_up(self) -> None:
        """There is nothing to take note of."""

    def observations(self) -> Nested:
        """Those of all its steps, [T * N, ...]."""
        return nested.concatenate([step[0] for step in self._steps])

    def drain(self) -> Step:
        """All T steps of the N rows, as tensors [T, N, ...]. They leave the rollout."""
        steps, self._steps = self._steps, []
        return Step(*map(_stacked, zip(*steps, strict=True)))

    def parts(self) -> StateDict:
        return {"rollout": self}

    def state_dict(self) -> StateDict:
        columns = map(_stacked, zip(*self._steps, strict=True))
        return dict(zip(_FIELDS, columns, strict=False), carry=self.carry if self._steps else None)

    def load_state_dict(self, state: StateDict) -> None:
        columns = nested.to_device(tuple(state.get(name) for name in _FIELDS), self.device)
        times = range(len(state.get("reward", ())))
        self.carry = nested.to_device(state.get("carry"), self.device)
        self._steps = [nested.take(columns, time) for time in times]


def minibatches(batch: T, order: torch.Tensor) -> Iterator[T]:
    """The examples of `batch` that each row of `order` [count, size] names."""

    def pieces(leaf: torch.Tensor) -> Iterator[torch.Tensor]:
        size = order.shape[1]
        for rows in order.split(1 + _GATHERED_BYTES // (1 + size * leaf[0].nbytes)):
            yield from leaf.index_select(0, rows.ravel()).split(size)

    for leaves in zip(*map(pieces, nested.leaves(batch)), strict=True):
        yield nested.like(batch, leaves)


def _stacked(values: Sequence[Nested]) -> Nested:
    """A step without masks allows every action, and one without `valid` has only valid rows."""
    given = [value for value in values if value is not None]
    if given and len(given) < len(values):
        ones = nested.apply(torch.ones_like, given[0])
        given = [ones if value is None else value for value in values]
    return nested.stack(given) if given else None
