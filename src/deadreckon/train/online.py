"""The trainer of every agent that learns by acting: collect a step, then make the updates due."""

import dataclasses
import logging
import math
from pathlib import Path
from typing import Any

import torch

from deadreckon.config.training import OffPolicyConfig, TransitionsConfig
from deadreckon.envs import atari
from deadreckon.envs.atari_scores import SCALES
from deadreckon.envs.goals import GoalRewards
from deadreckon.envs.step import Step
from deadreckon.envs.vector import Envs
from deadreckon.nn.encoders import example
from deadreckon.policy.teams import Teams
from deadreckon.replay.buffer import check_fits
from deadreckon.replay.hindsight import Hindsight
from deadreckon.replay.mixture import Mixture
from deadreckon.runtime import nested, ranks
from deadreckon.runtime.seeds import generator
from deadreckon.train import opponents
from deadreckon.train.agent import Agent, OffPolicyAgent
from deadreckon.train.agent_trainer import AgentTrainer
from deadreckon.train.building import build_agent
from deadreckon.train.collector import Collector
from deadreckon.train.environment import inspect_env, maker_for, spec_for
from deadreckon.train.evaluation import check_same_spaces
from deadreckon.train.logs import read_logs
from deadreckon.train.teams import TeamAgents
from deadreckon.train.trainer import Outcome
from deadreckon.types import Spec, StateDict, Values

_log = logging.getLogger("deadreckon")


class OnlineTrainer(AgentTrainer):
    """Steps are environment steps. A stride is one step of each row."""

    @property
    def envs(self) -> Envs:
        return self._envs

    def parts(self) -> StateDict:
        return super().parts() | self._collecting_parts()

    def validate(self) -> Values:
        if not (self._is_done or self._envs.can_spare):
            return {}
        ladder = opponents.ladder_score if self._is_self_play else None
        return {**super().validate(), **(ladder(self.policy, self.config) if ladder else {})}

    def test(self, folder: Path) -> Outcome:
        if not self._envs.is_batched:
            self._envs.close()  # There may be room for only so many copies, or only one robot.
        outcome, config = super().test(folder), self.config
        if self._is_self_play:
            outcome = outcome.with_metrics(**opponents.against_bots(self.policy, config))
        for name in config.log_info:
            if name not in self.collector.found_info and f"info/{name}" not in outcome.metrics:
                outcome = outcome.warning(f"log_info names {name!r}, which no info has had.")
        return self.agent.diagnose(self.source, outcome) if len(self.source) else outcome

    def _make_source(self) -> Any:
        config, source = self.config, self.agent.make_source()
        if isinstance(config, OffPolicyConfig):
            # Replay checks this too, but by then a folder would be bound to the bad setting.
            one = nested.take(nested.to_numpy(example(self.policy.observation_space)), 0)
            check_fits(config.replay_size, one)
        self.collector = self._make_collector()
        if not config.updates_by(math.ceil(self.total / self.stride) * self.stride):
            _log.warning("Nothing will be learned: %s.", config.before_learning)
        if isinstance(config, TransitionsConfig) and config.data:
            return Mixture(source, self._studied(read_logs(config)), config.data_share)
        return source

    def _build(self, kind: type[Agent], device: torch.device) -> Agent | TeamAgents:
        config: Any = self.config
        if isinstance(self.policy, Teams):
            members = [build_agent(kind, each, config, device) for each in self.policy.members]
            return TeamAgents(self.policy, members)
        agent = super()._build(kind, device)
        if "goals" in self.spec and isinstance(agent, OffPolicyAgent):
            agent.hindsight = Hindsight(GoalRewards(self._envs), config.hindsight)
        return agent

    def _open(self, plays_itself: bool) -> Spec:
        """Open the environments, and say what a policy has to know about them."""
        config, maker = self.config, maker_for(self.config)
        found = inspect_env(maker, config)
        self.env_resolved, self._solved_at = found.arguments, found.solved_at
        self._is_self_play = plays_itself and found.facts.get("players") == 2
        if self._is_self_play:
            maker = dataclasses.replace(maker, opponent="self")
        if config.env in SCALES:
            cut = {"max_episode_steps": atari.LONGEST_TRAINING_GAME, **maker.kwargs}
            maker = dataclasses.replace(maker, kwargs=cut)
        envs = Envs(maker, config.envs, seed=config.seed, workers=config.workers)
        self._envs = self._closing.enter_context(envs)
        spec = spec_for(config, found, envs)
        # Against an opponent that learns too, a higher score need not be a better policy.
        self.keeps_best = spec.get("interests", "shared") == "shared"
        if config.eval_env or config.eval_env_kwargs or "from_data" in spec:
            check_same_spaces(spec, config)
        return spec

    def _make_collector(self) -> Any:
        rng, agent = generator(self.config.seed, "explore", ranks.rank()), self.agent
        return Collector(self._envs, agent.explore, rng, agent.device, self.config.log_info)

    def _collecting_parts(self) -> StateDict:
        return {"envs": self._envs, "collector": self.collector}

    def _collect(self, step: int) -> Values:
        taken, values = self.collector.step(step)
        self._keep(atari.for_learning(taken) if self.config.env in SCALES else taken)
        return values

    def _keep(self, step: Step) -> None:
        self.source.add(step)
        self.agent.observe(step)
