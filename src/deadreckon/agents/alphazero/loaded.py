"""A saved AlphaZero policy, put to work on the states of its game."""

from typing import TYPE_CHECKING, Any

import numpy as np

from deadreckon.agents.alphazero.policy import AlphaZeroPolicy
from deadreckon.envs.step import TimeStep
from deadreckon.errors import InputError
from deadreckon.games.base import CHANCE, Game
from deadreckon.policy.loaded import LoadedPolicy

if TYPE_CHECKING:
    import pyspiel


class LoadedPlayer(LoadedPolicy):
    """It plans with the rules, so `act` and `analyse` take a state of `game`, or a list of them."""

    module: AlphaZeroPolicy

    @property
    def game(self) -> Game:
        return self.module.rules.game

    def _timestep(self, observation: Any, legal: Any, instruction: Any) -> tuple[TimeStep, bool]:
        # A state that is itself a list could not be told from a batch.
        is_batch = isinstance(observation, list) and not isinstance(self.game.start(), list)
        states = observation if is_batch and observation else [observation]
        for state in states:
            self._check(state)
        return TimeStep(states, np.ones(len(states), bool)), is_batch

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
