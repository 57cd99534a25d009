"""Many states of a game at once, as a search needs them."""

from collections.abc import Sequence
from typing import Generic

import numpy as np
import torch
from torch import Tensor

from deadreckon.arrays import host
from deadreckon.games.base import CHANCE, Positions, State
from deadreckon.games.rules import Rules, legal_moves
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested


class OneByOne(Generic[State]):
    """Positions in NumPy. Where chance is to move, `legal` holds its odds."""

    def __init__(self, rules: Rules[State], device: torch.device) -> None:
        self._rules, self._game, self._device = rules, rules.game, device

    def positions(self, states: Sequence[State]) -> Positions:
        game, count = self._game, len(states)
        legal = np.zeros((count, self._rules.width), np.float32)
        player, result = np.zeros(count, np.int64), np.full(count, np.nan, np.float32)
        for row, state in enumerate(states):
            if (ending := game.result(state)) is not None:
                result[row] = ending
                continue
            player[row] = mover = game.player(state)
            legal[row, legal_moves(game, state)] = game.odds(state) if mover == CHANCE else 1
        return Positions(np.fromiter(states, object, count), legal, player, result)

    def step(self, states: Nested, actions: np.ndarray) -> Positions:
        return self.positions([*map(self._game.step, states, actions.tolist())])

    def observe(self, positions: Positions, rng: np.random.Generator) -> tuple[Tensor, np.ndarray]:
        """What the game shows, and who is to move in it. For chance, one outcome stands in."""
        states, player = positions.state.copy(), np.array(positions.player)
        for row in np.flatnonzero(player == CHANCE):
            states[row] = state = self._rules.settle(states[row], rng)
            player[row] = 0 if self._rules.over(state) else self._game.player(state)
        seen = np.array([*map(self._game.observe, states)], np.float32)
        return torch.as_tensor(seen, device=self._device), player


class Packed(OneByOne[State]):
    """The same by the game's own batched methods. States are tensors, which stay on the device."""

    def positions(self, states: Sequence[State]) -> Positions:
        packed = nested.to_device(self._game.pack(states), self._device)
        return super().positions(states)._replace(state=packed)

    def step(self, states: Nested, actions: np.ndarray) -> Positions:
        after = self._game.step_batch(states, torch.as_tensor(actions, device=self._device))
        player, result = host(after.player).astype(np.int64), host(after.result).astype(np.float32)
        return Positions(after.state, host(after.legal), player, result)

    def observe(self, positions: Positions, rng: np.random.Generator) -> tuple[Tensor, np.ndarray]:
        return self._game.observe_batch(positions.state).float(), host(positions.player)
