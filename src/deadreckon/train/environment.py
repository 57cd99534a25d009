"""The environment that an online config describes."""

from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from deadreckon.config.training import RLConfig
from deadreckon.envs import spaces
from deadreckon.envs.actions import DISCRETE
from deadreckon.envs.arguments import resolved_arguments
from deadreckon.envs.episodes import Episodes, open_episodes
from deadreckon.envs.making import EnvMaker
from deadreckon.envs.pool import Pool
from deadreckon.errors import InputError
from deadreckon.games.environment import Game
from deadreckon.runtime.seeds import preserve_rng
from deadreckon.types import Record, Spec


class Inspected(NamedTuple):
    observation_space: gym.Space
    action_space: gym.Space
    arguments: Record
    players: int


def maker_for(config: RLConfig, opponent: str | None = None) -> EnvMaker:
    return EnvMaker(config.env, config.env_kwargs, config.wrappers, opponent=opponent)


def inspect_env(env: EnvMaker, workers: int = 0) -> Inspected:
    """Open one copy, look at it and close it. With `workers`, that happens in one of those."""
    with preserve_rng(), Pool([partial(open_episodes, env, "train", (0,))], workers, (0,)) as pool:
        return pool.call(_inspect, {0: ()})[0]


def spaces_of(spec: Spec) -> tuple[gym.Space, gym.Space]:
    """The observation and action spaces in an online experiment's `spec`."""
    return spaces.rebuild(spec["observation_space"]), spaces.rebuild(spec["action_space"])


def unfit_actions(need: str, env: str, actions: gym.Space) -> InputError:
    """The error for an agent that cannot take `actions`. `need` is such as "sac needs a Box"."""
    if isinstance(actions, DISCRETE):
        advice = "Use dqn, ppo or muzero."
    elif not (isinstance(actions, gym.spaces.Box) and np.issubdtype(actions.dtype, np.floating)):
        advice = "Wrap it so that its actions are discrete, or a Box of floats."
    elif actions.is_bounded():
        advice = "Use sac, ppo or sampled-muzero."
    else:
        advice = "Use ppo, or wrap it so that its actions have finite bounds and use sac."
    return InputError(f"{need}, and {env} has {actions}. {advice}")


def _inspect(episodes: Episodes) -> Inspected:
    env = episodes.env
    players = env.unwrapped.rules.game._players if isinstance(env.unwrapped, Game) else 1
    return Inspected(episodes.observation_space, env.action_space, resolved_arguments(env), players)
