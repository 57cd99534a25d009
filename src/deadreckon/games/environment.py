"""A game as a Gymnasium environment, for the agents that do not plan with its rules.

The opponent is "random", "mcts", or "self", where each step is one move by whoever's turn it is.
Rewards are those of the player who moved.

In self-play the two take strict turns, so that a value's sign flips at every step. When one is to
move again, the other first passes, with action 0. The observation's last plane is then negative.
"""

import gymnasium as gym
import numpy as np
import PIL.Image
import PIL.ImageDraw

from deadreckon.errors import InputError, unknown
from deadreckon.games.bots import bot, usual_simulations
from deadreckon.games.rules import Rules, observe

_OPPONENTS = ("random", "mcts", "self")
_LONGEST_OPENING = 6  # Past that, a learner spends its time on boards that no game reaches.


class Game(gym.Env):
    """Runs store this name, as the class of their environment."""

    def __init__(self, rules: Rules, opponent: str) -> None:
        if opponent not in _OPPONENTS:
            raise unknown("opponent", opponent, _OPPONENTS)
        self.rules, two = rules, rules.players == 2
        self._plays_both = two and opponent == "self"
        simulations = usual_simulations(rules) if opponent == "mcts" else 0
        self._bot = bot(rules, simulations) if two and not self._plays_both else None
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 1 if two else 8}
        self.observation_space, self.action_space = rules.observation_space, rules.action_space

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[object, dict]:
        super().reset(seed=seed)
        rules, rng = self.rules, self.np_random
        self._passes, self._moves = False, 0
        if self._plays_both:  # Good players never reach the positions that mistakes lead to.
            moves = rng.integers(min(rules.longest * 2 // 3, _LONGEST_OPENING) + 1)
            self._state = rules.opening(int(moves), rng)
        else:
            self._state = rules.start(rng)
            if self._bot and rng.random() < 0.5 and not rules.over(self._state):
                self._reply(1 - rules.game.player(self._state))
        if rules.over(self._state):  # Chance and the opponent made every move.
            return self.reset()
        return self._observed()

    def step(self, action: int) -> tuple[object, float, bool, bool, dict]:
        rules, game, reward = self.rules, self.rules.game, 0.0
        legal = [0] if self._passes else [*game.legal(self._state)]
        if action not in legal:
            raise InputError(f"Action {action} is not among the legal {legal}.")
        if self._passes:
            self._passes = False
        else:
            player = game.player(self._state)
            before = game._payoff(self._state, player)
            self._state = rules.move(self._state, action, self.np_random)
            self._reply(player)
            reward = game._payoff(self._state, player) - before
            if self._plays_both and not rules.over(self._state):
                self._passes = game.player(self._state) == player
        seen, info = self._observed()
        over, self._moves = rules.over(self._state), self._moves + 1
        return seen, reward, over, self._moves >= rules.limit and not over, info

    def render(self) -> np.ndarray:
        return drawn(self.rules.game.render(self._state))

    def _observed(self) -> tuple[np.ndarray, dict]:
        seen, legal = observe(self.rules.game, self._state)
        if self._passes:
            seen[-1], legal = -1 - seen[-1], np.arange(len(legal)) == 0
        return seen, {"action_mask": legal}

    def _reply(self, player: int) -> None:
        """Let the opponent move until it is the turn of `player`."""
        rules, rng = self.rules, self.np_random
        while (
            self._bot and not rules.over(self._state) and rules.game.player(self._state) != player
        ):
            self._state = rules.move(self._state, self._bot([self._state], rng)[0], rng)


def drawn(text: str) -> np.ndarray:
    """A position's text as a picture, one character to a cell."""
    image = PIL.Image.new("RGB", (400, 300), "white")
    pen, lines = PIL.ImageDraw.Draw(image), text.splitlines() or [""]
    cell = max(4, min(400 // (2 + max(map(len, lines))), 300 // (2 + len(lines))))
    for row, line in enumerate(lines, 1):
        for column, character in enumerate(line, 1):
            pen.text((column * cell, row * cell), character, "black", font_size=cell)
    return np.asarray(image)
