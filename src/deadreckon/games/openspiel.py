"""OpenSpiel's games, by the name "OpenSpiel/NAME" or as objects."""

import functools
import importlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from deadreckon.errors import InputError, require, unknown
from deadreckon.games.base import Game, unsupported
from deadreckon.games.symmetries import board_symmetries

if TYPE_CHECKING:
    import pyspiel

PREFIX = "OpenSpiel/"
_TILES = 16  # In 2048: none, and 2 to 32,768.
_WRAPPED: dict[tuple[type, str], "SpielGame"] = {}


class SpielGame(Game["pyspiel.State"]):
    def __init__(self, game: "pyspiel.Game") -> None:
        kind, two = game.get_type(), game.num_players() == 2
        faults = {
            "has more than two players": game.num_players() > 2,
            "has simultaneous moves": kind.dynamics != kind.Dynamics.SEQUENTIAL,
            "hides information": two and kind.information != kind.Information.PERFECT_INFORMATION,
            "is not zero-sum": two and kind.utility != kind.Utility.ZERO_SUM,
            "draws chance by itself": kind.chance_mode == kind.ChanceMode.SAMPLED_STOCHASTIC,
            "has no observation tensor": not kind.provides_observation_tensor,
        }
        if fault := next((fault for fault, present in faults.items() if present), None):
            raise unsupported(kind.short_name, fault)
        self.spiel, self._short_name = game, kind.short_name
        self.compiled = type(game).__module__.partition(".")[0] == "pyspiel"
        """Whether it is written in C++. OpenSpiel's own bots crash on any other."""
        self.actions, self.players = game.num_distinct_actions(), game.num_players()
        self.perfect_information = kind.information == kind.Information.PERFECT_INFORMATION
        self._shows_player = two
        self.outcomes, self._best = game.max_chance_outcomes(), game.max_utility() if two else 1
        # Ten times as fast as `state.observation_tensor`, which makes a list.
        self._observer = require("open_spiel.python.observation", "games").make_observation(game)
        self._shape = game.observation_tensor_shape()

    def start(self) -> "pyspiel.State":
        return self.spiel.new_initial_state()

    def player(self, state: "pyspiel.State") -> int:
        return int(state.current_player())  # Its number for chance is ours.

    def legal(self, state: "pyspiel.State") -> Sequence[int]:
        return state.legal_actions()

    def step(self, state: "pyspiel.State", action: int) -> "pyspiel.State":
        return state.child(action)

    def result(self, state: "pyspiel.State") -> float | None:
        return state.returns()[0] / self._best if state.is_terminal() else None

    def observe(self, state: "pyspiel.State") -> np.ndarray:
        self._observer.set_from(state, max(state.current_player(), 0))
        seen = self._observer.tensor.reshape(self._shape)
        if self._short_name == "2048":  # Its tensor holds the tiles' face values.
            return np.eye(_TILES, dtype=np.float32)[np.log2(seen.clip(1, 2**15)).astype(int)]
        return seen.copy()

    def odds(self, state: "pyspiel.State") -> Sequence[float]:
        odds = dict(state.chance_outcomes())
        return [odds[outcome] for outcome in state.legal_actions()]

    def symmetries(
        self, observation: np.ndarray, policy: np.ndarray
    ) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """OpenSpiel declares none, so they are found by trial."""
        return [
            (observation.ravel()[seen], policy[moves]) for seen, moves in board_symmetries(self)
        ]

    def move_name(self, state: "pyspiel.State", action: int) -> str:
        return state.action_to_string(state.current_player(), action)

    @property
    def _name(self) -> str:
        return self._short_name

    def _payoff(self, state: "pyspiel.State", player: int) -> float:
        return state.returns()[player]


def game_of(game: "pyspiel.Game") -> SpielGame:
    """Kept by name, as OpenSpiel's games cannot be hashed."""
    if (key := (type(game), str(game))) not in _WRAPPED:
        _WRAPPED[key] = SpielGame(game)
    return _WRAPPED[key]


@functools.cache
def load(name: str) -> "pyspiel.Game":
    """`name` is such as "hex(board_size=5)"."""
    spiel, short = require("pyspiel", "games"), name.partition("(")[0]
    if short not in spiel.registered_names():  # Those written in Python are not there at first.
        importlib.import_module("open_spiel.python.games")
    if short not in spiel.registered_names():
        raise unknown("OpenSpiel game", short, spiel.registered_names())
    try:
        return spiel.load_game(name)
    except (spiel.SpielError, IndexError) as error:
        raise InputError(f"Cannot load the OpenSpiel game {name!r}: {error}") from error
