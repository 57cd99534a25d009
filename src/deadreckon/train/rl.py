"""What the experiments of agents that learn by acting share: environments, and evaluation."""

import abc
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, Generic, TypeVar

import torch

from deadreckon.config.training import RLConfig
from deadreckon.envs import atari100k, spaces
from deadreckon.envs.atari_scores import SCALES
from deadreckon.envs.batch import Envs, Transition
from deadreckon.envs.making import EnvMaker
from deadreckon.errors import RunError
from deadreckon.runtime import ranks
from deadreckon.runtime.seeds import generator
from deadreckon.train.environment import inspect_env, maker_for
from deadreckon.train.evaluation import evaluate
from deadreckon.train.media import optional
from deadreckon.train.protocols import Decision, Outcome, RLAgent
from deadreckon.train.random_play import beside_random_play
from deadreckon.types import Spec, StateDict, Values

Config = TypeVar("Config", bound=RLConfig)
Agent = TypeVar("Agent", bound=RLAgent)

_log = logging.getLogger("deadreckon")
_ALSO_VALIDATED = "success_rate", "human_normalised_score"


class RLExperiment(abc.ABC, Generic[Config, Agent]):
    """Steps are environment steps. `build` makes the agent from (config, spec, device).

    The agent is scored in `config.env`, and also trains there unless `train_env` names another.
    """

    _plays_itself = False
    """Whether it trains on both sides of a game for two. It is scored against the opponent."""

    def __init__(
        self,
        config: Config,
        device: torch.device,
        build: Callable[[Any, Spec, torch.device], Agent],
        train_env: str | None = None,
    ) -> None:
        self._config, self._maker = config, maker_for(config)
        self._inspected = inspect_env(self._maker, config.workers)
        self.env_resolved = self._inspected.arguments
        _warn_of_normalisers([wrapper["class"] for wrapper in self.env_resolved["wrappers"]])
        if len(self._maker.lanes) > config.envs:
            counts = len(self._maker.lanes), config.envs
            _log.warning("The vector environment has %d copies, and envs takes %d.", *counts)
        maker = (
            EnvMaker(train_env, config.env_kwargs, config.wrappers) if train_env else self._maker
        )
        if self._plays_itself and self._inspected.players == 2:
            maker = dataclasses.replace(maker, opponent="self")
        if config.env in SCALES:
            cut = {"max_episode_steps": atari100k.LONGEST_TRAINING_GAME, **maker.kwargs}
            maker = dataclasses.replace(maker, kwargs=cut)
        self._envs = Envs(maker, config.envs, seed=config.seed, workers=config.workers)
        self.total, self.stride = config.steps, config.envs
        try:
            self.spec: Spec = {
                "observation_space": spaces.describe(self._envs.observation_space),
                "action_space": spaces.describe(self._envs.action_space),
                **self._more_spec(),
            }
            with naming_what_to_lower(config):
                self.agent = build(config, self.spec, device)
        except BaseException:
            self.close()
            raise
        self.policy = self.agent.policy
        self._rng = generator(config.seed, "explore", ranks.rank())
        self._carried: StateDict = {"memory": None}

    def parts(self) -> StateDict:
        ours = {"envs": self._envs, "explore": self._rng, "carried": self._carried}
        return {**self.agent.parts(), **ours}

    @abc.abstractmethod
    def advance(self, step: int) -> Values:
        """Take a step in each environment, and do the learning that is then due."""

    def evaluate(self) -> Values:
        with optional("validation score"), naming_what_to_lower(self._config):
            outcome = evaluate(self.policy, self._maker, self._config, "validation")
            shown = {k: v for k, v in outcome.metrics.items() if k in _ALSO_VALIDATED}
            return {"score": outcome.score, **shown}
        return {}

    def conclude(self, folder: Path) -> Outcome:
        self._envs.close()  # A simulator may allow only so many copies at once.
        with naming_what_to_lower(self._config):
            outcome = evaluate(self.policy, self._maker, self._config, "test")
        with optional("score of random play"):
            return beside_random_play(outcome, self._envs.action_space, self._maker, self._config)
        return outcome

    def close(self) -> None:
        self._envs.close()

    @abc.abstractmethod
    def _store(self, transition: Transition, extras: Values) -> None:
        """Keep a step to learn from, with the extra fields of the agent's `Decision`."""

    def _more_spec(self) -> Spec:
        """What else the agent has to know about the environment."""
        return {}

    def _explore(self, step: int) -> Decision:
        decision = self.agent.explore(self._envs.timestep, self._carried["memory"], self._rng, step)
        self._carried["memory"] = decision.memory
        return decision

    def _collect(self, decision: Decision) -> Values:
        taken = self._envs.step(decision.action)
        self._store(atari100k.for_learning(taken), decision.notes)
        values = dict(decision.metrics)
        if taken.returns:
            values["episode/return"] = fmean(taken.returns)
            values["episode/length"] = fmean(taken.lengths)
        if taken.successes:
            values["episode/success_rate"] = fmean(taken.successes)
        return values


@contextlib.contextmanager
def naming_what_to_lower(config: RLConfig) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        applies = {
            "batch_size": True,
            "unroll": True,
            "reanalyse_batch": getattr(config, "reanalyses_in_bulk", False),
            "replay_size": getattr(config, "graphs", False),
            "rollout_size": True,
            "envs": True,
            "eval_envs": True,
        }
        values = {name: getattr(config, name, None) for name in applies if applies[name]}
        named = ", ".join(f"{name} ({value})" for name, value in values.items() if value)
        raise RunError(f"The device ran out of memory. Lower one of: {named}.") from error


def _warn_of_normalisers(wrappers: list[str]) -> None:
    for name in sorted({"NormalizeObservation", "NormalizeReward"}.intersection(wrappers)):
        _log.warning(
            "%s keeps statistics in each copy of the environment. They are no part of the policy, "
            "and every evaluation starts them afresh, so its scores may mislead.",
            name,
        )
