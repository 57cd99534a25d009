"""PPO's network: an actor and a critic on one encoder."""

import itertools
import math
from collections.abc import Sequence

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from deadreckon.agents.ppo.config import PPOConfig
from deadreckon.agents.ppo.distributions import Categorical, Gaussian
from deadreckon.envs.actions import DISCRETE
from deadreckon.envs.batch import TimeStep
from deadreckon.envs.history import recent_observations
from deadreckon.models.encoders import build_encoder
from deadreckon.models.normalisers import ReturnScale
from deadreckon.models.precision import compute_in, convolutional_parts
from deadreckon.policy.actor import Analysis
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.train.environment import spaces_of, unfit_actions
from deadreckon.types import Spec

_ILLEGAL = -1e9  # Its probability is exactly 0, and unlike -inf, it leaves the entropy finite.
_SMALL_PRODUCT = 2**17  # In multiplications. Far past this, NumPy would start threads of its own.


class Towers(nn.Module):
    """The actor's and the critic's MLPs, stacked so that a layer of both is one product.

    They share no weights. Hidden layers are tanh and start orthogonal. The last starts at zero, so
    that the first rollout does not depend on observations, whose scale is not yet known.
    """

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self._largest_layer = max(map(math.prod, itertools.pairwise(widths)))
        for number, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            weight = nn.Parameter(torch.empty(2, outputs, inputs))
            self.register_parameter(f"weight{number}", weight)
            self.register_parameter(f"bias{number}", nn.Parameter(torch.zeros(2, outputs, 1)))
            for tower in weight.detach():
                nn.init.orthogonal_(tower, gain=math.sqrt(2) if number < len(widths) - 2 else 0)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The actor's outputs [B, A] and the critic's [B], which is the first of its A."""
        *hidden, (last_weight, last_bias) = self._layers()
        both = features.T.expand(2, -1, -1)  # Products are fastest with the batch last.
        for weight, bias in hidden:
            both = torch.baddbmm(bias, weight, both).tanh_()
        actor, critic = torch.baddbmm(last_bias, last_weight, both).unbind()
        return actor.T, critic[0]

    def act(self, features: Tensor) -> np.ndarray:
        """The actor's outputs alone, under `no_grad`. For small products, NumPy is faster."""
        if not features.is_cpu or len(features) * self._largest_layer > _SMALL_PRODUCT:
            return self(features)[0].numpy(force=True)
        arrays = [(weight.numpy()[0], bias.numpy()[0]) for weight, bias in self._layers()]
        *hidden, (last_weight, last_bias) = arrays
        actor = features.numpy().T
        for weight, bias in hidden:
            actor = np.tanh(weight @ actor + bias)
        return (last_weight @ actor + last_bias).T

    def _layers(self) -> list[tuple[Tensor, Tensor]]:
        """Each layer's weight [2, outputs, inputs] and bias [2, outputs, 1]."""
        parameters = [*self.parameters(recurse=False)]
        return [*zip(parameters[::2], parameters[1::2], strict=True)]


class ActorCritic(nn.Module):
    """The policy: it takes the most probable legal action.

    Observations are [B, stack, ...]. `illegal` has a flag for each logit, or is None.
    """

    def __init__(self, config: PPOConfig, spec: Spec) -> None:
        super().__init__()
        observations, actions = spaces_of(spec)
        self._stack, self.feed_forward = config.frame_stack, config.frame_stack == 1
        self.distribution = _distribution_over(actions, config)
        self.features = build_encoder(
            config.encoder, observations, config.frame_stack, config.normalise_observations
        )
        compute_in(config.precision, *convolutional_parts(self.features))
        self.towers = Towers([self.features.width, *config.hidden, self.distribution.width])
        self.scale = ReturnScale()

    def forward(self, observation: Nested) -> Tensor:
        output, _ = self.predict(observation)
        return self.distribution.to_env_tensor(self.distribution.mode(output))

    def predict(self, observation: Nested, illegal: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The actor's logits or means [B, A], and the value [B] in the reward's own units."""
        output, value = self.towers(self.features(observation))
        if illegal is not None:
            output = output.masked_fill(illegal, _ILLEGAL)
        return output, self.scale(value)

    def evaluate(
        self, observation: Nested, action: Tensor, illegal: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The actions' log probability, the policy's entropy and the value, each [B]."""
        output, value = self.predict(observation, illegal)
        return *self.distribution.log_prob_and_entropy(output, action), value

    def sample(
        self, observation: Nested, illegal: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray:
        """Random actions, in the distribution's own form."""
        return self.distribution.sample(self._actor_output(observation, illegal), rng)

    def act(
        self, timestep: TimeStep, memory: Nested, rng: np.random.Generator
    ) -> tuple[np.ndarray, Nested]:
        frames, illegal = self.inputs(timestep, memory)
        best = self.distribution.mode(self._actor_output(frames, illegal))
        return self.distribution.to_env(best), frames

    @torch.no_grad()
    def analyse(self, timestep: TimeStep, memory: Nested, rng: np.random.Generator) -> Analysis:
        action, _ = self.act(timestep, memory, rng)
        output, value = self.predict(*nested.to_device(self.inputs(timestep, memory), self._device))
        found, distribution = (action, value.numpy(force=True)), self.distribution
        if not (isinstance(distribution, Categorical) and distribution.actions.joint):
            return Analysis(*found)
        every = distribution.to_env(np.arange(distribution.width)[:, None])
        probabilities = output.softmax(1).numpy(force=True)
        return Analysis(*found, np.stack([every] * len(action)), probabilities)

    def inputs(self, timestep: TimeStep, memory: Nested) -> tuple[Nested, np.ndarray | None]:
        """The stacked observations, which are also the memory to pass next time, and `illegal`."""
        frames = recent_observations(timestep, memory, self._stack)
        if not isinstance(self.distribution, Categorical):
            return frames, None
        if (legal := self.distribution.actions.legal(timestep.legal)) is None:
            return frames, np.zeros((len(timestep.first), self.distribution.width), bool)
        return frames, ~legal

    def _actor_output(self, frames: Nested, illegal: np.ndarray | None) -> np.ndarray:
        """The first result of `predict`, from arrays to an array."""
        with torch.no_grad():
            output = self.towers.act(self.features(nested.to_device(frames, self._device)))
        if not np.isfinite(output).all():
            raise FloatingPointError("The policy's action is not finite.")
        return output if illegal is None else np.where(illegal, _ILLEGAL, output)

    @property
    def _device(self) -> torch.device:
        return self.scale.unit.device


def _distribution_over(actions: gym.Space, config: PPOConfig) -> Categorical | Gaussian:
    if isinstance(actions, DISCRETE):
        return Categorical(actions)
    if isinstance(actions, gym.spaces.Box) and np.issubdtype(actions.dtype, np.floating):
        return Gaussian(actions, config.initial_std)
    raise unfit_actions("ppo needs discrete actions or a Box of floats", config.env, actions)
