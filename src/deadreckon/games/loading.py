"""From whatever a user calls a game to its rules."""

from typing import TYPE_CHECKING

from deadreckon.games import openspiel
from deadreckon.games.base import Game
from deadreckon.games.checks import checked_rules
from deadreckon.games.pettingzoo import ZooGame
from deadreckon.games.rules import Rules

if TYPE_CHECKING:
    import pyspiel


def is_game(made: object) -> bool:
    return isinstance(made, Game) or _is_from(made, "pyspiel") or _is_from(made, "pettingzoo")


def rules_of(made: object) -> Rules:
    """For a `Game`, one of OpenSpiel's, or an environment of PettingZoo's."""
    if _is_from(made, "pyspiel"):
        return _spiel_rules(made)
    return checked_rules(made if isinstance(made, Game) else ZooGame(made))


def _spiel_rules(spiel: "pyspiel.Game") -> Rules:
    game = openspiel.SpielGame(spiel)
    if not game.compiled and game._players == 2:
        return checked_rules(game)
    if spiel.get_type().short_name == "connect_four":
        from deadreckon.games.connect_four import ConnectFour

        if spiel.get_parameters() == openspiel.load("connect_four").get_parameters():
            game = ConnectFour(spiel)
    return Rules(game, spiel.max_game_length())


def _is_from(made: object, package: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(made).__mro__)
