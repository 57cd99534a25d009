"""The environments that a config describes: one to train in, and one to be scored in."""

import contextlib
from typing import Any, NamedTuple

import gymnasium as gym

from deadreckon.config.training import OfflineConfig, OnPolicyConfig, RLConfig
from deadreckon.envs import spaces
from deadreckon.envs.arguments import resolved_arguments
from deadreckon.envs.faults import blame
from deadreckon.envs.goals import has_goals
from deadreckon.envs.instances import borrowed
from deadreckon.envs.making import EnvMaker
from deadreckon.envs.normalising import had_normaliser
from deadreckon.envs.seats import Seats
from deadreckon.envs.simulator import attribute
from deadreckon.envs.vector import Envs
from deadreckon.envs.wrapper_state import layers_of
from deadreckon.errors import InputError
from deadreckon.games.base import Board
from deadreckon.games.environment import Game as GameEnv
from deadreckon.runtime.seeds import preserve_rng, seed_all
from deadreckon.train.episodes import declared_limit
from deadreckon.types import Record


class Inspected(NamedTuple):
    observation_space: gym.Space
    action_space: gym.Space
    arguments: Record
    flags: dict[str, bool]  # For a policy's spec.
    solved_at: float | None  # Its reward_threshold.
    facts: Record  # As `Recipe.for_env` takes them.


def maker_for(config: RLConfig, opponent: str | None = None) -> EnvMaker:
    raw, always_two = "normalising wrappers" not in config.kept, "games for two" in config.kept
    maker = EnvMaker(config.env, config.env_kwargs, config.wrappers, opponent, config.envs, raw)
    maker.seats, maker.always_two = (
        isinstance(config, OnPolicyConfig) and not always_two,
        always_two,
    )
    return maker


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


def spec_for(config: RLConfig, found: Inspected, envs: Envs) -> Record:
    """What a policy has to know about its environments."""
    flags = {**found.flags, "masked": envs.timestep.legal is not None}
    spec = {
        "observation_space": spaces.describe(envs.observation_space),
        "action_space": spaces.describe(envs.action_space),
        "players": 1,
        **{name: True for name, is_set in flags.items() if is_set},
        **{name: fact for name, fact in found.facts.items() if name not in ("goals", "limit")},
    }
    for each in spec.get("teams", [spec]):
        groups = each["observation_space"].get("spaces", ())
        if config.privileged and "policy" in groups and "critic" in groups:
            each["privileged"] = True
    if getattr(config, "hindsight", 0) and "privileged" not in spec and "goals" in found.facts:
        spec["goals"] = True
    if isinstance(config, OfflineConfig) and config.spaces:
        spec |= {**config.spaces, "from_data": True}
    return spec


def first_look(config: RLConfig) -> tuple[int | None, Record]:
    """How many rows the environment has by itself if it is a batched simulator, and its `facts`."""
    maker = maker_for(config)
    maker.prefers_own_size = True
    with preserve_rng():
        seed_all(config.seed)
        with borrowed(maker) as instance:
            if instance is not None:
                return attribute(instance.env, "num_envs"), _facts(instance.env)
            with contextlib.closing(maker.make()) as env:  # The copy that showed what it is.
                return None, _facts(env)


def _inspect(env: Any) -> tuple[Record, dict[str, bool], float | None, Record]:
    flags = {
        "board": isinstance(attribute(env, "observation_space"), Board),
        "standardise": had_normaliser(env),
    }
    solved_at = getattr(attribute(env, "spec"), "reward_threshold", None)
    return resolved_arguments(env), flags, solved_at, _facts(env)


def _facts(env: Any) -> Record:
    *_, inner = layers_of(env)
    if isinstance(inner, GameEnv):
        return {"players": inner.rules.players}
    if not isinstance(inner, Seats):
        return {
            k: v for k, v in {"goals": has_goals(env), "limit": declared_limit(env)}.items() if v
        }
    try:
        return {"players": len(inner.table.agents), **inner.describe()}
    except InputError:
        raise
    except Exception as error:
        raise blame(error) from error
