"""From whatever a user calls a game to its rules, or to a table for its agents."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from deadreckon.games import openspiel, tables
from deadreckon.games.base import Game, Unsupported
from deadreckon.games.checks import checked_rules, hides_information
from deadreckon.games.pettingzoo import ZooGame
from deadreckon.games.rules import Rules, observe

if TYPE_CHECKING:
    import pyspiel


def is_game(made: object) -> bool:
    return isinstance(made, Game) or _is_from(made, "pyspiel") or is_zoo(made)


def is_zoo(made: object) -> bool:
    return _is_from(made, "pettingzoo")


def rules_of(made: object) -> Rules:
    """For a `Game`, one of OpenSpiel's, or an environment of PettingZoo's."""
    if _is_from(made, "pyspiel"):
        return _spiel_rules(made)
    return checked_rules(made if isinstance(made, Game) else ZooGame(made))


def seating(made: object, plays_itself: bool) -> Rules | Callable[[Any], tables.Table]:
    """The rules of a game for one, or against a bot. Or else how to seat the agents at a copy."""
    try:
        rules = rules_of(made)
    except Unsupported:
        if not is_zoo(made):
            return tables.Spiel
        return tables.TurnBasedZoo if hasattr(made, "last") else tables.ParallelZoo
    if rules.players == 1 or not ((hides := hides_information(rules)) or plays_itself):
        return rules
    return tables.TurnBasedZoo if hides and is_zoo(made) else lambda _: tables.ByRules(rules, hides)


def spiel_view(game: "pyspiel.Game") -> Callable[[Any, Any], tuple[np.ndarray, np.ndarray]]:
    """(state, player) to the observation and the mask that a seat at this game has."""
    with contextlib.suppress(Unsupported):
        ours = openspiel.game_of(game)
        return lambda state, player: observe(ours, state)
    return tables.SpielView(game)


def _spiel_rules(spiel: "pyspiel.Game") -> Rules:
    game = openspiel.SpielGame(spiel)
    if not game.compiled and game.players == 2:
        return checked_rules(game)
    if spiel.get_type().short_name == "connect_four":
        from deadreckon.games.connect_four import ConnectFour

        if spiel.get_parameters() == openspiel.load("connect_four").get_parameters():
            game = ConnectFour(spiel)
    return Rules(game, spiel.num_players(), spiel.max_game_length())


def _is_from(made: object, package: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(made).__mro__)
