"""What a game for one needs: a scale for its results, its clock, and starts near a solution."""

import operator
from collections.abc import Callable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deadreckon.games.rules import Rules, random_move
from deadreckon.runtime import ranks
from deadreckon.types import StateDict

_KEPT, _SCOUTED = 64, 3
_RETRIES = 0.9  # The share of failures that a start near a solution follows.


class ResultRange(nn.Module):
    """Values run from 0 for the worst result so far, to 1 for the best.

    While there have been two results at most, such as solved and not, nothing tells a quick
    solution from a slow one. Each move is then discounted, unless there is chance to weigh.
    """

    low: Tensor
    span: Tensor
    discount: Tensor
    extremes: Tensor

    def __init__(self) -> None:
        super().__init__()
        start = {"low": 0.0, "span": 1.0, "discount": 1.0, "extremes": [np.inf, -np.inf]}
        for name, value in start.items():
            self.register_buffer(name, torch.tensor(value))

    def forward(self, result: Any) -> Any:
        is_tensor = isinstance(result, Tensor)
        low, span = (self.low, self.span) if is_tensor else (self.low.item(), self.span.item())
        return (result - low) / span

    def inverse(self, value: Any) -> Any:
        return value * self.span.item() + self.low.item()

    def update(self, results: np.ndarray) -> tuple[float, float]:
        """Returns the factor and the shift that keep an earlier value worth the same."""
        seen = np.unique(
            [*results.astype(np.float32), *filter(np.isfinite, self.extremes.tolist())]
        )
        rows = ranks.gather(np.array([seen[0], seen[-1], len(seen)]))
        (low, high), was = (rows[:, 0].min(), rows[:, 1].max()), (self.low.item(), self.span.item())
        span = high - low or abs(high) or 1
        self.extremes.copy_(torch.tensor([low, high]))
        self.low.fill_(high - span)
        self.span.fill_(span)
        if rows[:, 2].max() > 2 or len(np.unique(rows[:, :2])) > 2:
            self.discount.fill_(1)
        return was[1] / self.span.item(), float(self(was[0]))


def find_clock(rules: Rules) -> Callable[[Any], float]:
    """From a state to how far on its game is, by any part of the state that counts the moves.

    A result may depend on that, and a network that did not see it would put off the end.
    """
    game, rng = rules.game, np.random.default_rng(0)
    steps = [step for _ in range(4) for step in rules.random_moves(rng)]
    for read in _numbers_in(steps[0][0]) if steps else ():
        try:
            (tick,) = {read(game.step(state, action)) - read(state) for state, action in steps}
        except (ValueError, TypeError, LookupError, AttributeError):
            continue
        if tick:
            return lambda state: read(state) / (tick * rules.longest)
    return lambda state: 0.0


def _numbers_in(state: Any) -> list[Callable[[Any], Any]]:
    getters: list[Callable[[Any], Any]] = [lambda whole: whole]
    if isinstance(state, Mapping | tuple | list):
        getters += map(
            operator.itemgetter, state if isinstance(state, Mapping) else range(len(state))
        )
    else:
        names = getattr(state, "__slots__", None) or getattr(state, "__dict__", ())
        getters += map(operator.attrgetter, names)
    return [
        (lambda state, get=get: len(get(state))) if isinstance(get(state), Sized) else get  # type: ignore[misc]
        for get in getters
    ]


class Solutions:
    """The best games so far. Where success is rare, the place to learn is just short of one."""

    def __init__(self) -> None:
        self._games: list[tuple[float, list[int]]] = []

    def scout(self, rules: Rules, worst: float, moves: int, rng: np.random.Generator) -> None:
        """Look for the first ones in so many random moves, which cost far less than searched ones.

        Most of these games are left early, since a short solution leaves more moves to learn in.
        """
        game = rules.game
        while moves > 0 and len(self._games) < _SCOUTED:
            state, history = game.start(), list[int]()
            for _ in range(1 + int(rules.longest ** (rng.random() ** 2))):
                history.append(random_move(game, state, rng))
                if (result := game.result(state := game.step(state, history[-1]))) is not None:
                    if result > worst:
                        self.after(result, history, worst, rng)
                    break
            moves -= len(history)

    def after(self, result: float, history: list[int], worst: float, rng: Any) -> list[int]:
        """Take note of a game, and return the moves that the next one is to begin with."""
        if result > worst:
            self._games.append((result, [*history]))
            self._games.sort(key=lambda game: (-game[0], len(game[1])))
            del self._games[_KEPT:]
            return []
        better = [moves for earned, moves in self._games if earned > worst]
        if not better or rng.random() > _RETRIES:
            return []
        moves = better[rng.integers(len(better))]
        return moves[: -int(len(moves) ** rng.random())]

    def state_dict(self) -> StateDict:
        return {"games": [(result, np.array(moves, np.int64)) for result, moves in self._games]}

    def load_state_dict(self, state: StateDict) -> None:
        self._games = [(result, moves.tolist()) for result, moves in state["games"]]
