"""The experiment of agents that learn from replay: collect, then make the updates owed."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from deadreckon.config.training import OffPolicyConfig, OnlineConfig
from deadreckon.envs.batch import Transition
from deadreckon.replay.buffer import Replay, check_fits
from deadreckon.runtime import nested
from deadreckon.train.environment import spaces_of
from deadreckon.train.protocols import OnlineAgent
from deadreckon.train.rl import RLExperiment, naming_what_to_lower
from deadreckon.types import Spec, StateDict, Values

__all__ = ["Online", "spaces_of"]

_log = logging.getLogger("deadreckon")


class Online(RLExperiment[OnlineConfig, OnlineAgent]):
    """Steps are environment steps. `build` makes the agent from (config, spec, device).

    The agent is scored in `config.env`, and also trains there unless `train_env` names another.
    """

    def __init__(
        self,
        config: OnlineConfig,
        device: torch.device,
        build: Callable[[Any, Spec, torch.device], OnlineAgent],
        train_env: str | None = None,
    ) -> None:
        super().__init__(config, device, build, train_env)
        try:
            # Replay checks this too, but by then a folder would be bound to the bad setting.
            check_fits(config.replay_size, nested.take(self._envs.observation, 0))
        except BaseException:
            self.close()
            raise
        if not config.updates_by(config.steps):
            _log.warning("Nothing will be learned: the warm-up takes %d steps.", config.warmup)
        self._overlaps = isinstance(config, OffPolicyConfig) and config.graphs
        self._replay = Replay(config.replay_size, seed=config.seed)

    def parts(self) -> StateDict:
        return {**super().parts(), "replay": self._replay}

    def advance(self, step: int) -> Values:
        with naming_what_to_lower(self._config):
            decision = self._explore(step)
            if not (self._overlaps and len(self._replay)):
                return {**self._collect(decision), **self._learn(step)}
            # The updates are only queued, so the device works on them while the environments step.
            # They never see this step, however long it takes.
            learned = self._learn(step)
            return {**self._collect(decision), **learned}

    def _store(self, transition: Transition, extras: Values) -> None:
        self._replay.add(*transition.for_replay, **extras)
        if hasattr(self.agent, "observe"):
            self.agent.observe(transition)

    def _learn(self, step: int) -> Values:
        values: dict[str, object] = {}
        for _ in range(self._config.updates_by(step) - self._config.updates_by(step - self.stride)):
            values |= self.agent.learn(self._replay)
        return values
