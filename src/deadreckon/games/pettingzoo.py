"""PettingZoo's turn-based environments as games.

Copying one resets it, so a state is the moves so far, and the environment plays them again.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from deadreckon.games.base import Game, unsupported
from deadreckon.games.rules import LONGEST

if TYPE_CHECKING:
    from pettingzoo import AECEnv


class AECState(NamedTuple):
    moves: tuple[int, ...]
    player: int
    legal: list[int]
    observation: np.ndarray
    result: float | None


class ZooGame(Game[AECState]):
    """Boards have their planes last there, and first here."""

    players = 2

    def __init__(self, env: "AECEnv") -> None:
        self._env, self._agents = env, env.possible_agents
        if not hasattr(env, "last") or env.metadata.get("is_parallelizable"):
            raise unsupported(self._name, "has simultaneous moves")
        if len(self._agents) != 2:
            raise unsupported(self._name, f"has {len(self._agents)} players")
        first, second = map(env.action_space, self._agents)
        if not isinstance(first, gym.spaces.Discrete) or first != second or first.start:
            raise unsupported(self._name, f"has the actions {first} and {second}, not one Discrete")
        self.actions = int(first.n)
        self._restart(0)
        self._start = self._turn()
        self._check_certain()

    def start(self) -> AECState:
        return self._start

    def player(self, state: AECState) -> int:
        return state.player

    def legal(self, state: AECState) -> Sequence[int]:
        return state.legal

    def step(self, state: AECState, action: int) -> AECState:
        if state.moves[: len(self._moves)] != self._moves:
            self._restart(0)
        for move in (*state.moves[len(self._moves) :], action):
            self._play(move)
        return self._turn()

    def result(self, state: AECState) -> float | None:
        return state.result

    def observe(self, state: AECState) -> np.ndarray:
        return state.observation

    def render(self, state: AECState) -> str:
        """The observation. A board's cell shows its first plane that is set."""
        if (seen := state.observation).ndim < 3:
            return str(seen)
        marks = np.array([*map(str, range(len(seen)))])
        if len(seen) == 2:  # The mover's stones, then the other's.
            marks = np.roll(["x", "o"], state.player)
        return "\n".join(map(" ".join, np.where(seen.any(0), marks[seen.argmax(0)], ".")))

    @property
    def _name(self) -> str:
        return self._env.metadata.get("name", type(self._env.unwrapped).__name__)

    def _restart(self, seed: int) -> None:
        self._env.reset(seed=seed)
        self._moves: tuple[int, ...] = ()
        self._earned = np.zeros(2)

    def _play(self, action: int) -> None:
        self._env.step(action)
        self._moves += (action,)
        self._earned += [self._env.rewards.get(agent, 0) for agent in self._agents]

    def _turn(self) -> AECState:
        seen, _, terminated, truncated, info = self._env.last()
        mask = info.get("action_mask", np.ones(self.actions))
        if isinstance(seen, Mapping):
            seen, mask = seen["observation"], seen.get("action_mask", mask)
        seen, result = np.array(seen, np.float32, ndmin=1), None
        if terminated or truncated:
            if not np.isclose(self._earned.sum(), 0):
                raise unsupported(self._name, f"is not zero-sum: it paid {self._earned.tolist()}")
            result = float(np.sign(self._earned[0]))
        player, legal = self._agents.index(self._env.agent_selection), np.flatnonzero(mask).tolist()
        planes = np.moveaxis(seen, -1, 0) if seen.ndim == 3 else seen
        return AECState(self._moves, player, legal, planes, result)

    def _check_certain(self) -> None:
        """With one seed, a search would know every card and every throw to come."""
        rng = np.random.default_rng(0)
        for seed in range(1, 6):
            turns = [self._start]
            while turns[-1].result is None and turns[-1].legal and len(turns) < LONGEST:
                turns.append(self.step(turns[-1], int(rng.choice(turns[-1].legal))))
            self._restart(seed)
            for turn in turns:
                if turn.moves:
                    self._play(turn.moves[-1])
                if not data_equivalence(turn, self._turn(), exact=True):
                    raise unsupported(self._name, "hides information, or draws chance by itself")
            self._restart(0)
