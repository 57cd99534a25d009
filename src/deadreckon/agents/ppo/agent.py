"""PPO (Schulman et al., 2017) with the clipped objective and generalised advantage estimation."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deadreckon.agents.ppo.config import PPOConfig
from deadreckon.agents.ppo.policy import ActorCritic
from deadreckon.envs.batch import TimeStep
from deadreckon.ops.sequences import generalised_advantages
from deadreckon.optim.tensor_schedule import TensorCosine
from deadreckon.optim.updater import Updater
from deadreckon.replay.rollout import Rollout
from deadreckon.runtime import nested, ranks
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.seeds import generator
from deadreckon.train.learner import Learner, build_learner
from deadreckon.train.loss import Loss
from deadreckon.train.on_policy import OnPolicy
from deadreckon.train.protocols import Decision
from deadreckon.types import StateDict, Values

_FINAL_RATE = 0.05  # As a share of the first.


def experiment(config: PPOConfig, device: torch.device) -> OnPolicy:
    return OnPolicy(config, device, functools.partial(build_learner, PPO, ActorCritic))


class Batch(NamedTuple):
    """Steps of a rollout, with their targets."""

    observation: Nested  # [B, stack, ...]
    action: Tensor  # Discrete: [B, branches], indices of logits. Continuous: [B, A], unclipped.
    illegal: Tensor | None  # Discrete: [B, logits]
    log_prob: Tensor  # [B], under the policy that acted.
    advantage: Tensor  # [B], standardised over the rollout.
    returns: Tensor  # [B]: the critic's target, in the reward's own units.


class PPO(Learner[ActorCritic, PPOConfig, Batch]):
    """`policy` has the encoder as `features`, and `predict` and `evaluate` on top of it."""

    def __init__(self, policy: ActorCritic, config: PPOConfig) -> None:
        super().__init__(policy, config)
        self._shuffle = generator(config.seed, "minibatches", ranks.rank())

    def loss(self, batch: Batch) -> Loss:
        """The clipped surrogate objective, the critic's squared error and the entropy bonus."""
        config, policy = self.config, self.policy
        log_prob, entropy, value = policy.evaluate(batch.observation, batch.action, batch.illegal)
        log_ratio = log_prob - batch.log_prob
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - config.clip_range, 1 + config.clip_range)
        actor_loss = -torch.minimum(ratio * batch.advantage, clipped * batch.advantage).mean()
        critic_loss = policy.scale.inverse(value - batch.returns).square().mean()
        total, entropy = actor_loss + config.value_weight * critic_loss, entropy.mean()
        if config.entropy_weight:
            total = total - config.entropy_weight * entropy

        metrics = {"loss/actor": actor_loss, "loss/critic": critic_loss, "entropy": entropy}
        with torch.no_grad():
            metrics["kl"] = (ratio - 1 - log_ratio).mean()
            metrics["clip_fraction"] = (ratio != clipped).float().mean()
        return Loss(total, metrics)

    def explore(
        self, timestep: TimeStep, memory: Nested, rng: np.random.Generator, step: int
    ) -> Decision:
        frames, illegal = self.policy.inputs(timestep, memory)
        action = self.policy.sample(frames, illegal, rng)
        notes = {"frames": frames, "action": action, "illegal": illegal}
        return Decision(self.policy.distribution.to_env(action), frames, notes)

    def learn(self, rollout: Rollout) -> Values:
        """Epochs of updates on shuffled minibatches. Returns the mean of their metrics."""
        config, steps = self.config, self.sample(rollout)
        # The statistics may move only now that the probabilities of the policy that acted are on
        # record. That is one more change to the policy, which the ratio sees and clipping limits.
        self._update_statistics(rollout, steps.returns)
        metrics = defaultdict(list)
        for _ in range(config.epochs):
            order = self._shuffle.permutation(len(steps.action))
            minibatches = torch.as_tensor(order, device=self.device).split(config.batch_size)
            for rows in minibatches[: config.minibatches]:
                for name, value in self.update(nested.take(steps, rows)).metrics.items():
                    metrics[name].append(value.detach())
        means = {name: torch.stack(values).float().mean() for name, values in metrics.items()}
        return {**means, "value": steps.returns.mean()}

    @torch.no_grad()
    def sample(self, rollout: Rollout) -> Batch:
        """All of a rollout as one batch. The policy must still be the one that collected it."""
        notes, policy, shape = rollout.notes, self.policy, rollout.reward.shape
        frames, action, illegal = (
            self._flat_tensors(notes[name]) for name in ("frames", "action", "illegal")
        )
        log_prob, _, value = self._in_minibatches(policy.evaluate, frames, action, illegal)
        next_frames = nested.apply(_shifted, notes["frames"], rollout.next_observation)
        _, next_value = self._in_minibatches(policy.predict, self._flat_tensors(next_frames))
        advantage = generalised_advantages(
            rollout.reward,
            value.numpy(force=True).reshape(shape),
            next_value.numpy(force=True).reshape(shape),
            rollout.terminated,
            rollout.truncated,
            self.config.discount,
            self.config.gae_lambda,
        )
        raw, standardised = self._flat_tensors((advantage, _standardised(advantage)))
        return Batch(frames, action, illegal, log_prob, standardised, returns=value + raw)

    def parts(self) -> StateDict:
        return {"model": self, "updater": self.updater, "shuffle": self._shuffle}

    def _make_updater(self) -> Updater:
        config, fused = self.config, self.device.type in ("cpu", "cuda")
        optimizer = torch.optim.Adam(self.parameters(), config.lr, eps=1e-5, fused=fused)
        updates = config.rollouts_by(config.steps) * config.epochs * config.minibatches
        schedule = TensorCosine(optimizer, config.lr_updates or max(1, updates), _FINAL_RATE)
        return Updater(self, optimizer, clip=config.max_grad_norm, schedule=schedule)

    def _update_statistics(self, rollout: Rollout, returns: Tensor) -> None:
        newest = nested.apply(lambda frames: _flat(frames)[:, -1], rollout.notes["frames"])
        for features in self._features:
            features.update(newest)
        self.policy.scale.update(returns.numpy(force=True).astype(np.float64), rollout.reward)

    def _flat_tensors(self, arrays: Nested) -> Nested:
        return nested.to_device(nested.apply(_flat, arrays), self.device)

    def _in_minibatches(self, function: Callable[..., Nested], *arguments: Nested) -> Nested:
        """`function(*arguments)`, in no more memory than an update takes."""
        count, size = len(nested.leaves(arguments)[0]), self.config.batch_size
        pieces = (nested.take(arguments, slice(i, i + size)) for i in range(0, count, size))
        return nested.concatenate([function(*piece) for piece in pieces])


def _flat(array: np.ndarray) -> np.ndarray:
    """From [T, N, ...] to [T * N, ...]."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def _shifted(frames: np.ndarray, next_observation: np.ndarray) -> np.ndarray:
    """The stacks [T, N, stack, ...] one step later."""
    return np.concatenate([frames[:, :, 1:], next_observation[:, :, None]], axis=2)


def _standardised(values: np.ndarray) -> np.ndarray:
    """Without an epsilon, which would be a unit of reward. Doubles keep the squares in range."""
    centred = values - values.mean(dtype=np.float64)
    return (centred / (centred.std() or 1)).astype(np.float32)
