"""Two replays as one source: an agent's own, and one of demonstrations or logs."""

import functools
from collections.abc import Callable

import numpy as np
from torch import Tensor

from deadreckon.envs.step import Step
from deadreckon.replay.source import ReplaySource, Window
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.types import StateDict


class Mixture:
    """A `share` of the windows are from the `logs`, as in RLPD (Ball et al., 2023).

    They are spread evenly, so any part of a batch has that share too. Row n of the logs is ~n here.
    """

    def __init__(self, own: ReplaySource, logs: ReplaySource, share: float) -> None:
        self.own, self.logs, self._share, self.device = own, logs, share, own.device
        self._layout = functools.cache(self._laid_out)

    def __len__(self) -> int:
        return len(self.own)

    def mapped(self, function: Callable[[ReplaySource], ReplaySource]) -> "Mixture":
        return Mixture(function(self.own), function(self.logs), self._share)

    def add(self, step: Step) -> None:
        self.own.add(step)

    def catch_up(self) -> None:
        self.own.catch_up()
        self.logs.catch_up()

    def sample(self, count: int, length: int = 1) -> Window:
        ours, order = self._layout(count)
        own, logged = (
            self.own.sample(len(ours), length),
            self.logs.sample(count - len(ours), length),
        )
        extras = {
            name: logged.extras.get(name, each.new_zeros(len(logged.rows), *each.shape[1:]))
            for name, each in own.extras.items()
        }
        logged = logged._replace(rows=~logged.rows, extras=extras)
        return nested.take(nested.concatenate([own, logged]), order)

    def observations(self, rows: Tensor, stack: int = 1) -> Nested:
        is_logged = rows < 0
        own = self.own.observations(rows.where(~is_logged, self.own.start), stack)
        return nested.where(is_logged, self.logs.observations((~rows).clamp(min=0), stack), own)

    @property
    def priorities(self) -> object:
        return self.own.priorities

    def prioritise(self, errors: Tensor) -> None:
        """The logs are drawn uniformly."""
        self.own.prioritise(errors[self._layout(len(errors))[0]])

    def parts(self) -> StateDict:
        return self.own.parts() | self.logs.parts()

    def _laid_out(self, count: int) -> tuple[Tensor, Tensor]:
        """The places of the agent's own windows, and for each place its index in own + logged."""
        is_logged = np.diff((np.arange(count + 1) * self._share).astype(int)) > 0
        places = np.flatnonzero(~is_logged), is_logged.argsort(kind="stable").argsort()
        return nested.to_device(places, self.device)
