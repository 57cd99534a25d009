"""PPO (Schulman et al., 2017) with the clipped objective and generalised advantage estimation."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deadreckon.agents.ppo.policy import History, PPOPolicy, RewardModel
from deadreckon.agents.ppo.recipe import PPOConfig
from deadreckon.envs.step import Step
from deadreckon.nn.history import followed_by
from deadreckon.ops import generalised_advantages
from deadreckon.optim.parameters import adam
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.optim.updater import Updater
from deadreckon.replay.rollout import Rollout, minibatches
from deadreckon.runtime import nested, ranks
from deadreckon.runtime.nested import Nested, as_rows
from deadreckon.runtime.seeds import generator
from deadreckon.train.agent import Agent, Loss
from deadreckon.types import Values

_FINAL_RATE = 0.05  # As a share of the first.


class Minibatch(NamedTuple):
    """Steps of a rollout, with their targets."""

    observation: Nested  # [B, stack, ...], or with a memory a `History`.
    action: Tensor  # Discrete: [B, branches], indices of logits. Continuous: [B, A], unclipped.
    illegal: Tensor | None  # Discrete: [B, logits]
    log_prob: Tensor  # [B], under the policy that acted.
    advantage: Tensor  # [B], standardised over the rollout.
    returns: Tensor  # [B]: the critic's target, in the reward's own units.
    # A memory needs whole sequences, in which the steps that were not valid have a weight of 0.
    weight: Tensor | None = None
    reward: Tensor | None = None  # [B], standardised over the rollout, for a memory to predict.


class PPO(Agent[PPOPolicy, PPOConfig, Minibatch]):
    """`policy` has the encoder as `features`, and `predict` and `evaluate` on top of it."""

    def __init__(self, policy: PPOPolicy, config: PPOConfig) -> None:
        super().__init__(policy, config)
        self.rewards = policy.memory and RewardModel(policy)

    def setup(self) -> None:
        config = self.config
        optimizer = adam(self.parameters(), config.lr, eps=1e-5, betas=(config.momentum, 0.999))
        updates = config.updates_by(config.steps) * config.epochs * config.minibatches
        schedule = warmup_cosine(optimizer, config.lr_updates or max(1, updates), floor=_FINAL_RATE)
        self.updater = Updater(self, optimizer, clip=config.max_grad_norm, schedule=schedule)
        self._shuffle = generator(config.seed, "minibatches", ranks.rank())

    @torch.no_grad()
    def sample(self, source: Rollout) -> Minibatch:
        """The valid steps of the whole rollout. With a memory, all of them as [N, T, ...]."""
        carry, steps, policy = source.carry, source.drain(), self.policy
        frames, *choices = (steps.extras[name] for name in ("frames", "action", "illegal"))
        seen = self._history(steps, carry) if policy.memory else as_rows(frames)
        taken = seen, *self._examples(tuple(choices))
        log_prob, _, value = self._in_minibatches(policy.evaluate, *taken)
        value = value.T if policy.memory else value.view_as(steps.reward)

        # A step's next value is that of the step after it, except where the chain breaks.
        valid = torch.ones_like(steps.first) if steps.valid is None else steps.valid
        breaks = steps.truncated | (steps.first | ~valid).roll(-1, 0)
        breaks[-1] = True
        ends, next_value = breaks & valid & ~steps.terminated, value.roll(-1, 0)
        if ends.any():
            next_value[ends] = self._values_after(steps, ends, seen)
        rates = self.config.discount, self.config.gae_lambda
        advantage = generalised_advantages(
            steps.reward, value, next_value, steps.terminated, breaks, *rates
        )
        returns = value + advantage

        # The statistics may move only now that the probabilities of the policy that acted are on
        # record. That is one more change to the policy, which the ratio sees and clipping limits.
        kept = valid.ravel().nonzero()[:, 0] if steps.valid is not None else np.s_[:]
        for encoder in self.statistics:
            encoder.update(nested.take(nested.take(as_rows(frames), np.s_[:, -1]), kept))
        earned = nested.to_numpy(nested.take(as_rows((returns, steps.reward)), kept))
        policy.scale.update(earned[0].astype(float), earned[1])

        more = (valid.float(), _standardised(steps.reward, kept)) if policy.memory else (None, None)
        targets = self._examples((_standardised(advantage, kept), returns, *more))
        batch = Minibatch._make((*taken, log_prob, *targets))
        return batch if policy.memory else nested.take(batch, kept)

    def loss(self, batch: Minibatch) -> Loss:
        """The clipped surrogate objective, the critic's squared error and the entropy bonus."""
        config, policy, weight = self.config, self.policy, batch.weight

        def mean(terms: Tensor) -> Tensor:
            return terms.mean() if weight is None else terms @ weight / weight.sum().clamp(min=1)

        features = policy.encode(batch.observation)
        log_prob, entropy, value = policy.evaluate(*batch[:3], features)
        log_ratio = log_prob - batch.log_prob
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - config.clip_range, 1 + config.clip_range)
        actor_loss = -mean(torch.minimum(ratio * batch.advantage, clipped * batch.advantage))
        critic_loss = mean(policy.scale.inverse(value - batch.returns).square())
        total, entropy = actor_loss.add(critic_loss, alpha=config.value_weight), mean(entropy)
        if config.entropy_weight:
            total = total.sub(entropy, alpha=config.entropy_weight)
        with torch.set_grad_enabled(torch.is_grad_enabled() and bool(config.kl_weight)):
            kl = mean(ratio - log_ratio) - 1
        if config.kl_weight:
            total = total.add(kl, alpha=config.kl_weight)

        metrics = {"loss/actor": actor_loss, "loss/critic": critic_loss, "entropy": entropy}
        metrics |= {"kl": kl, "clip_fraction": mean((ratio != clipped).float())}
        if not self.rewards or batch.reward is None:
            return Loss(total, metrics)
        reward = self.rewards.predict(features, policy.distribution.as_input(batch.action))
        return Loss(total, metrics).plus(reward=mean((reward - batch.reward).square()))

    def learn(self, source: Rollout) -> Values:
        """Epochs of updates on shuffled minibatches. Returns the mean of their metrics."""
        steps, found = self.sample(source), []
        for _ in range(self.config.epochs):
            for batch in self._shuffled(steps):
                found.append({k: v.detach() for k, v in self.update(batch).metrics.items()})
        means = {k: torch.stack([m[k] for m in found if k in m]).float().mean() for k in found[-1]}
        return {**means, "value": steps.returns.mean()}

    def _shuffled(self, steps: Minibatch) -> Iterator[Minibatch]:
        """Where some steps were not valid, others come twice, so that every update is full."""
        order = self._shuffle.permutation(count := len(steps.action))
        order = np.resize(order, (self.config.minibatches, self._batch_size(count)))
        for batch in minibatches(steps, torch.as_tensor(order, device=self.device)):
            yield Minibatch(batch[0], *as_rows(batch[1:])) if self.policy.memory else batch

    def _batch_size(self, count: int) -> int:
        """Of so many examples, which are steps, or with a memory are sequences.

        A team has several steps for each of its environment's, or only some of them.
        """
        config = self.config
        if self.policy.memory:
            return -(-count // config.minibatches)
        share = count / (config.rollout_length * config.envs)
        return math.ceil(config.batch_size * max(1, round(share)) / max(1, round(1 / share)))

    def _examples(self, steps: Nested) -> Nested:
        """From [T, N, ...] to single steps, or with a memory to sequences."""
        return _by_row(steps) if self.policy.memory else as_rows(steps)

    def _history(self, steps: Step, carry: Nested) -> History:
        last, before = self.policy.recalled(carry, steps.first.shape[1])
        actions = self.policy.distribution.as_input(as_rows(steps.extras["action"]))
        previous = torch.cat([last[None], actions.unflatten(0, steps.first.shape)[:-1]])
        return History._make((*_by_row((steps.extras["frames"], steps.first, previous)), before))

    def _values_after(self, steps: Step, ends: Tensor, seen: Nested) -> Tensor:
        """The values of the states that the steps at `ends` led to."""
        last = nested.take((steps.extras["frames"], steps.next_observation), ends)
        following, policy = followed_by(*last, axis=1), self.policy
        if not policy.memory:
            return self._in_minibatches(policy.predict, following)[1]
        # Each of those states takes the place of the next step, in a copy of its row's sequence.
        times, rows = ends.nonzero().unbind(1)
        places = torch.arange(len(rows), device=self.device), times + 1

        def placed(sequences: Tensor, new: Tensor) -> Tensor:
            return torch.cat([sequences, sequences[:, -1:]], 1).index_put_(places, new)

        action = policy.distribution.as_input(steps.extras["action"][ends])
        *sequences, before = nested.take(seen, rows)
        longer = nested.apply(placed, sequences, (following, ~ends[ends], action))
        return self._in_minibatches(policy.predict, History._make((*longer, before)))[1][places]

    def _in_minibatches(self, function: Callable[..., Nested], *arguments: Nested) -> Nested:
        """`function(*arguments)`, in no more memory than an update takes."""
        count, found = len(nested.leaves(arguments)[0]), []
        size = self._batch_size(self.config.envs) if self.policy.memory else self.config.batch_size
        for start in range(0, count, size):
            seen, *rest = nested.take(arguments, slice(start, start + size))
            if not self.policy.memory:
                found.append(function(seen, *rest))
                continue
            results = function(seen, *as_rows(rest))
            found.append(tuple(each.unflatten(0, seen.first.shape) for each in results))
        return nested.concatenate(found)


def _by_row(steps: Nested) -> Nested:
    return nested.apply(lambda leaf: leaf.transpose(0, 1).contiguous(), steps)


def _standardised(values: Tensor, kept: Nested) -> Tensor:
    """By the statistics of the `kept`, and without an epsilon, which would be a unit of reward."""
    centred = values - values.ravel()[kept].mean()
    scaled = centred / centred.ravel()[kept].abs().max()  # So that the squares stay in range.
    return (scaled / scaled.ravel()[kept].std(correction=0)).nan_to_num(0, 0, 0)  # All are equal.
