"""OpenSpiel's games as Gymnasium environments: "OpenSpiel/NAME", or "OpenSpiel/NAME@OPPONENT".

In a game for two, the opponent is "random" (the default), "mcts", or "self", where each step is
one move by whoever's turn it is. Rewards are those of the player who moved, and
observations end with one more plane, which holds the number of the player to move.
"""

import functools
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np
import PIL.Image
import PIL.ImageDraw

from deadreckon.errors import InputError, require, unknown

if TYPE_CHECKING:
    import pyspiel

PREFIX = "OpenSpiel/"
_OPPONENTS = ("random", "mcts", "self")
_MCTS_SIMULATIONS = 1000
_LONGEST_OPENING = 6  # Past that, a learner spends its time on boards that no game reaches.
_TILES = 16  # In 2048: none, and 2 to 32,768.


def players(env: str) -> int:
    """2 for an OpenSpiel game in which two take turns, and 1 for any other environment."""
    return _load(_parse(env)[0]).num_players() if env.startswith(PREFIX) else 1


def against(env: str, opponent: str) -> str:
    return f"{PREFIX}{_parse(env)[0]}@{opponent}"


def observe(state: "pyspiel.State") -> tuple[np.ndarray, np.ndarray]:
    """A state as its observation and its mask of legal actions."""
    game, player = state.get_game(), max(state.current_player(), 0)
    seen = np.float32(state.observation_tensor(player)).reshape(game.observation_tensor_shape())
    if game.get_type().short_name == "2048":  # Its tensor holds the tiles' face values.
        seen = np.eye(_TILES, dtype=np.float32)[np.log2(seen.clip(1, 2**15)).astype(int)]
    if game.num_players() == 2:  # Few games' tensors say whose turn it is.
        seen = np.concatenate([seen, np.full_like(seen[:1], player)])
    legal = np.zeros(game.num_distinct_actions(), bool)
    legal[state.legal_actions()] = True
    return seen, legal


class Game(gym.Env):
    def __init__(self, env: str, render_mode: str | None = None) -> None:
        name, self._opponent = _parse(env)
        self._game, self.render_mode = _load(name), render_mode
        self._two = self._game.num_players() == 2
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 1 if self._two else 8}
        seen, legal = observe(_settle(self._game.new_initial_state(), np.random.default_rng(0)))
        # With bounds, networks would centre these mostly empty planes, and see mostly -1.
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, seen.shape)
        self.action_space = gym.spaces.Discrete(len(legal))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[object, dict]:
        super().reset(seed=seed)
        rng = self.np_random
        self._state = _settle(self._game.new_initial_state(), rng)
        if self._two and self._opponent == "self":
            self._open_at_random()
        elif self._two and rng.random() < 0.5:
            self._reply()
        seen, legal = observe(self._state)
        return seen, {"action_mask": legal}

    def step(self, action: int) -> tuple[object, float, bool, bool, dict]:
        state, player = self._state, self._state.current_player()
        if action not in state.legal_actions():
            raise InputError(f"Action {action} is not among the legal {state.legal_actions()}.")
        before = state.returns()[player]
        _move(state, int(action), self.np_random)
        if self._two and self._opponent != "self" and not state.is_terminal():
            self._reply()
        (seen, legal), reward = observe(state), state.returns()[player] - before
        return seen, reward, state.is_terminal(), False, {"action_mask": legal}

    def render(self) -> np.ndarray:
        """OpenSpiel's own text for the position, one character to a cell."""
        image = PIL.Image.new("RGB", (400, 300), "white")
        pen, lines = PIL.ImageDraw.Draw(image), str(self._state).splitlines()
        cell = max(4, min(400 // (2 + max(map(len, lines))), 300 // (2 + len(lines))))
        for row, line in enumerate(lines, 1):
            for column, character in enumerate(line, 1):
                pen.text((column * cell, row * cell), character, "black", font_size=cell)
        return np.asarray(image)

    def _reply(self) -> None:
        state, rng = self._state, self.np_random
        if self._opponent == "mcts":
            spiel, seed = require("pyspiel", "games"), int(rng.integers(2**31))
            rollouts = spiel.RandomRolloutEvaluator(1, seed)
            bot = spiel.MCTSBot(
                self._game, rollouts, 2.0, _MCTS_SIMULATIONS, 1000, True, seed, False
            )
            action = bot.step(state)
        else:
            action = rng.choice(state.legal_actions())
        _move(state, int(action), rng)

    def _open_at_random(self) -> None:
        """Good players never reach the positions that a poor one's mistakes lead to."""
        rng = self.np_random
        for _ in range(
            rng.integers(min(self._game.max_game_length() * 2 // 3, _LONGEST_OPENING) + 1)
        ):
            after = self._state.clone()
            _move(after, int(rng.choice(after.legal_actions())), rng)
            if not after.is_terminal():
                self._state = after


def _parse(env: str) -> tuple[str, str]:
    name, at, opponent = env.removeprefix(PREFIX).partition("@")
    if at and opponent not in _OPPONENTS:
        raise unknown("opponent", opponent, _OPPONENTS)
    return name, opponent or "random"


@functools.cache
def _load(name: str) -> "pyspiel.Game":
    spiel = require("pyspiel", "games")
    kinds = {kind.short_name: kind for kind in spiel.registered_games()}
    if (short := name.partition("(")[0]) not in kinds:
        raise unknown("OpenSpiel game", short, kinds)
    try:
        game = spiel.load_game(name)
    except (spiel.SpielError, IndexError) as error:
        raise InputError(f"Cannot load the OpenSpiel game {name!r}: {error}") from error
    kind, two = game.get_type(), game.num_players() == 2
    faults = {
        "has more than two players": game.num_players() > 2,
        "has simultaneous moves": kind.dynamics != kind.Dynamics.SEQUENTIAL,
        "hides information": two and kind.information != kind.Information.PERFECT_INFORMATION,
        "is not zero-sum": two and kind.utility != kind.Utility.ZERO_SUM,
        "draws chance events of its own": kind.chance_mode == kind.ChanceMode.SAMPLED_STOCHASTIC,
        "has no observation tensor": not kind.provides_observation_tensor,
    }
    if fault := next((fault for fault, present in faults.items() if present), None):
        raise _unsupported(game, fault)
    rng = np.random.default_rng(0)
    for _ in range(5 * two):  # OpenSpiel does not say whether turns alternate, so try it.
        state = _settle(game.new_initial_state(), rng)
        while not state.is_terminal():
            _move(state, int(rng.choice(state.legal_actions())), rng)
    return game


def _move(state: "pyspiel.State", action: int, rng: np.random.Generator) -> None:
    player = state.current_player()
    state.apply_action(action)
    if _settle(state, rng).current_player() == player and state.num_players() == 2:
        raise _unsupported(state.get_game(), "lets a player move twice in a row")


def _settle(state: "pyspiel.State", rng: np.random.Generator) -> "pyspiel.State":
    """Let chance move until a player has to."""
    while state.is_chance_node():
        outcomes, odds = zip(*state.chance_outcomes(), strict=True)
        drawn = int(np.searchsorted(np.cumsum(odds), rng.random()))
        state.apply_action(outcomes[min(drawn, len(outcomes) - 1)])
    return state


def _unsupported(game: "pyspiel.Game", fault: str) -> InputError:
    return InputError(
        f"The game {game.get_type().short_name} {fault}. Supported are games for one player, and "
        "zero-sum games of perfect information in which two take turns."
    )
