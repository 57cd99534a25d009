"""The trainer of an agent that learns from logs, and needs an environment only for a score."""

from pathlib import Path

import numpy as np
import torch

from deadreckon.config.training import OfflineConfig
from deadreckon.envs.step import TimeStep
from deadreckon.envs.vector import Envs
from deadreckon.policy.base import Policy
from deadreckon.policy.saved import SavedPolicy
from deadreckon.replay.source import ReplaySource
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import generator
from deadreckon.train.agent_trainer import AgentTrainer
from deadreckon.train.environment import inspect_env, maker_for, spec_for
from deadreckon.train.evaluation import check_same_spaces
from deadreckon.train.fingerprint import check_data
from deadreckon.train.logs import Logs, read_logs, spec_from
from deadreckon.train.trainer import Outcome, estimated
from deadreckon.types import Spec, Values

_MOST_STARTS = 256


class LogTrainer(AgentTrainer):
    """Steps are updates. Without an environment, the score is the agent's own estimate."""

    config: OfflineConfig

    def validate(self) -> Values:
        if self.config.env:
            return super().validate()
        return {"score": _estimate(self.policy, self.source).score}

    def test(self, folder: Path) -> Outcome:
        return super().test(folder) if self.config.env else _estimate(self.policy, self.source)

    def _open(self, plays_itself: bool) -> Spec:
        config, self._episodes = self.config, read_logs(self.config)
        self.keeps_best = bool(config.env)
        if not config.env:
            return {**spec_from(self._episodes), **config.spaces}
        found = inspect_env(maker := maker_for(config), config)
        self.env_resolved, self._solved_at = found.arguments, found.solved_at
        with Envs(maker, 1, seed=config.seed, workers=config.workers, split="validation") as envs:
            spec = spec_for(config, found, envs)
        if config.eval_env or config.eval_env_kwargs or "from_data" in spec:
            check_same_spaces(spec, config)
        return spec

    def _make_source(self) -> ReplaySource:
        return self._studied(vars(self).pop("_episodes"))


def estimate_saved(saved: SavedPolicy) -> Outcome:
    logs = Logs(read_logs(saved.config), saved.spec, 0, saved.module.device)
    if "data" not in saved.changed:
        check_data(saved, logs.fingerprint)
    return _estimate(saved.module, logs.source)


@torch.no_grad()
def _estimate(policy: Policy, logs: ReplaySource) -> Outcome:
    starts = logs.host.starts()
    seen = logs.host.observations(starts[:: 1 + len(starts) // _MOST_STARTS])
    timestep = TimeStep(seen, np.ones(len(nested.leaves(seen)[0]), bool)).to(policy.device)
    return estimated(policy.analyse(timestep, None, generator(0, "unused")).value, "return")
