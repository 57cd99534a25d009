"""Replay as an agent samples it: windows of tensors on its device."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deadreckon.envs.actions import DiscreteActions
from deadreckon.envs.step import Step
from deadreckon.errors import InputError
from deadreckon.replay.buffer import Replay, StoredWindows
from deadreckon.replay.priorities import Priorities
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.types import StateDict


class Window(NamedTuple):
    """B stretches of up to T consecutive steps, each within one episode.

    One is shorter than T where its episode ended, or has not got further yet. Past its `length`,
    actions, rewards and extras are 0, and its last row repeats.
    """

    action: Tensor  # [B, T, ...], as the environment took them.
    reward: Tensor  # [B, T]
    extras: dict[str, Tensor]  # [B, T, ...] each: the agent's own, and "next_illegal".
    length: Tensor  # [B], from 1 to T.
    terminated: Tensor  # [B]: whether the last step ended the episode for good.
    rows: Tensor  # [B, T + 1]: the states passed through, for `ReplaySource.observations`.
    weight: Tensor  # [B]: the correction for prioritised replay, at most 1.
    goal: Nested = None  # [B, ...]: in the place of the stored "desired_goal", where `relabelled`.
    relabelled: Any = None  # [B]

    def cut(self, steps: int) -> "Window":
        """The same windows with a smaller T."""
        action, reward, extras = nested.take(self[:3], np.s_[:, :steps])
        length, terminated = self.length.clamp(max=steps), self.terminated & (self.length <= steps)
        return Window(
            action, reward, extras, length, terminated, self.rows[:, : steps + 1], *self[6:]
        )

    def ending(self, length: Tensor) -> "Window":
        """The same windows, which end after `length` [B] steps, as far as a return is concerned."""
        places = torch.arange(self.rows.shape[1], device=length.device)
        rows = self.rows.gather(1, places.minimum(length[:, None]))
        reward = self.reward * (places[:-1] < length[:, None])
        return self._replace(reward=reward, length=length, rows=rows)


class ReplaySource:
    """The log is on the host, where a checkpoint saves it, and whatever is drawn is uploaded.

    Args:
        actions: If they are discrete. The extra "next_illegal" then has a flag for each of them
            that the mask of the state reached rules out.
        priorities: Without them, every transition is as likely to be drawn.
    """

    recency = 1
    """Each transition is the newest of so many draws. Above 1, there is no use in `prioritise`."""

    def __init__(
        self,
        replay: Replay,
        device: torch.device,
        actions: DiscreteActions | None = None,
        priorities: Priorities | None = None,
    ) -> None:
        self.host, self.device, self.priorities = replay, device, priorities
        self._actions = actions
        self.start, self.stop = torch.zeros(2, dtype=torch.int64, device=device)
        """The rows held are those from `start` up to `stop`."""
        self._known: range | None = None

    def __len__(self) -> int:
        return len(self.host)

    def add(self, step: Step) -> None:
        extras, fields = dict(step.extras), self.host.extras
        if self._actions and (fields is None or "next_illegal" in fields):
            legal, width = self._actions.legal(step.next_legal), sum(self._actions.branches)
            nothing = np.zeros((len(step.reward), width), bool)
            extras["next_illegal"] = nothing if legal is None else ~legal
        self.host.add_valid(step.valid, *step.for_replay, **extras)

    def catch_up(self) -> None:
        """Take note of what replay has gained and lost. The trainer calls it before updates."""
        if (held := self.host.rows) != self._known:
            self.start.fill_(held.start)
            self.stop.fill_(held.stop)
            self._take_in(held)
            self._known = held

    def sample(self, count: int, length: int = 1) -> Window:
        """Windows of up to `length` steps, which start at transitions drawn at random."""
        recency = self.recency
        if self._known is None:
            self.catch_up()
        if not self._known:
            raise InputError("Cannot sample from an empty replay. Add a step first.")
        if self.priorities is None:
            return self._upload(self.host.sample(count, length, recency=recency))
        slots, weight = self.priorities.draw(recency * count)
        rows = self.start + (slots - self.start) % self.host.capacity
        if recency > 1:  # The draws come in order, so they are shuffled before they meet.
            rows = rows[torch.rand(len(rows), device=self.device).argsort()].view(-1, count).amax(0)
        return self.windows(rows, length)._replace(weight=weight[:count])

    def prioritise(self, errors: Tensor) -> None:
        """Record the errors [B] of the windows that were sampled last."""
        if self.priorities:
            self.priorities.update(errors)

    def windows(self, starts: Tensor, length: int) -> Window:
        """The windows that begin at the rows `starts` [B]."""
        return self._upload(self.host.windows(starts.numpy(force=True), length))

    def observations(self, rows: Tensor, stack: int = 1) -> Nested:
        """The observations at `rows` [B], each after those before it: [B, stack, ...]."""
        return nested.to_device(self.host.observations(rows.numpy(force=True), stack), self.device)

    def parts(self) -> StateDict:
        if self.host.is_fixed:  # The steps are in the data set.
            return {"logs": self.host.rng}
        weighs = self.priorities and self.priorities.exponent
        return {"replay": self.host, **({"priorities": self.priorities} if weighs else {})}

    def _take_in(self, held: range) -> None:
        if self.priorities:
            self.priorities.catch_up(self.host)

    def _upload(self, windows: StoredWindows) -> Window:
        arrays = *vars(windows).values(), np.ones(len(windows.length), np.float32)
        return Window(*nested.to_device(arrays, self.device))
