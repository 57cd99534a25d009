"""PPO's networks: an encoder, an optional memory, and an actor beside a critic."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from deadreckon.agents.ppo.recipe import PPOConfig
from deadreckon.envs.actions import DISCRETE
from deadreckon.envs.step import TimeStep
from deadreckon.nn import Categorical, Gaussian, MLPEnsemble, ReturnScale, build_encoder
from deadreckon.nn.distributions import Mixed, is_continuous, is_mixed, unfit_actions
from deadreckon.nn.encoders import build_privileged
from deadreckon.nn.memory import Memory, Remembered
from deadreckon.policy.base import Analysis, Choice, Policy
from deadreckon.runtime import nested
from deadreckon.runtime.draws import Rng
from deadreckon.runtime.nested import Nested, as_rows
from deadreckon.types import Spec

_REMEMBERED = 128  # The features that a memory gives.


class History(NamedTuple):
    """What a policy with a memory observes: S sequences of T steps, which make B = S * T."""

    frames: Nested  # [S, T, stack, ...]
    first: Tensor  # [S, T]
    previous: Tensor  # [S, T, width]: the action of the step before, as an input.
    before: Remembered  # [S, ...]


class PPOPolicy(Policy):
    """`illegal` has a flag for each of the actor's outputs, or is None."""

    distribution: Categorical | Gaussian | Mixed

    def __init__(self, config: PPOConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        if isinstance(space := self.action_space, DISCRETE):
            self.distribution = Categorical(space)
        elif is_continuous(space) or is_mixed(space):
            kind = Gaussian if is_continuous(space) else Mixed
            self.distribution = kind(space, config.initial_std)  # type: ignore[arg-type]
        else:
            raise unfit_actions("ppo needs discrete actions or floats", config.env, space)
        self.features, self.privileged = build_encoder(config, spec), build_privileged(config, spec)
        width, outputs = self.features.width, self.distribution.width
        self.memory = Memory(width + outputs, _REMEMBERED, config.span) if config.memory else None
        self.width = _REMEMBERED if config.memory else width

        def towers(count: int, inputs: int, outputs: int) -> MLPEnsemble:
            widths = [inputs, *config.hidden, outputs]
            return MLPEnsemble(count, widths, config.activation).orthogonal()

        # The two share no weights, and the critic's value is the first of its outputs. Last layers
        # start at zero, so that the first rollout ignores observations of a scale not yet known.
        self.towers = towers(1 if self.privileged else 2, self.width, outputs)
        self.critic = self.privileged and towers(1, self.width + self.privileged.width, 1)
        self.scale = ReturnScale()

    @property
    def is_reactive(self) -> bool:
        return super().is_reactive and not self.memory

    def forward(self, observation: Nested) -> Tensor:
        return self.towers.first(self.encode(observation))

    def encode(self, observation: Nested) -> Tensor:
        """The actor's features [B, width]. With a memory, every `observation` is a `History`."""
        return self._remember(observation)[0] if self.memory else self.features(observation)

    def predict(
        self, observation: Nested, illegal: Tensor | None = None, features: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The actor's logits or means [B, A], and the value [B] in the reward's own units."""
        features = self.encode(observation) if features is None else features
        if self.privileged and self.critic:
            more = self.privileged(as_rows(observation.frames) if self.memory else observation)
            output = self.towers.first(features)
            value = self.critic.first(torch.cat([features, more], 1))
        else:
            output, value = self.towers(features).unbind()
        return self.distribution.masked(output, illegal), self.scale(value[:, 0])

    def evaluate(
        self,
        observation: Nested,
        action: Tensor,
        illegal: Tensor | None = None,
        features: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The actions' log probability, the policy's entropy and the value, each [B]."""
        output, value = self.predict(observation, illegal, features)
        return *self.distribution.log_prob_and_entropy(output, action), value

    def choose(
        self, timestep: TimeStep, carry: Nested, rng: Rng, sample: bool
    ) -> tuple[Choice, Nested]:
        if not self.memory:
            return super().choose(timestep, carry, rng, sample)
        frames, history, carry = self._present(timestep, carry)
        features, after = self._remember(history)
        choice = self._choice(frames, self.towers.first(features), timestep.legal, rng, sample)
        return choice, carry | {
            "action": self.distribution.as_input(choice.action),
            **after._asdict(),
        }

    def recalled(self, carry: Nested, rows: int) -> tuple[Tensor, Remembered]:
        """The last action and the memory in a carry."""
        assert self.memory
        if carry is None:
            blank = self.memory.blank(rows)
            return blank.age.new_zeros(rows, self.distribution.width), blank
        return carry["action"], Remembered._make(carry[name] for name in Remembered._fields)

    def analyse(self, timestep: TimeStep, carry: Nested, rng: Rng) -> Analysis:
        distribution, illegal = self.distribution, self.distribution.illegal(timestep.legal)
        seen = self._present(timestep, carry)[1] if self.memory else self.frames(timestep, carry)[0]
        output, value = distribution.masked(self(seen), illegal), None
        if self.has_all(timestep.observation):
            value = self.predict(seen)[1]
        found = distribution.to_env(distribution.mode(output)), value
        if not (isinstance(distribution, Categorical) and distribution.actions.joint):
            return Analysis(*found)
        return Analysis(*found, distribution.every_action(output), output.softmax(1))

    def _present(self, timestep: TimeStep, carry: Nested) -> tuple[Nested, History, dict]:
        """The frames, the same as a history of one step, and their part of the next carry."""
        frames, stacked = self.frames(timestep, carry and carry.get("frames"))
        previous, before = self.recalled(carry, timestep.first.shape[0])
        one_step = nested.take((frames, timestep.first, previous), (slice(None), None))
        return frames, History(*one_step, before), {} if stacked is None else {"frames": stacked}

    def _remember(self, history: History) -> tuple[Tensor, Remembered]:
        assert self.memory
        first = history.first
        seen = self.features(as_rows(history.frames))
        seen = seen.view(-1, first.shape[1], seen.shape[1])
        inputs = torch.cat([seen, history.previous * ~first[..., None]], 2)
        features, after = self.memory(inputs, first, history.before)
        return features.flatten(0, 1), after


class RewardModel(nn.Linear):
    """Each action's reward, from a memory's features.

    A policy gradient is too noisy to find the one step in a hundred that was worth remembering.
    """

    def __init__(self, policy: PPOPolicy) -> None:
        super().__init__(policy.width, policy.distribution.width + 1)

    def predict(self, features: Tensor, action: Tensor) -> Tensor:
        """[B], for actions as inputs."""
        return (self(features) * nn.functional.pad(action, (0, 1), value=1)).sum(1)
