"""PPO (Schulman et al., 2017) with the clipped objective and generalised advantage estimation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deadreckon.agents.ppo.recipe import PPOConfig
from deadreckon.envs.actions import DISCRETE
from deadreckon.envs.step import TimeStep
from deadreckon.nn import Categorical, Gaussian, MLPEnsemble, ReturnScale, build_encoder
from deadreckon.nn.distributions import is_continuous, unfit_actions
from deadreckon.nn.history import followed_by
from deadreckon.ops import generalised_advantages
from deadreckon.optim.parameters import adam
from deadreckon.optim.schedules import TensorCosine
from deadreckon.optim.updater import Updater
from deadreckon.policy.base import Analysis, Policy
from deadreckon.replay.rollout import Rollout, minibatches
from deadreckon.runtime import nested, ranks
from deadreckon.runtime.draws import Rng
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.seeds import generator
from deadreckon.train.agent import Agent, Loss
from deadreckon.types import Spec, Values

_FINAL_RATE = 0.05  # As a share of the first.


class ActorCritic(Policy):
    """An actor and a critic on one encoder. `illegal` has a flag for each logit, or is None."""

    distribution: Categorical | Gaussian

    def __init__(self, config: PPOConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        if isinstance(space := self.action_space, DISCRETE):
            self.distribution = Categorical(space)
        elif is_continuous(space):
            self.distribution = Gaussian(space, config.initial_std)
        else:
            raise unfit_actions("ppo needs discrete actions or a Box of floats", config.env, space)
        self.features = build_encoder(config, spec)
        # The two share no weights, and the critic's value is the first of its outputs. Last layers
        # start at zero, so that the first rollout ignores observations of a scale not yet known.
        widths = [self.features.width, *config.hidden, self.distribution.width]
        self.towers = MLPEnsemble(2, widths, config.activation).orthogonal()
        self.scale = ReturnScale()

    def forward(self, observation: Nested) -> Tensor:
        return self.towers.first(self.features(observation))

    def predict(self, observation: Nested, illegal: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The actor's logits or means [B, A], and the value [B] in the reward's own units."""
        output, value = self.towers(self.features(observation)).unbind()
        return self.distribution.masked(output, illegal), self.scale(value[:, 0])

    def evaluate(
        self, observation: Nested, action: Tensor, illegal: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The actions' log probability, the policy's entropy and the value, each [B]."""
        output, value = self.predict(observation, illegal)
        return *self.distribution.log_prob_and_entropy(output, action), value

    def analyse(self, timestep: TimeStep, carry: Nested, rng: Rng) -> Analysis:
        distribution, (frames, _) = self.distribution, self.frames(timestep, carry)
        output, value = self.predict(frames, distribution.illegal(timestep.legal))
        found = distribution.to_env(distribution.mode(output)), value
        if not (isinstance(distribution, Categorical) and distribution.actions.joint):
            return Analysis(*found)
        return Analysis(*found, distribution.every_action(output), output.softmax(1))


class Batch(NamedTuple):
    """Steps of a rollout, with their targets."""

    observation: Nested  # [B, stack, ...]
    action: Tensor  # Discrete: [B, branches], indices of logits. Continuous: [B, A], unclipped.
    illegal: Tensor | None  # Discrete: [B, logits]
    log_prob: Tensor  # [B], under the policy that acted.
    advantage: Tensor  # [B], standardised over the rollout.
    returns: Tensor  # [B]: the critic's target, in the reward's own units.


class PPO(Agent[ActorCritic, PPOConfig, Batch]):
    """`policy` has the encoder as `features`, and `predict` and `evaluate` on top of it."""

    def setup(self) -> None:
        config = self.config
        optimizer = adam(self.parameters(), config.lr, eps=1e-5)
        updates = config.updates_by(config.steps) * config.epochs * config.minibatches
        schedule = TensorCosine(optimizer, config.lr_updates or max(1, updates), _FINAL_RATE)
        self.updater = Updater(self, optimizer, clip=config.max_grad_norm, schedule=schedule)
        self._shuffle = generator(config.seed, "minibatches", ranks.rank())

    @torch.no_grad()
    def sample(self, source: Rollout) -> Batch:
        """The valid steps of the whole rollout as one batch."""
        steps, policy, config = source.drain(), self.policy, self.config
        taken = _flat(tuple(steps.extras[name] for name in ("frames", "action", "illegal")))
        log_prob, _, value = self._in_minibatches(policy.evaluate, *taken)
        value = value.view_as(steps.reward)

        # A step's next value is that of the step after it, except where the chain breaks.
        breaks = steps.truncated | steps.first.roll(-1, 0)
        breaks[-1] = True
        ends, next_value = breaks & ~steps.terminated, value.roll(-1, 0)
        if ends.any():
            last = nested.take((steps.extras["frames"], steps.next_observation), ends)
            following = followed_by(*last, axis=1)
            next_value[ends] = self._in_minibatches(policy.predict, following)[1]
        advantage = generalised_advantages(
            steps.reward,
            value,
            next_value,
            steps.terminated,
            breaks,
            config.discount,
            config.gae_lambda,
        )

        batch = Batch._make((*taken, log_prob, *_flat((advantage, value + advantage))))
        reward = steps.reward.ravel()
        if steps.valid is not None:
            batch, reward = nested.take((batch, reward), steps.valid.ravel().nonzero()[:, 0])
        # The statistics may move only now that the probabilities of the policy that acted are on
        # record. That is one more change to the policy, which the ratio sees and clipping limits.
        for encoder in self.statistics:
            encoder.update(nested.take(batch.observation, np.s_[:, -1]))
        policy.scale.update(batch.returns.numpy(force=True).astype(float), reward.numpy(force=True))
        return batch._replace(advantage=_standardised(batch.advantage))

    def loss(self, batch: Batch) -> Loss:
        """The clipped surrogate objective, the critic's squared error and the entropy bonus."""
        config, policy = self.config, self.policy
        log_prob, entropy, value = policy.evaluate(batch.observation, batch.action, batch.illegal)
        log_ratio = log_prob - batch.log_prob
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - config.clip_range, 1 + config.clip_range)
        actor_loss = -torch.minimum(ratio * batch.advantage, clipped * batch.advantage).mean()
        critic_loss = policy.scale.inverse(value - batch.returns).square().mean()
        total, entropy = actor_loss.add(critic_loss, alpha=config.value_weight), entropy.mean()
        if config.entropy_weight:
            total = total.sub(entropy, alpha=config.entropy_weight)

        metrics = {"loss/actor": actor_loss, "loss/critic": critic_loss, "entropy": entropy}
        with torch.no_grad():
            metrics["kl"] = (ratio - log_ratio).mean() - 1
            metrics["clip_fraction"] = (ratio != clipped).float().mean()
        return Loss(total, metrics)

    def learn(self, source: Rollout) -> Values:
        """Epochs of updates on shuffled minibatches. Returns the mean of their metrics."""
        config, steps, found = self.config, self.sample(source), []
        for _ in range(config.epochs):
            # Where some steps were not valid, others come twice, so that every update is full.
            order = self._shuffle.permutation(len(steps.action))
            order = np.resize(order, (config.minibatches, config.batch_size))
            for batch in minibatches(steps, torch.as_tensor(order, device=self.device)):
                found.append({k: v.detach() for k, v in self.update(batch).metrics.items()})
        means = {k: torch.stack([m[k] for m in found if k in m]).float().mean() for k in found[-1]}
        return {**means, "value": steps.returns.mean()}

    def _in_minibatches(self, function: Callable[..., Nested], *arguments: Nested) -> Nested:
        """`function(*arguments)`, in no more memory than an update takes."""
        count, size = len(nested.leaves(arguments)[0]), self.config.batch_size
        pieces = (nested.take(arguments, slice(i, i + size)) for i in range(0, count, size))
        return nested.concatenate([function(*piece) for piece in pieces])


def _flat(tensors: Nested) -> Nested:
    """From [T, N, ...] to [T * N, ...]."""
    return nested.apply(lambda leaf: leaf.flatten(0, 1), tensors)


def _standardised(values: Tensor) -> Tensor:
    """Without an epsilon, which would be a unit of reward."""
    centred = values - values.mean()
    scaled = centred / centred.abs().max()  # So that the squares stay in range.
    return (scaled / scaled.std(correction=0)).nan_to_num(0, 0, 0)  # Where all are equal.
