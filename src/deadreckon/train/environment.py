"""The environments that a config describes: one to train in, and one to be scored in."""

from typing import Any, NamedTuple

import gymnasium as gym

from deadreckon.config.training import RLConfig
from deadreckon.envs.arguments import resolved_arguments
from deadreckon.envs.instances import borrowed
from deadreckon.envs.making import EnvMaker
from deadreckon.envs.normalising import had_normaliser
from deadreckon.envs.simulator import attribute
from deadreckon.envs.vector import Envs
from deadreckon.envs.wrapper_state import layers_of
from deadreckon.games.base import Board
from deadreckon.games.environment import Game
from deadreckon.runtime.seeds import preserve_rng, seed_all
from deadreckon.types import Record


class Inspected(NamedTuple):
    observation_space: gym.Space
    action_space: gym.Space
    arguments: Record
    players: int
    flags: dict[str, bool]  # For a policy's spec.
    solved_at: float | None  # Its reward_threshold.


def maker_for(config: RLConfig, opponent: str | None = None) -> EnvMaker:
    raw = "normalising wrappers" not in config.kept
    return EnvMaker(config.env, config.env_kwargs, config.wrappers, opponent, config.envs, raw)


def evaluation_maker(config: RLConfig) -> EnvMaker:
    """The wrappers apply in another environment too, but the arguments do not."""
    maker = maker_for(config)
    maker.source = config.eval_env or config.env
    maker.kwargs = {**({} if config.eval_env else config.env_kwargs), **config.eval_env_kwargs}
    return maker


def inspect_env(env: EnvMaker, config: RLConfig) -> Inspected:
    """Open one copy, look at it and close it. With `workers`, that happens in one of those."""
    with preserve_rng():
        seed_all(config.seed)
        with Envs(env, 1, seed=config.seed, workers=config.workers, split="validation") as envs:
            return Inspected(envs.observation_space, envs.action_space, *envs.inspect(_inspect))


def rows_of(config: RLConfig) -> int | None:
    """How many rows the environment has by itself, if it is a batched simulator."""
    maker = maker_for(config)
    maker.prefers_own_size = True
    with preserve_rng():
        seed_all(config.seed)
        with borrowed(maker) as instance:
            if instance is None:
                maker.make().close()  # The copy that showed what it is.
                return None
            return attribute(instance.env, "num_envs")


def _inspect(env: Any) -> tuple[Record, int, dict[str, bool], float | None]:
    *_, inner = layers_of(env)
    players = inner.rules.game._players if isinstance(inner, Game) else 1
    flags = {
        "board": isinstance(attribute(env, "observation_space"), Board),
        "standardise": had_normaliser(env),
    }
    solved_at = getattr(attribute(env, "spec"), "reward_threshold", None)
    return resolved_arguments(env), players, flags, solved_at
