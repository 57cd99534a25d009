"""Bulk reanalysis: every so many updates, all of replay is searched again in large batches.

That keeps targets as fresh as searching each batch with a target network does, in far fewer
searches, and the stored values play the part of that network.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.policy import Planner
from deadreckon.replay.device import pieces
from deadreckon.replay.source import ReplaySource
from deadreckon.runtime import nested
from deadreckon.types import StateDict, Values


class Reanalysed(NamedTuple):
    """The stored targets of some states [...]."""

    value: Tensor  # The network's, as of the last pass, or of the state's arrival if that is later.
    searched: Tensor  # Whether a pass has filled in the fields below.
    trusted: Tensor  # Whether `search_value` is to be the value target.
    search_value: Tensor
    policy: Tensor  # [..., W]
    candidates: Tensor | None  # [..., W, ...]


class Reanalysis:
    """Targets for each row of a replay. They join a checkpoint beside it, as priorities do."""

    def __init__(self, policy: Planner, config: MuZeroConfig) -> None:
        self._policy, self._config = policy, config
        self._columns: Reanalysed | None = None  # Row n is in slot n % capacity.
        self._known, self._last_pass = 0, -1

    def __getitem__(self, rows: Tensor) -> Reanalysed:
        assert self._columns is not None
        return nested.take(self._columns, rows % len(self._columns.value))

    @torch.no_grad()
    def catch_up(self, replay: ReplaySource, updates: int) -> Values:
        """Make a pass if one is due after so many `updates`, or else value the new rows."""
        held, metrics = replay.host.rows, {}
        if self._columns is None:
            self._columns = self._allocate(replay)
        if self._is_due(updates, len(held)):
            self._search(replay, self._columns, updates)
            # If a search failed, this is NaN, which keeps its targets out of every checkpoint.
            metrics["reanalysis/value"] = self._columns.search_value.sum() / len(held)
            self._last_pass = updates
        else:
            self._evaluate(replay, self._columns, range(max(self._known, held.start), held.stop))
        self._known = held.stop
        return metrics

    def state_dict(self) -> StateDict:
        columns = None if self._columns is None else self._columns._asdict()
        return {"columns": columns, "known": self._known, "last_pass": self._last_pass}

    def load_state_dict(self, state: StateDict) -> None:
        self._known, self._last_pass, self._columns = state["known"], state["last_pass"], None
        if state["columns"] is not None:
            columns, device = Reanalysed(**state["columns"]), self._policy.device
            self._columns = nested.apply(lambda column: column.to(device, copy=True), columns)

    def _is_due(self, updates: int, rows: int) -> bool:
        if every := self._config.reanalyse_every:
            return updates % every == 0 and updates != self._last_pass
        # Passes then take the same share of the time, however large replay has grown.
        return (updates - self._last_pass) * self._config.batch_size >= 2 * rows

    def _allocate(self, replay: ReplaySource) -> Reanalysed:
        step = replay.windows(replay.start[None], 1)
        search = step.extras["policy"], step.extras.get("candidates")
        number, flag = step.reward, step.terminated[:, None]
        return nested.apply(
            lambda like: like.new_zeros(replay.host.capacity, *like.shape[2:]),
            Reanalysed(number, flag, flag, number, *search),
        )

    def _evaluate(self, replay: ReplaySource, columns: Reanalysed, new: range) -> None:
        for piece, slots in pieces(new, replay.host.capacity, self._config.reanalyse_batch):
            columns.searched[slots].zero_()
            columns.trusted[slots].zero_()
            if not self._config.trace_exponent:  # V-trace takes its values from the network.
                rows = torch.arange(piece.start, piece.stop, device=replay.device)
                frames = replay.observations(rows, self._config.frame_stack)
                columns.value[slots] = self._policy.searched.initial_inference(frames).value

    def _search(self, replay: ReplaySource, columns: Reanalysed, updates: int) -> None:
        config, held = self._config, replay.host.rows
        ready = config.search_values_after is not None and updates >= config.search_values_after
        old = held.stop - config.search_values_age if ready else 0
        for piece, slots in pieces(held, replay.host.capacity, config.reanalyse_batch):
            # A graph has one size, so the last row repeats to fill it.
            count = config.reanalyse_batch if self._policy.searches_on_device else len(piece)
            rows = torch.arange(piece.start, piece.start + count, device=replay.device)
            rows = rows.clamp(max=piece.stop - 1)
            step = replay.windows(rows, 1)
            # A state's mask is stored with the step out of it. Without one, only `value` is used.
            acted = step.length > 0
            legal = step.extras["legal"][:, 0] | ~acted[:, None] if "legal" in step.extras else None
            frames = replay.observations(rows, config.frame_stack)
            plan = self._policy.plan(frames, legal, None, config.search.noise)
            search = plan.value, plan.policy, plan.candidates
            found = Reanalysed(plan.network_value, acted, acted & (rows < old), *search)
            for column, fresh in zip(nested.leaves(columns), nested.leaves(found), strict=True):
                column[slots] = fresh[: len(piece)]
