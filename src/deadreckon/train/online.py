"""The trainer of every agent that learns by acting: collect a step, then make the updates due."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from deadreckon.config.training import OffPolicyConfig, RLConfig
from deadreckon.envs import atari100k, spaces
from deadreckon.envs.atari_scores import SCALES
from deadreckon.envs.goals import GoalRewards
from deadreckon.envs.step import Step
from deadreckon.envs.vector import Envs
from deadreckon.errors import RunError
from deadreckon.nn.encoders import example
from deadreckon.nn.precision import fastest_products
from deadreckon.policy.base import Policy
from deadreckon.policy.teams import Teams, build_policy
from deadreckon.replay.buffer import check_fits
from deadreckon.replay.hindsight import Hindsight
from deadreckon.runtime import nested, ranks
from deadreckon.runtime.seeds import generator
from deadreckon.train import graphs, opponents
from deadreckon.train.agent import Agent, OffPolicyAgent
from deadreckon.train.building import build_agent, load_pretrained
from deadreckon.train.collector import Collector
from deadreckon.train.environment import inspect_env, maker_for
from deadreckon.train.evaluation import always_scores, beside_baselines, check_same_spaces, evaluate
from deadreckon.train.media import optional
from deadreckon.train.teams import TeamAgents
from deadreckon.train.trainer import Outcome, Trainer, revalidation_seed
from deadreckon.types import Spec, StateDict, Values

_log = logging.getLogger("deadreckon")
_ALSO_VALIDATED = "success_rate", "human_normalised_score", "info/"
_FEWEST_TO_COMPARE = 20


class OnlineTrainer(Trainer):
    """Steps are environment steps. A stride is one step of each row."""

    _is_done = True

    def __init__(
        self,
        config: RLConfig,
        device: torch.device,
        policy: Callable[[Any, Spec], Policy],
        agent: type[Agent],
    ) -> None:
        self.config, self.total, self.stride = config, config.steps, config.stride
        self._closing, self._is_captured = contextlib.ExitStack(), not config.graphs
        if config.graphs:
            graphs.prepare_device(device)
        with contextlib.ExitStack() as undo, self._naming_what_to_lower():
            undo.callback(self.close)
            self.spec = self._open(agent.plays_itself)
            self.policy = build_policy(policy, config, self.spec)
            load_pretrained(self.policy, config)
            self.agent: Any = self._build(agent, device)
            self.source = self.agent.make_source()
            if isinstance(config, OffPolicyConfig):
                # Replay checks this too, but by then a folder would be bound to the bad setting.
                one = nested.take(nested.to_numpy(example(self.policy.observation_space)), 0)
                check_fits(config.replay_size, one)
            self.collector = self._make_collector()
            undo.pop_all()
        if not config.updates_by(math.ceil(self.total / self.stride) * self.stride):
            _log.warning("Nothing will be learned: %s.", config.before_learning)

    @property
    def envs(self) -> Envs:
        return self._envs

    def parts(self) -> StateDict:
        return {**self.agent.parts(), **self.source.parts(), **self._collecting_parts()}

    def advance(self, step: int) -> Values:
        config, self._is_done = self.config, step >= self.total
        with self._naming_what_to_lower(), fastest_products(config.precision, self.agent.device):
            values = dict(self._collect(step))
            if due := config.updates_by(step) - config.updates_by(step - self.stride):
                if not self._is_captured:
                    self.source, self._is_captured = graphs.capture(self.agent, self.source), True
                self.source.catch_up()
                for _ in range(due):
                    values |= self.agent.learn(self.source)
        return values

    def validate(self) -> Values:
        values: dict[str, object] = {}
        if not (self._is_done or self._envs.can_spare):
            return values
        with optional("validation score"), self._naming_what_to_lower():
            outcome = evaluate(self.policy, self.config, "validation")
            values["score"] = outcome.score
            values |= {k: v for k, v in outcome.metrics.items() if k.startswith(_ALSO_VALIDATED)}
            if self._may_be_solved(outcome) and always_scores(
                self.policy, self.config, outcome.score
            ):
                values["solved"] = 1
        if self._is_self_play:
            values |= opponents.ladder_score(self.policy, self.config)
        return values

    def revalidate(self) -> Outcome | None:
        config = self.config
        episodes = max(config.eval_episodes, min(config.test_episodes, _FEWEST_TO_COMPARE))
        other = dataclasses.replace(
            config, seed=revalidation_seed(config.seed), eval_episodes=episodes
        )
        with optional("second validation"):
            return evaluate(self.policy, other, "validation")
        return None

    def test(self, folder: Path) -> Outcome:
        config = self.config
        if not self._envs.is_batched:
            self._envs.close()  # There may be room for only so many copies, or only one robot.
        with self._naming_what_to_lower():
            outcome = evaluate(self.policy, config, "test")
        with optional("score of random play"):
            outcome = beside_baselines(outcome, self.policy, config)
        if self._is_self_play:
            outcome = outcome.with_metrics(**opponents.against_bots(self.policy, config))
        for name in config.log_info:
            if name not in self.collector.found_info and f"info/{name}" not in outcome.metrics:
                outcome = outcome.warning(f"log_info names {name!r}, which no info has had.")
        return self.agent.diagnose(self.source, outcome) if len(self.source) else outcome

    def close(self) -> None:
        self._closing.close()

    def _build(self, kind: type[Agent], device: torch.device) -> Agent | TeamAgents:
        config: Any = self.config
        if isinstance(self.policy, Teams):
            members = [build_agent(kind, each, config, device) for each in self.policy.members]
            return TeamAgents(self.policy, members)
        agent = build_agent(kind, self.policy, config, device)
        if "goals" in self.spec and isinstance(agent, OffPolicyAgent):
            agent.hindsight = Hindsight(GoalRewards(self._envs), config.hindsight)
        return agent

    def _may_be_solved(self, outcome: Outcome) -> bool:
        if self._is_done or not self.config.stop_when_solved or self._solved_at is None:
            return False
        return outcome.score >= self._solved_at and outcome.interval == (outcome.score,) * 2

    def _open(self, plays_itself: bool) -> Spec:
        """Open the environments, and say what a policy has to know about them."""
        config, maker = self.config, maker_for(self.config)
        found = inspect_env(maker, config)
        self.env_resolved, self._solved_at = found.arguments, found.solved_at
        self._is_self_play = plays_itself and found.facts.get("players") == 2
        if self._is_self_play:
            maker = dataclasses.replace(maker, opponent="self")
        if config.env in SCALES:
            cut = {"max_episode_steps": atari100k.LONGEST_TRAINING_GAME, **maker.kwargs}
            maker = dataclasses.replace(maker, kwargs=cut)
        envs = Envs(maker, config.envs, seed=config.seed, workers=config.workers)
        self._envs = self._closing.enter_context(envs)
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
        # Against an opponent that learns too, a higher score need not be a better policy.
        self.keeps_best = spec.get("interests", "shared") == "shared"
        if config.eval_env or config.eval_env_kwargs:
            check_same_spaces(spec, config)
        return spec

    def _make_collector(self) -> Any:
        rng, agent = generator(self.config.seed, "explore", ranks.rank()), self.agent
        return Collector(self._envs, agent.explore, rng, agent.device, self.config.log_info)

    def _collecting_parts(self) -> StateDict:
        return {"envs": self._envs, "collector": self.collector}

    def _collect(self, step: int) -> Values:
        taken, values = self.collector.step(step)
        self._keep(atari100k.for_learning(taken) if self.config.env in SCALES else taken)
        return values

    def _keep(self, step: Step) -> None:
        self.source.add(step)
        self.agent.observe(step)

    @contextlib.contextmanager
    def _naming_what_to_lower(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            sizes = {name: getattr(self.config, name) for name in self.config.sizes}
            named = ", ".join(f"{name} ({value})" for name, value in sizes.items() if value)
            raise RunError(f"The device ran out of memory. Lower one of: {named}.") from error
