"""A user's planning model, which needs only the two inferences."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from deadreckon.agents.muzero.actions import Actions
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.model import (
    Afterstates,
    Chance,
    Model,
    NetworkOutput,
    Unrolled,
    value_range,
)
from deadreckon.errors import InputError
from deadreckon.nn import encoders
from deadreckon.nn.encoders import TRIAL_BATCH
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.types import Spec


class OwnModel(Model):
    """`model(observation_space, action_space)`, checked on one batch.

    Values and rewards that it gives as one number are trained by their squared error. Logits
    are trained by cross-entropy, over bins up to `value_limit`, or that follow the returns.
    """

    def __init__(
        self, config: MuZeroConfig, spec: Spec, observations: gym.Space, actions: Actions
    ) -> None:
        super().__init__()
        name, self._actions, self._codes = config.model.factory or "", actions, config.model.codes
        self.input = encoders.RawInput(observations, config.frame_stack, "standardise" in spec)
        space = actions.model_space(self._codes)
        self.module = encoders.build_module(name, "model", self.input.space, space)
        with encoders.trying(self, f"The model {name} cannot take a batch from {self.input.space}"):
            first = self._initial(encoders.example(self.input.space))
            action = torch.tensor(actions.random(np.random.default_rng(0), (TRIAL_BATCH,)))
            second = self._recurrent(first.state, action)
        self._bins = second.value.shape[-1]
        _check(name, first, second, self._bins, actions.policy_width + self._codes)
        self.latent_size = self.latent(first.state).shape[1]
        self.binned = self._bins > 1
        limit = config.model.value_limit if self.binned else 1.0  # Numbers need no support.
        self.support, self.scale = value_range(
            replace(config.model, value_limit=limit, bins=max(self._bins, 2))
        )

    def initial_inference(self, observation: Nested) -> NetworkOutput:
        value, _, policy, state = self._initial(observation)
        return NetworkOutput(self.scalar(value), None, policy, state)

    def recurrent_inference(self, state: Nested, action: Tensor) -> NetworkOutput:
        value, reward, policy, state = self._recurrent(state, action)
        return NetworkOutput(self.scalar(value), self.scalar(reward), policy, state)

    def unroll(self, observation: Nested, actions: Tensor, chance: Chance | None) -> Unrolled:
        steps, afterstates = [self._initial(observation)], []
        codes = chance(self.latent(steps[0].state)) if chance else None
        for k, action in enumerate(actions.unbind(1)):
            afterstates.append(output := self._recurrent(steps[-1].state, action))
            steps.append(output if codes is None else self._after_chance(output.state, codes[:, k]))

        def along(outputs: list[NetworkOutput], field: str) -> Tensor:
            return torch.stack([getattr(output, field) for output in outputs], dim=1)

        width, after = self._actions.policy_width, None
        if codes is not None:
            logits = along(afterstates, "policy_logits")[..., width:]
            after = Afterstates(along(afterstates, "value"), logits, codes)
        return Unrolled(
            value=along(steps, "value"),
            reward=along(afterstates, "reward"),
            policy_logits=along(steps, "policy_logits")[..., :width],
            latent=torch.stack([self.latent(output.state) for output in steps[1:]], dim=1),
            chance=after,
        )

    def scalar(self, prediction: Tensor) -> Tensor:
        return super().scalar(prediction) if self.binned else prediction.squeeze(-1)

    def scalar_loss(self, prediction: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        if self.binned:
            return super().scalar_loss(prediction, target, weight)
        # Divided by the target's scale, which leaves the mean as the best prediction.
        error = (prediction.squeeze(-1) - target).square()
        return (error * weight).sum() / (1 + target.abs().mean())

    def _initial(self, observation: Nested) -> NetworkOutput:
        return _output(self.module.initial_inference(self.input(observation)))  # type: ignore[operator]

    def _recurrent(self, state: Nested, action: Tensor) -> NetworkOutput:
        return _output(self.module.recurrent_inference(state, self._actions.for_model(action)))  # type: ignore[operator]

    def _after_chance(self, afterstate: Nested, code: Tensor) -> NetworkOutput:
        """Every outcome is tried, so that a gradient can pass through the one-hot choice."""
        first = code.new_full(code.shape[:1], self._actions.policy_width, dtype=torch.int64)
        outcomes = [self._recurrent(afterstate, first + c) for c in range(self._codes)]

        def chosen(*each: Tensor) -> Tensor:
            options = torch.stack(each, dim=1)
            weights = code.view(*code.shape, *[1] * (options.ndim - 2))
            return (options * weights).sum(1).to(options.dtype)

        return nested.apply(chosen, *outcomes)


def _output(given: object) -> NetworkOutput:
    """With a last axis on the value and the reward."""
    if not (isinstance(given, tuple) and len(given) == 4 and torch.is_tensor(given[0])):
        raise InputError(
            "A model's inferences must return NetworkOutput(value, reward, policy_logits, state), "
            f"and one returned {encoders.described(given)}."
        )
    value, reward = (x[:, None] if getattr(x, "ndim", 0) == 1 else x for x in given[:2])
    state = tuple(given[3]) if isinstance(given[3], list) else given[3]  # A list would be a batch.
    return NetworkOutput(value, reward, given[2], state)


def _check(name: str, first: NetworkOutput, second: NetworkOutput, bins: int, width: int) -> None:
    states = nested.leaves(first.state), nested.leaves(second.state)
    wanted = [
        ("value", first.value, (bins,)),
        ("value", second.value, (bins,)),
        ("reward", second.reward, (bins,)),
        ("policy_logits", first.policy_logits, (width,)),
        ("policy_logits", second.policy_logits, (width,)),
        *(("state", a, np.shape(b)[1:]) for a, b in zip(*states, strict=False)),
        *(("state", b, np.shape(a)[1:]) for a, b in zip(*states, strict=False)),
    ]
    for field, found, shape in wanted:
        if not (torch.is_tensor(found) and found.shape == (TRIAL_BATCH, *shape)):
            raise InputError(
                f"For a batch of {TRIAL_BATCH}, the model {name} must give a {field} of shape "
                f"{[TRIAL_BATCH, *shape]}, and gave {encoders.described(found)}."
            )
    if not states[0] or len(states[0]) != len(states[1]):
        raise InputError(f"The two inferences of {name} must give states of the same tensors.")
