"""The experiment of agents that learn by acting: collect, then make the updates owed."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from deadreckon.config.training import OnlineConfig
from deadreckon.envs import spaces
from deadreckon.envs.batch import Envs
from deadreckon.envs.episodes import Split
from deadreckon.errors import InputError
from deadreckon.policy.saved import SavedPolicy
from deadreckon.replay.buffer import Replay, check_fits
from deadreckon.runtime import nested, ranks
from deadreckon.runtime.seeds import generator
from deadreckon.train.evaluation import play
from deadreckon.train.protocols import OnlineAgent, Outcome, Policy, Values

_log = logging.getLogger("deadreckon")


def spaces_of(spec: Mapping[str, Any]) -> tuple[gym.Space, gym.Space]:
    """The observation and action spaces in an online experiment's `spec`."""
    return spaces.rebuild(spec["observation_space"]), spaces.rebuild(spec["action_space"])


def unfit_actions(need: str, env: str, actions: gym.Space) -> InputError:
    """The error for an agent that cannot take `actions`. `need` is such as "sac needs a Box"."""
    if isinstance(actions, gym.spaces.Discrete):
        advice = "Use dqn or muzero."
    elif not (isinstance(actions, gym.spaces.Box) and np.issubdtype(actions.dtype, np.floating)):
        advice = "Wrap it so that its actions are Discrete, for dqn, or a Box of floats, for sac."
    elif actions.is_bounded():
        advice = "Use sac or sampled-muzero."
    else:
        advice = "Wrap it so that its actions have finite bounds, and use sac."
    return InputError(f"{need}, and {env} has {actions}. {advice}")


class Online:
    """Steps are environment steps. `build` makes the agent from (config, spec, device).

    The agent is scored in `config.env`, and also trains there unless `train_env` names another.
    """

    def __init__(
        self,
        config: OnlineConfig,
        device: torch.device,
        build: Callable[[Any, Mapping[str, Any], torch.device], OnlineAgent],
        train_env: str | None = None,
    ) -> None:
        self._config = config
        env = train_env or config.env
        self._envs = Envs(env, config.envs, seed=config.seed, workers=config.workers)
        self.total, self.stride = config.steps, config.envs
        try:
            self.spec = {
                "observation_space": spaces.describe(self._envs.observation_space),
                "action_space": spaces.describe(self._envs.action_space),
            }
            # Replay checks this too, but by then a folder would be bound to the bad setting.
            check_fits(config.replay_size, nested.take(self._envs.observation, 0))
            self._agent = build(config, self.spec, device)
        except BaseException:
            self.close()
            raise
        if not self._updates_by(config.steps):
            _log.warning("Nothing will be learned: the warm-up takes %d steps.", config.warmup)
        self.policy = self._agent.policy
        self._replay = Replay(config.replay_size, seed=config.seed)
        self._rng = generator(config.seed, "explore", ranks.rank())
        self._carried: dict[str, Any] = {"memory": None}

    def parts(self) -> dict[str, Any]:
        ours = {"envs": self._envs, "replay": self._replay, "explore": self._rng}
        return {**self._agent.parts(), **ours, "carried": self._carried}

    def advance(self, step: int) -> Values:
        decision = self._agent.explore(
            self._envs.situation, self._carried["memory"], self._rng, step
        )
        self._carried["memory"] = decision.memory
        taken = self._envs.step(decision.action)
        self._replay.add(*taken.for_replay, **decision.notes)
        values = dict(decision.metrics)
        if taken.returns:
            values |= {
                "episode/return": fmean(taken.returns),
                "episode/length": fmean(taken.lengths),
            }
        for _ in range(self._updates_by(step) - self._updates_by(step - self.stride)):
            values |= self._agent.learn(self._replay)
        return values

    def evaluate(self) -> Values:
        config = self._config
        outcome = _measure(self.policy, config, config.eval_episodes, "validation", config.seed)
        return {"score": outcome.score}

    def conclude(self, folder: Path) -> Outcome:
        config = self._config
        return _measure(
            self.policy, config, config.test_episodes, "test", config.seed, config.video
        )

    def close(self) -> None:
        self._envs.close()

    def _updates_by(self, step: int) -> int:
        return int(max(0, step - self._config.warmup) * self._config.updates_per_step)


def assess(saved: SavedPolicy, *, episodes: int | None, seed: int | None, video: bool) -> Outcome:
    """Score a saved policy. With the run's own episodes and seed, that repeats its final score."""
    config = saved.config
    seed = config.seed if seed is None else seed
    return _measure(saved.module, config, episodes or config.test_episodes, "test", seed, video)


def _measure(
    policy: Policy,
    config: OnlineConfig,
    episodes: int,
    split: Split,
    seed: int,
    video: bool = False,
) -> Outcome:
    return play(
        policy,
        config.env,
        episodes,
        split=split,
        seed=seed,
        limit=config.episode_limit,
        video=video,
        workers=config.workers,
    ).outcome()
