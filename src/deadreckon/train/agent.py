"""The contract of an agent: a policy, a loss, and an update on tensors."""

import abc
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from deadreckon.envs.actions import DISCRETE, DiscreteActions, dimensions
from deadreckon.envs.step import Step, TimeStep
from deadreckon.errors import InputError
from deadreckon.nn.encoders import statistics_in
from deadreckon.nn.history import followed_by
from deadreckon.nn.normalisers import ReturnNormaliser, ReturnScale
from deadreckon.optim.parameters import adam
from deadreckon.optim.updater import Updater
from deadreckon.policy.base import Policy
from deadreckon.replay.buffer import Recorded, Replay
from deadreckon.replay.hindsight import Hindsight
from deadreckon.replay.priorities import Priorities
from deadreckon.replay.rollout import Rollout
from deadreckon.replay.source import ReplaySource
from deadreckon.replay.transitions import n_step_transitions
from deadreckon.runtime import nested
from deadreckon.runtime.draws import Rng
from deadreckon.runtime.modules import has_only_plain_layers
from deadreckon.runtime.nested import Nested
from deadreckon.types import StateDict, Values

if TYPE_CHECKING:
    from deadreckon.train.trainer import Outcome

P = TypeVar("P", bound=Policy)
Config = TypeVar("Config")
Batch = TypeVar("Batch")


@dataclass(frozen=True)
class Loss:
    """The scalar that an update minimises, and what to log beside it."""

    total: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    errors: Tensor | None = None  # [B]: each example's error, which sets its priority in replay.

    def plus(self, **terms: Tensor) -> Self:
        """This loss with more terms, which are logged as loss/NAME."""
        for name, term in terms.items():
            if not isinstance(term, Tensor) or term.ndim:
                raise InputError(f"The loss term {name} must be a scalar tensor. Take its mean.")
        logged = {f"loss/{name}": term for name, term in terms.items()}
        return replace(self, total=sum(terms.values(), self.total), metrics=self.metrics | logged)


class Decision(NamedTuple):
    """What an agent does while it collects experience."""

    action: Nested  # [B, ...], for the environment.
    carry: Nested = None
    extras: Mapping[str, Nested] = MappingProxyType({})  # [B, ...] each, stored with the step.
    metrics: Values = MappingProxyType({})


class Agent(nn.Module, abc.ABC, Generic[P, Config, Batch]):
    """Learns from rollouts of its own policy. It never sees a run, a path or a logger.

    Only `loss` has to be written. Whatever an agent holds is saved and resumed: its modules, which
    are also trained, NumPy generators, and anything with a `state_dict`.
    """

    plays_itself = False
    """Whether it takes both sides of a game for two. It is scored against the opponent."""

    def __init__(self, policy: P, config: Config) -> None:
        super().__init__()
        self.policy, self.config = policy, config

    def setup(self) -> None:
        """Make the `Updater`s, and any target network.

        It is called once, when every subclass has added its modules, and all are on the device.
        """
        self.updater = Updater(self, adam(self.parameters(), self.config.lr))  # type: ignore[attr-defined]

    def make_source(self) -> Any:
        """Where its steps are kept until it learns from them."""
        return Rollout(self.device)

    def explore(self, timestep: TimeStep, carry: Nested, rng: Rng, step: int) -> Decision:
        """Choose actions to learn from, in the stride that ends at environment step `step`."""
        policy = self.policy
        if type(policy).act is not Policy.act:  # It plans, or has a memory of its own.
            return Decision(*policy.act(timestep, carry, rng, sample=True))
        (frames, action, illegal, _), carry = policy.choose(timestep, carry, rng, sample=True)
        if illegal is None and self._takes_masks:
            illegal = timestep.first.new_zeros(len(action), policy.distribution.width)
        extras = {"frames": frames, "action": action, "illegal": illegal}
        return Decision(policy.distribution.to_env(action), carry, extras)

    def observe(self, step: Step) -> None:
        """See each step as it is collected."""

    def sample(self, source: Any) -> Batch:
        """A batch for `update`. By default, the rollout: a `Step` [T, N], as the policy saw it."""
        steps = source.drain()
        if (frames := steps.extras.get("frames")) is None:
            return steps
        following, action = followed_by(frames, steps.next_observation, 2), steps.extras["action"]
        return steps._replace(observation=frames, action=action, next_observation=following)

    @abc.abstractmethod
    def loss(self, batch: Batch) -> Loss:
        """What an update minimises."""

    def update(self, batch: Batch) -> Loss:
        """One step of every updater on the loss. Its shapes are fixed, and it never waits."""
        self._set_mode(training=True)
        loss = self.loss(batch)
        if not isinstance(loss, Loss):
            raise InputError(
                "loss must return a Loss, such as super().loss(batch).plus(name=term)."
            )
        first, *others = self.updaters
        for updater in others:
            updater.optimizer.zero_grad()
        first(loss.total)
        for updater in others:
            updater.step()
        self._set_mode(training=False)
        if first.grad_norm is None:
            return loss
        return Loss(loss.total, loss.metrics | {"grad_norm": first.grad_norm}, loss.errors)

    def learn(self, source: Any) -> Values:
        """Do the learning that is due once: `sample`, then `update`. Returns what to log.

        The encoder's statistics move only afterwards, so `loss` sees the very policy that acted.
        """
        seen = source.observations()
        metrics = self.update(self.sample(source)).metrics
        for encoder in self.statistics:
            encoder.update(seen)
        return metrics

    def diagnose(self, source: Any, outcome: "Outcome") -> "Outcome":
        """Add any warnings or pictures of the agent's own to a run's final result."""
        return outcome

    def parts(self) -> StateDict:
        """Everything that learning changes, by name."""
        return {"model": self} | {
            name.lstrip("_"): held
            for name, held in vars(self).items()
            if isinstance(held, np.random.Generator) or hasattr(held, "load_state_dict")
        }

    @property
    def updaters(self) -> list[Updater]:
        return [held for held in vars(self).values() if isinstance(held, Updater)]

    @functools.cached_property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @functools.cached_property
    def statistics(self) -> list[Any]:
        """The policy's layers that standardise observations."""
        return statistics_in(self.policy)

    def _set_mode(self, training: bool) -> None:
        """Dropout and batch statistics apply in updates alone, and never in a frozen module."""
        if self._has_modes:
            self.train(training)
            for module in self._frozen_modules:
                module.eval()

    @functools.cached_property
    def _takes_masks(self) -> bool:
        return bool(dimensions(self.policy.action_space))

    @functools.cached_property
    def _has_modes(self) -> bool:
        """Most layers are the same in both, and switching costs a tenth of a small update."""
        return not has_only_plain_layers(self)

    @functools.cached_property
    def _frozen_modules(self) -> list[nn.Module]:
        return [m for m in self.modules() if {p.requires_grad for p in m.parameters()} == {False}]


class OffPolicyAgent(Agent[P, Config, Batch]):
    """Learns from replay. Unless `sample` is overridden, a batch is n-step `Transitions`."""

    config: Any  # An `OffPolicyConfig`.
    hindsight: Hindsight | None = None
    """The trainer sets it, if the config has that setting and the environment has goals."""

    def __init__(self, policy: P, config: Config) -> None:
        super().__init__(policy, config)
        scale = next((x for x in policy.modules() if isinstance(x, ReturnScale) and x.size), None)
        self._returns = scale and ReturnNormaliser(self.config.discount, scale)

    def make_source(self) -> ReplaySource:
        config, space = self.config, self.policy.action_space
        return ReplaySource(
            Replay(config.replay_size, seed=config.seed),
            self.device,
            DiscreteActions(space) if isinstance(space, DISCRETE) else None,
            config.priorities and Priorities(config.replay_size, self.device, *config.priorities),
        )

    def explore(self, timestep: TimeStep, carry: Nested, rng: Rng, step: int) -> Decision:
        """Uniform actions in the warm-up, and after it the policy's samples."""
        policy, config = self.policy, self.config
        action, carry = policy.act(timestep, carry, rng, sample=True)
        if step <= config.warmup and not config.pretrained and hasattr(policy, "distribution"):
            count, distribution = len(timestep.first), policy.distribution
            action = distribution.to_env(
                distribution.uniform(count, timestep.legal, rng, self.device)
            )
        return Decision(action, carry)

    def observe(self, step: Step) -> None:
        """This keeps the statistics of the encoder, and of any `ReturnScale` in the policy."""
        for encoder in self.statistics:
            encoder.update(step.observation)
        if self.hindsight:
            self.hindsight.observe(step)
        if self._returns:
            self._returns.update(step.reward, step.terminated)

    def observe_logs(self, episodes: Iterable[Recorded]) -> None:
        """The same for demonstrations or logs, in arrays, before the first update."""
        for episode in episodes:
            for encoder in self.statistics:
                encoder.update(nested.to_device(episode.states, self.device))
            if self._returns:
                self._returns.update_with_episode(episode.reward)

    def sample(self, source: ReplaySource) -> Batch:
        """Their actions are in the form of the policy's distribution."""
        return self._transitions(source, self.config.batch_size)

    def _transitions(self, source: ReplaySource, count: int) -> Any:
        config = self.config
        draw = functools.partial(self.hindsight.sample, source) if self.hindsight else source.sample
        window = draw(count, config.return_steps)
        if config.clip_rewards:
            window = window._replace(reward=window.reward.sign())
        batch = n_step_transitions(source, window, config.discount, config.frame_stack)
        return batch._replace(action=self.policy.distribution.from_env(batch.action))

    def learn(self, source: ReplaySource) -> Values:
        """`sample`, then `update`, and then record the new priorities."""
        loss = self.update(self.sample(source))
        if loss.errors is not None:
            source.prioritise(loss.errors)
        return loss.metrics
