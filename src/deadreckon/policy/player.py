"""A saved policy of any agent as a player of a game for two."""

from collections.abc import Sequence

import numpy as np

from deadreckon.envs.batch import TimeStep
from deadreckon.envs.making import EnvMaker, split_opponent
from deadreckon.envs.spaces import rebuild
from deadreckon.errors import InputError
from deadreckon.games.base import Game
from deadreckon.games.rules import Rules, observe
from deadreckon.policy.actor import Analysis
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import nested


def game_of(saved: SavedPolicy) -> EnvMaker:
    """What a policy was trained on, whoever its opponent was."""
    if not hasattr(saved.config, "env_kwargs"):
        raise InputError(f"{saved.folder} is a {saved.agent} policy, which plays no game.")
    return EnvMaker(split_opponent(saved.config.env)[0], saved.config.env_kwargs)


def rules_for_two(game: EnvMaker) -> Rules:
    if (rules := game.rules()) is None or rules.game._players != 2:
        raise InputError(f"{game.source} is not a game for two.")
    return rules


class SavedPlayer:
    def __init__(self, saved: SavedPolicy, rules: Rules) -> None:
        game_of(saved)
        if saved.config.wrappers or getattr(saved.config, "frame_stack", 1) > 1:
            raise InputError(
                f"{saved.folder} was trained with wrappers or a frame_stack, so it cannot judge a "
                "position on its own."
            )
        seen, moves = (rebuild(saved.spec[name]) for name in ("observation_space", "action_space"))
        if (seen.shape, moves) != (rules.observation_space.shape, rules.action_space):
            raise InputError(f"{saved.folder} was trained on another game than {rules.game._name}.")
        self._module, self._game = saved.module, rules.game
        self._takes_states = getattr(saved.config, "plans_with_rules", False)
        if self._takes_states:
            self._module.rules = rules

    def __call__(self, states: Sequence[object], rng: np.random.Generator) -> np.ndarray:
        if self._takes_states:
            return self._module.choose(states, rng)
        return self._module.act(timestep_of(self._game, states), None, rng)[0]

    def analyse(self, state: object, rng: np.random.Generator) -> Analysis:
        if self._takes_states:
            return nested.take(self._module.analyse([state], rng), 0)
        return nested.take(self._module.analyse(timestep_of(self._game, [state]), None, rng), 0)


def timestep_of(game: Game, states: Sequence[object]) -> TimeStep:
    """Positions as an agent without the rules sees them."""
    seen, legal = nested.stack([observe(game, state) for state in states])
    return TimeStep(observation=seen, first=np.ones(len(states), bool), legal=legal)
