"""Scoring an online agent's policy by its mean return."""

import dataclasses
from functools import partial

import gymnasium as gym
import numpy as np

from deadreckon.config.training import RLConfig
from deadreckon.envs.atari_scores import SCALES, human_normalised
from deadreckon.envs.episodes import Split
from deadreckon.envs.making import EnvMaker
from deadreckon.errors import InputError
from deadreckon.policy.saved import SavedPolicy
from deadreckon.stats import mean_interval
from deadreckon.train.environment import inspect_env, maker_for, spaces_of
from deadreckon.train.protocols import Outcome, Policy
from deadreckon.train.rollouts import run_episodes
from deadreckon.train.video import record_video


def evaluate(policy: Policy, env: EnvMaker, config: RLConfig, split: Split) -> Outcome:
    """On validation or test starts, with the episodes, seed and video that `config` asks for."""
    count = config.test_episodes if split == "test" else config.eval_episodes
    options = {"seed": config.seed, "limit": config.episode_limit, "workers": config.workers}
    copies = config.eval_envs or config.envs
    found = run_episodes(policy, env, count, split=split, copies=copies, camera=None, **options)
    score = float(found.returns.mean())
    extras = {"success_rate": float(found.successes.mean())} if found.reports_success else {}
    if config.env in SCALES:
        extras["human_normalised_score"] = human_normalised(config.env, score)
    return Outcome(
        score=score,
        interval=mean_interval(found.returns) if count > 1 else None,
        measure=f"mean return over {count} episode{'s' * (count > 1)}",
        metrics={
            "episodes": count,
            "mean_length": float(found.lengths.mean()),
            "episodes_cut": int(found.cut.sum()),
            **extras,
        },
        media={"episode": partial(record_video, policy, env, **options)} if config.video else {},
    )


def evaluate_saved(
    saved: SavedPolicy, *, episodes: int | None, seed: int | None, video: bool
) -> Outcome:
    """With the run's own episodes and seed, this repeats its final score."""
    config = dataclasses.replace(
        saved.config,
        test_episodes=episodes or saved.config.test_episodes,
        seed=saved.config.seed if seed is None else seed,
        video=video,
    )
    env = maker_for(config)
    observations, actions = spaces_of(saved.spec)
    found = inspect_env(env, config.workers)
    if found.action_space != actions or _layout(found.observation_space) != _layout(observations):
        raise InputError(
            f"The policy observes {observations} and acts in {actions}, but {config.env} has "
            f"{found.observation_space} and {found.action_space}."
        )
    return evaluate(saved.module, env, config, "test")


def _layout(space: gym.Space) -> object:
    """What a network's inputs depend on. The bounds of a Box may differ."""
    if isinstance(space, gym.spaces.Dict):
        return {str(key): _layout(inner) for key, inner in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return [*map(_layout, space)]
    return (space.shape, space.dtype == np.uint8) if isinstance(space, gym.spaces.Box) else space
