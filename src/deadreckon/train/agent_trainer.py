"""What the trainers of an `Agent` share: it learns from a source, and is scored by acting."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from deadreckon.config.training import RLConfig
from deadreckon.data.demos import Episode
from deadreckon.errors import RunError
from deadreckon.nn.precision import fastest_products
from deadreckon.policy.base import Policy
from deadreckon.policy.teams import build_policy
from deadreckon.replay.source import ReplaySource
from deadreckon.train.agent import Agent
from deadreckon.train.building import build_agent, load_pretrained
from deadreckon.train.evaluation import always_scores, beside_baselines, evaluate
from deadreckon.train.learning import Learning
from deadreckon.train.logs import Logs
from deadreckon.train.media import optional
from deadreckon.train.trainer import Outcome, revalidation_seed
from deadreckon.types import Spec, StateDict, Values

_ALSO_VALIDATED = "success_rate", "human_normalised_score", "info/"
_FEWEST_TO_COMPARE = 20


class AgentTrainer(Learning):
    """Online, on-policy and offline learning differ in their source, and in the updates due."""

    _is_done = True
    _solved_at: float | None = None

    def __init__(
        self,
        config: RLConfig,
        device: torch.device,
        policy: Callable[[Any, Spec], Policy],
        agent: type[Agent],
    ) -> None:
        self.config, self.total, self.stride = config, config.steps, config.stride
        self._closing = contextlib.ExitStack()
        super().__init__(config.graphs, device)
        with contextlib.ExitStack() as undo, self._naming_what_to_lower():
            undo.callback(self.close)
            self.spec = self._open(agent.plays_itself)
            self.policy = build_policy(policy, config, self.spec)
            load_pretrained(self.policy, config)
            self.agent = self._build(agent, device)
            self.source = self._make_source()
            undo.pop_all()

    def parts(self) -> StateDict:
        return {**self.agent.parts(), **self.source.parts()}

    def advance(self, step: int) -> Values:
        config, self._is_done = self.config, step >= self.total
        with self._naming_what_to_lower(), fastest_products(config.precision, self.agent.device):
            values = dict(self._collect(step))
            values |= self._learn(config.updates_by(step) - config.updates_by(step - self.stride))
        return values

    def validate(self) -> Values:
        values: dict[str, object] = {}
        with optional("validation score"), self._naming_what_to_lower():
            outcome = evaluate(self.policy, self.config, "validation")
            values["score"] = outcome.score
            values |= {k: v for k, v in outcome.metrics.items() if k.startswith(_ALSO_VALIDATED)}
            if self._may_be_solved(outcome) and always_scores(
                self.policy, self.config, outcome.score
            ):
                values["solved"] = 1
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
        with self._naming_what_to_lower():
            outcome = evaluate(self.policy, self.config, "test")
        with optional("score of random play"):
            return beside_baselines(outcome, self.policy, self.config)
        return outcome

    def close(self) -> None:
        self._closing.close()

    @abc.abstractmethod
    def _open(self, plays_itself: bool) -> Spec:
        """Open what it learns from, and say what a policy has to know about that."""

    @abc.abstractmethod
    def _make_source(self) -> Any: ...

    def _build(self, kind: type[Agent], device: torch.device) -> Any:
        return build_agent(kind, self.policy, self.config, device)

    def _collect(self, step: int) -> Values:
        return {}

    def _studied(self, episodes: Sequence[Episode]) -> ReplaySource:
        """The episodes as a source, once the agent has seen them all."""
        logs = Logs(episodes, self.spec, self.config.seed, self.agent.device)
        self.fingerprint = logs.fingerprint if getattr(self.config, "data", ()) else {}
        self.agent.observe_logs(logs.source.host.episodes())
        return logs.source

    def _may_be_solved(self, outcome: Outcome) -> bool:
        if self._is_done or not self.config.stop_when_solved or self._solved_at is None:
            return False
        return outcome.score >= self._solved_at and outcome.interval == (outcome.score,) * 2

    @contextlib.contextmanager
    def _naming_what_to_lower(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            sizes = {name: getattr(self.config, name) for name in self.config.sizes}
            named = ", ".join(f"{name} ({value})" for name, value in sizes.items() if value)
            raise RunError(f"The device ran out of memory. Lower one of: {named}.") from error
