"""Random play: the score that a run has to beat before it has learned anything."""

import dataclasses

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from deadreckon.config.training import RLConfig
from deadreckon.envs.actions import DISCRETE, DiscreteActions
from deadreckon.envs.batch import TimeStep
from deadreckon.envs.making import EnvMaker
from deadreckon.runtime.nested import Nested
from deadreckon.train.evaluation import evaluate
from deadreckon.train.protocols import Outcome


class RandomPolicy:
    """Draws uniformly among the legal actions."""

    def __init__(self, space: gym.Space) -> None:
        self._space = space
        self._discrete = DiscreteActions(space) if isinstance(space, DISCRETE) else None

    def act(
        self, timestep: TimeStep, memory: Nested, rng: np.random.Generator
    ) -> tuple[Nested, None]:
        count, actions = len(timestep.first), self._discrete
        if actions is None:
            space = batch_space(self._space, count)
            space.seed(int(rng.integers(2**31)))
            return space.sample(), None
        scores, legal = rng.random((count, sum(actions.branches))), actions.legal(timestep.legal)
        return actions.to_env(actions.argmax(scores if legal is None else scores + legal)), None


def beside_random_play(
    outcome: Outcome, actions: gym.Space, env: EnvMaker, config: RLConfig
) -> Outcome:
    """Add random play's score on the first test starts, and a warning if it is as good."""
    if not (episodes := min(config.test_episodes, config.random_episodes)):
        return outcome
    brief = dataclasses.replace(config, test_episodes=episodes)
    random = evaluate(RandomPolicy(actions), env, brief, "test")
    outcome = dataclasses.replace(
        outcome, metrics={**outcome.metrics, "random_score": random.score}
    )
    if outcome.score > (random.interval[1] if random.interval else random.score):
        return outcome
    return outcome.warning(
        f"The policy is no better than random play, within the noise: {outcome.score:.4g} against "
        f"{random.score:.4g}. Train for more steps, or check the rewards."
    )
