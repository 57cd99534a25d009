"""The experiment of on-policy agents: collect a rollout, learn from it, and drop it."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from deadreckon.config.training import OnPolicyConfig
from deadreckon.envs.batch import Transition
from deadreckon.replay.rollout import Rollout, RolloutBuffer
from deadreckon.train.protocols import OnPolicyAgent
from deadreckon.train.rl import RLExperiment, naming_what_to_lower
from deadreckon.types import Spec, StateDict, Values

_log = logging.getLogger("deadreckon")


class OnPolicy(RLExperiment[OnPolicyConfig, OnPolicyAgent]):
    """A stride is one step of each environment, so a run can stop anywhere in a rollout.

    A rollout that is unfinished when the run ends stays in the checkpoint, for an extension.
    """

    def __init__(
        self,
        config: OnPolicyConfig,
        device: torch.device,
        build: Callable[[Any, Spec, torch.device], OnPolicyAgent],
    ) -> None:
        super().__init__(config, device, build)
        if not config.rollouts_by(config.steps):
            _log.warning("Nothing will be learned: a rollout takes %d steps.", config.rollout_size)
        self._buffer = RolloutBuffer()

    def parts(self) -> StateDict:
        return {**super().parts(), "rollout": self._buffer}

    def advance(self, step: int) -> Values:
        with naming_what_to_lower(self._config):
            values = self._collect(self._explore(step))
            if len(self._buffer) < self._config.rollout_length:
                return values
            return {**values, **self.agent.learn(self._buffer.drain())}

    def _store(self, transition: Transition, extras: Values) -> None:
        ends = transition.terminated, transition.truncated
        self._buffer.add(Rollout(extras, transition.reward, transition.next_observation, *ends))
