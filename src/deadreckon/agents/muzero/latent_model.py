"""Our planning model: a flat latent state, residual dynamics, and three heads on one trunk."""

import gymnasium as gym
import torch
from torch import Tensor, nn

from deadreckon.agents.muzero.actions import Actions
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.model import (
    Afterstates,
    Chance,
    Model,
    NetworkOutput,
    PrefixState,
    Unrolled,
    prefix_outputs,
    value_range,
)
from deadreckon.agents.muzero.networks import build_networks, zero_layer
from deadreckon.runtime.nested import Nested
from deadreckon.search.mlp import CompiledMLP
from deadreckon.types import Spec


class LatentModel(Model):
    def __init__(
        self, config: MuZeroConfig, spec: Spec, observations: gym.Space, actions: Actions
    ) -> None:
        super().__init__()
        size, self._horizon, self._width = config.model, config.unroll, actions.policy_width
        networks = build_networks(config, spec, observations)
        self.representation, self.dynamics, self.latent_size, hidden = networks
        self.embedding = actions.embedding(hidden, size.codes, size.move_scale)
        self.trunk = nn.Linear(self.latent_size, 3 * size.head)  # The heads' hidden layers, as one.
        self.prefix = nn.LSTMCell(size.head, size.head) if size.value_prefix else None
        widths = size.bins, size.bins, actions.policy_width + size.codes
        self.reward, self.value, self.policy = (zero_layer(size.head, width) for width in widths)
        self.support, self.scale = value_range(size)
        self.value_prefix, self._codes = size.value_prefix, size.codes
        self._baseline = config.search.chance_baseline
        self.compilable = isinstance(self.dynamics.inward, nn.Linear) and not actions.sampled

    def state(self, observation: Nested) -> Nested:
        latent = self.representation(observation)
        return latent if self.prefix is None else PrefixState.first(latent, self.prefix.hidden_size)

    def outcomes(self, state: Nested, action: Tensor, codes: range) -> Tensor:
        if not isinstance(self.dynamics.inward, nn.Linear):
            return super().outcomes(state, action, codes)
        after = self.dynamics(state, self.embedding(action))
        return self.dynamics(after[:, None], self.embedding.get_parameter("weight")[codes.start :])

    def latent(self, state: Nested) -> Tensor:
        return state if self.prefix is None else state.latent

    def initial_inference(self, observation: Nested) -> NetworkOutput:
        state = self.state(observation)
        _, value, policy = self._features(self.latent(state))
        return NetworkOutput(self.scalar(self.value(value)), None, self.policy(policy), state)

    def recurrent_inference(self, state: Nested, action: Tensor) -> NetworkOutput:
        latent = self.dynamics(self.latent(state), self.embedding(action))
        reward, value, policy = self._features(latent)
        if self.prefix is not None:
            reward, cell = self.prefix(reward, (state.hidden, state.cell))
        total, value = self.scalar(torch.stack([self.reward(reward), self.value(value)]))
        if self.prefix is None:
            return NetworkOutput(value, total, self.policy(policy), latent)
        after = state.then(latent, reward, cell, total, self._horizon)
        return NetworkOutput(value, total - state.total, self.policy(policy), after)

    def unroll(self, observation: Nested, actions: Tensor, chance: Chance | None) -> Unrolled:
        """The heads run once on all the steps, which is much faster than once on each."""
        latent = root = self.representation(observation)
        codes = chance(root) if chance else None
        latents, afterstates = [], []
        for step, action in enumerate(self.embedding(actions).unbind(1)):
            latent = self.dynamics(latent, action)
            if codes is not None:
                afterstates.append(latent)
                outcomes = self.embedding.get_parameter("weight")[self._width :]
                latent = self.dynamics(latent, codes[:, step] @ outcomes)
            latents.append(latent)
        path = torch.stack(latents, dim=1)
        _, first_value, first_policy = self._heads(root[:, None], rewards=False)
        reward, value, policy = self._heads(path, rewards=codes is None)
        after = None
        if codes is not None:
            # The afterstate predicts the reward. Past chance's move, the codes would learn to carry
            # it, and the search, which visits the likeliest codes, would misjudge an action.
            reward, afterstate_value, logits = self._heads(torch.stack(afterstates, dim=1))
            after = Afterstates(afterstate_value, logits[..., self._width :], codes)
        value, policy = torch.cat([first_value, value], 1), torch.cat([first_policy, policy], 1)
        return Unrolled(value, reward, policy[..., : self._width], path, after)

    def compiled(self, discount: float) -> CompiledMLP | None:
        """`recurrent_inference` inside the tree's compiled loop, many times faster on a CPU."""
        dynamics = self.dynamics
        if not (self.compilable and self.trunk.weight.is_cpu):
            return None
        layers = self.embedding, dynamics.inward, dynamics.outward, dynamics.norm, self.trunk
        heads = self.reward, self.value, self.policy
        variants = self._codes, self.prefix, self._horizon, self.support.unbiased, self._baseline
        return CompiledMLP(*layers, *heads, self.support.centres, discount, *variants)  # type: ignore[arg-type]

    def _features(self, latent: Tensor) -> tuple[Tensor, ...]:
        """The hidden layers of the reward, value and policy heads."""
        return self.trunk(latent).relu_().chunk(3, dim=-1)

    def _heads(self, path: Tensor, rewards: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """Logits for states [B, T, L]. A value prefix sums the rewards along them."""
        reward, value, policy = self._features(path)
        if self.prefix is not None and rewards:
            reward = prefix_outputs(self.prefix, reward)
        return self.reward(reward) if rewards else reward, self.value(value), self.policy(policy)
