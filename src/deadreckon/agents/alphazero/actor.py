"""A saved AlphaZero policy, put to work one position at a time."""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from deadreckon.agents.alphazero.policy import AlphaZeroPolicy
from deadreckon.errors import InputError
from deadreckon.games.base import CHANCE
from deadreckon.policy.actor import Analysis
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import generator

if TYPE_CHECKING:
    import pyspiel


class GameActor:
    """What `load_policy` returns for alphazero. It takes the states of `game`, as it plans."""

    def __init__(self, saved: SavedPolicy, seed: int = 0) -> None:
        self.module: AlphaZeroPolicy = saved.module
        """The torch module behind the policy."""
        self.game = self.module.rules.game
        self._rng = generator(seed, "actor")

    def reset(self) -> None:
        """A state holds all that matters, so there is nothing to forget."""

    def act(self, state: object) -> int:
        """The move for whoever's turn it is."""
        self._check(state)
        return int(self.module.choose([state], self._rng)[0])

    def analyse(self, state: object) -> Analysis:
        """The value, probabilities and visits behind the move that `act` would make now."""
        self._check(state)
        found = nested.take(self.module.analyse([state], copy.deepcopy(self._rng)), 0)
        return replace(found, action=int(found.action), value=float(found.value))

    def _check(self, state: Any) -> None:
        game = self.game
        if not isinstance(state, kind := type(start := game.start())):
            raise InputError(
                f"alphazero plans with the rules, so it takes a state of {game._name}, which is a "
                f"{kind.__name__} such as policy.game.start(), and not a {type(state).__name__}."
            )
        if hasattr(start, "get_game") and _identity(state) != _identity(start):
            raise InputError(f"This policy was trained on another game than {state.get_game()}.")
        if game.result(state) is not None or game.player(state) == CHANCE:
            raise InputError("No player is to move in this state: it has ended, or chance is next.")


def _identity(state: "pyspiel.State") -> object:
    game = state.get_game()
    return game.get_type().short_name, game.get_parameters()
