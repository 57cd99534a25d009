"""A saved policy of any agent as a player of a game for two."""

from collections.abc import Sequence

import numpy as np
import torch

from deadreckon.arrays import host
from deadreckon.envs.making import EnvMaker, split_opponent
from deadreckon.envs.spaces import rebuild
from deadreckon.envs.step import TimeStep
from deadreckon.errors import InputError
from deadreckon.games.base import Game
from deadreckon.games.rules import Rules, observe
from deadreckon.policy.base import Analysis, Policy
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import nested


def game_of(saved: SavedPolicy) -> EnvMaker:
    """What a policy was trained on, whoever its opponent was."""
    if not hasattr(saved.config, "env_kwargs"):
        raise InputError(f"{saved.folder} is a {saved.agent} policy, which plays no game.")
    if "samples" in saved.spec:
        raise InputError(
            f"The game of {saved.folder} hides information, and this command is for those that do "
            "not. Score the policy with deadreckon eval."
        )
    return EnvMaker(split_opponent(saved.config.env)[0], saved.config.env_kwargs)


def rules_for_two(game: EnvMaker) -> Rules:
    if (rules := game.rules()) is None or rules.players != 2:
        raise InputError(f"{game.source} is not a game for two.")
    return rules


class SavedPlayer:
    def __init__(self, saved: SavedPolicy, rules: Rules) -> None:
        game_of(saved)
        module = saved.module.members[0] if "teams" in saved.spec else saved.module
        if saved.config.wrappers or not module.is_reactive:
            raise InputError(
                f"{saved.folder} was trained with wrappers, a frame_stack or a memory, so it "
                "cannot judge a position on its own."
            )
        seen, moves = (rebuild(module.spec[name]) for name in ("observation_space", "action_space"))
        if (seen.shape, moves) != (rules.observation_space.shape, rules.action_space):
            raise InputError(f"{saved.folder} was trained on another game than {rules.game._name}.")
        self._module, self._game = module, rules.game
        if saved.config.plans_with_rules:
            self._module.rules = rules

    def __call__(self, states: Sequence[object], rng: np.random.Generator) -> np.ndarray:
        return moves_of(self._module, self._game, states, rng)

    @torch.no_grad()
    def analyse(self, state: object, rng: np.random.Generator) -> Analysis:
        found = self._module.analyse(_timestep(self._module, self._game, [state]), None, rng)
        return nested.take(nested.to_numpy(found), 0)


@torch.no_grad()
def moves_of(
    policy: Policy,
    game: Game,
    states: Sequence[object],
    rng: np.random.Generator,
    sample: bool = False,
) -> np.ndarray:
    return host(policy.act(_timestep(policy, game, states), None, rng, sample)[0])


def _timestep(policy: Policy, game: Game, states: Sequence[object]) -> TimeStep:
    """Positions as they are, or as an agent without the rules sees them."""
    first = np.ones(len(states), bool)
    if policy.config.plans_with_rules:
        return TimeStep(states, first)
    seen, legal = nested.stack([observe(game, state) for state in states])
    return nested.to_device(TimeStep(seen, first, legal), policy.device)
