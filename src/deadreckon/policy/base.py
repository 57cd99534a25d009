"""What every agent acts with, and what is saved, loaded and exported."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deadreckon.envs.spaces import actor_space, describe, spaces_of
from deadreckon.envs.step import TimeStep
from deadreckon.errors import InputError
from deadreckon.nn.distributions import Distribution
from deadreckon.nn.history import recent_observations
from deadreckon.runtime import nested
from deadreckon.runtime.draws import Rng
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.seeds import generator
from deadreckon.types import Record, Spec


@dataclass(frozen=True)
class Analysis:
    """What a policy makes of an observation. What an agent does not have is None."""

    action: Nested  # The one that `act` takes.
    value: Nested  # The expected discounted return.
    actions: Nested = None  # [A, ...]: the actions that the next three are about.
    probabilities: Nested = None  # [A]: the actor's, or the search's. DQN's are all on one action.
    q_values: Nested = None  # [A]: NaN for an action that is illegal, or that was never visited.
    visits: Nested = None  # [A]


class Choice(NamedTuple):
    frames: Nested  # [B, stack, ...]
    action: Tensor  # In the distribution's own form.
    illegal: Tensor | None  # A flag for each of the distribution's outputs.
    output: Tensor  # The distribution's inputs, with the illegal ones ruled out.


class Export(NamedTuple):
    """One pass through a policy's networks, which becomes one ONNX model."""

    function: Callable[..., dict[str, Nested]]
    inputs: dict[str, Nested]  # A batch of its arguments.
    largest_value: float = 1.0  # That a "value" or "reward" could have, which sets their rounding.


class Policy(nn.Module):
    """An encoder, a frame stack, and a head that gives a distribution over actions.

    A subclass sets `distribution`, and writes `forward`, from observations [B, stack, ...] to that
    distribution's inputs. One that plans, or has a memory of its own, overrides `act` instead.
    """

    distribution: Distribution
    can_sample = True
    """Whether `act` takes `sample=True`."""

    def __init__(self, config: Any, spec: Spec) -> None:
        super().__init__()
        self.config, self.spec = config, spec
        self.observation_space, self.action_space = spaces_of(spec)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def is_reactive(self) -> bool:
        """Whether it keeps no carry."""
        return self.config.frame_stack == 1

    def act(
        self, timestep: TimeStep, carry: Nested, rng: Rng, sample: bool = False
    ) -> tuple[Nested, Nested]:
        """Actions [B, ...] for the environment, and the carry to pass next time.

        The carry is None at first, and then None or tensors [B, ...]. It is cleared where
        `timestep.first` is set. Random numbers come from `rng` alone, with the rows on their first
        axis. The actions are the most probable ones, or with `sample` are drawn.
        """
        choice, carry = self.choose(timestep, carry, rng, sample)
        return self.distribution.to_env(choice.action), carry

    def choose(
        self, timestep: TimeStep, carry: Nested, rng: Rng, sample: bool
    ) -> tuple[Choice, Nested]:
        """`act`, in the terms that learning needs."""
        frames, carry = self.frames(timestep, carry)
        return self._choice(frames, self(frames), timestep.legal, rng, sample), carry

    def frames(self, timestep: TimeStep, carry: Nested) -> tuple[Nested, Nested]:
        """The recent observations [B, stack, ...], and the carry that remembers them."""
        stack = self.config.frame_stack
        frames = recent_observations(timestep.observation, timestep.first, carry, stack)
        return frames, frames if stack > 1 else None

    def has_all(self, observation: Nested) -> bool:
        """Whether it has the groups that only a critic sees, which a deployed policy may lack."""
        return "privileged" not in self.spec or len(observation) == len(self.observation_space)  # type: ignore[arg-type]

    def _choice(
        self, frames: Nested, output: Tensor, legal: Tensor | None, rng: Rng, sample: bool
    ) -> Choice:
        distribution = self.distribution
        output = distribution.masked(output, illegal := distribution.illegal(legal))
        action = distribution.sample(output, rng) if sample else distribution.mode(output)
        return Choice(frames, action, illegal, output)

    def analyse(self, timestep: TimeStep, carry: Nested, rng: Rng) -> Analysis:
        """What is behind the actions of `act`, for a batch."""
        raise InputError("This policy only acts: it has no value, probabilities or visits.")

    def exports(self, timestep: TimeStep) -> dict[str, Export]:
        """The models to export, by the suffix of each one's file, for a batch to check them on."""
        rng, inputs = generator(0, "export"), {"observation": timestep.observation}
        in_observation = isinstance(seen := timestep.observation, dict) and "action_mask" in seen
        if timestep.legal is not None and not in_observation:
            inputs["legal"] = timestep.legal
        earlier = nested.apply(lambda leaf: leaf.roll(1, 0), timestep)
        if (carry := self.act(earlier, None, rng)[1]) is not None:
            inputs |= {"first": timestep.first, "carry": carry}
        if rng.random() != generator(0, "export").random():
            raise InputError("This policy draws random numbers, which an ONNX model cannot.")

        def act(*arguments: Nested) -> dict[str, Nested]:
            given = dict(zip(inputs, arguments, strict=True))
            seen, legal = given["observation"], given.get("legal")
            if in_observation and timestep.legal is not None:
                legal = seen["action_mask"].flatten(1) != 0
                if legal.shape[1] != timestep.legal.shape[1]:  # Which switches may be on.
                    legal = torch.stack([torch.ones_like(legal), legal], 2).flatten(1)
            inputs_of_act = TimeStep(seen, given.get("first"), legal), given.get("carry"), rng
            action, carry = self.act(*inputs_of_act)
            outputs = {"action": action}
            if "samples" in self.spec and self.spec["action_space"]["kind"] == "Discrete":
                outputs["probabilities"] = self.choose(*inputs_of_act, False)[0].output.softmax(1)
            return outputs | ({} if carry is None else {"next_carry": carry})

        return {"": Export(act, inputs)}

    def metadata(self) -> Record:
        """What an exported model says about itself, by name."""
        seen = describe(actor_space(self.observation_space, self.spec))
        about = {name: self.spec[name] for name in ("action_space", "agents") if name in self.spec}
        return {"observation_space": seen, **about}


def check_finite(action: Nested) -> None:
    """So that a policy which has diverged is not taken for a fault of the environment."""
    for part in [action] if isinstance(action, Tensor) else nested.leaves(action):
        if isinstance(part, Tensor) and part.is_floating_point() and part.sum().isnan():
            raise FloatingPointError("The policy's action is not finite.")
