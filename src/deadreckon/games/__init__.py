"""Games and puzzles: your own in plain Python, OpenSpiel's and PettingZoo's."""

from deadreckon.games.base import CHANCE, Game, Positions
from deadreckon.games.rules import observe

__all__ = ["CHANCE", "Game", "Positions", "observe"]
