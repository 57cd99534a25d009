"""What a game is. B is a number of positions, and A the game's number of actions."""

import abc
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from deadreckon.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from deadreckon.runtime.nested import Array, Nested

State = TypeVar("State")

CHANCE = -1
"""What `Game.player` returns when dice, and not a player, move next."""


class Positions(NamedTuple):
    """Many states at once. Where a game is over, only `result` is read."""

    state: "Nested"  # As `Game.pack` gives them.
    legal: "Array"  # [B, A]: a flag for each action.
    player: "Array"  # [B]
    result: "Array"  # [B]: NaN while the game goes on.


class Board(gym.spaces.Box):
    """Observations that are known to be [planes, rows, columns], whatever their sizes suggest."""


class Game(abc.ABC, Generic[State]):
    """A puzzle for player 0, or a zero-sum game for players 0 and 1, who move one at a time.

    A state is any Python value, and nothing changes it once it has been made.
    """

    actions: int
    """Moves are numbered from 0 to this, less one."""
    outcomes: int = 0
    """The same for chance's moves, if there are more of them than of the players'."""
    players: int | None = None
    """1 or 2. By default it is 2 if player 1 ever moves in random play."""
    perfect_information: bool | None = None
    """Whether the players know the whole state. By default, `observe` is tried for that."""

    @abc.abstractmethod
    def start(self) -> State: ...

    @abc.abstractmethod
    def player(self, state: State) -> int:
        """Who is to move: 0, 1 or CHANCE. It may be the one who has just moved."""

    @abc.abstractmethod
    def legal(self, state: State) -> Sequence[int]:
        """The numbers of the moves. Until the game is over there is one, if only a pass."""

    @abc.abstractmethod
    def step(self, state: State, action: int) -> State:
        """The new state after a legal move."""

    @abc.abstractmethod
    def result(self, state: State) -> float | None:
        """None while the game goes on. Then 1 if player 0 has won, -1 if 1 has, or in between.

        In a puzzle it is any number, and more is better.
        """

    @abc.abstractmethod
    def observe(self, state: State) -> ArrayLike:
        """What a network sees: a board as [planes, rows, columns], or a vector.

        It is learned fastest from the side of the player to move, such as "mine" and "theirs".
        """

    def odds(self, state: State) -> Sequence[float]:
        """When CHANCE is to move: the probability of each of `legal(state)`. Equal by default."""
        count = len(self.legal(state))
        return [1 / count] * count

    def symmetries(
        self, observation: np.ndarray, policy: np.ndarray
    ) -> Iterable[tuple[ArrayLike, ArrayLike]]:
        """Each other way to turn or mirror an observation, with its policy [A] turned alike."""
        return ()

    def render(self, state: State) -> str:
        return str(state)

    def move_name(self, state: State, action: int) -> str:
        """What a person types for a move."""
        return str(action)

    def pack(self, states: Sequence[State]) -> "Nested":
        """For `step_batch`: states as tensors [B, ...], alone or in a tuple or dict."""
        raise InputError(f"{type(self).__name__} has a step_batch, so it needs a pack too.")

    def step_batch(self, packed: "Nested", actions: "Tensor") -> Positions:
        """One move [B] in each state. Optional, for a faster search in a game without chance."""
        raise NotImplementedError  # Never reached: only a game that overrides it is batched.

    def observe_batch(self, packed: "Nested") -> "Tensor":
        """For `step_batch`: what `observe` gives for each state, [B, ...]."""
        raise InputError(f"{type(self).__name__} has a step_batch, so it needs observe_batch too.")

    # What the adapters of other libraries' games add.

    _shows_player = True

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _payoff(self, state: State, player: int) -> float:
        """All that a player has earned so far."""
        return (1 - 2 * player) * float(self.result(state) or 0)


class Unsupported(InputError):
    """For a game that has no rules which a search could follow."""


def unsupported(name: str, fault: str) -> Unsupported:
    return Unsupported(
        f"The game {name} {fault}. Use ppo, which trains several agents. The other agents take "
        "games for one, and zero-sum games in which two see everything and move one at a time."
    )
