"""Q-chunking (Li et al., 2025), with the critics of implicit Q-learning.

A state's value is an expectile of its chunks' Q values, so an update never runs the sampler. The
encoder stays as it is, and replay holds its features.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deadreckon.agents.q_chunking.policy import BestOfN
from deadreckon.agents.q_chunking.recipe import QChunkingConfig
from deadreckon.imitation.heads.base import Conditioning, Target
from deadreckon.ops.sequences import discount_powers
from deadreckon.optim.averaging import EMA
from deadreckon.optim.parameters import adamw
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.optim.updater import Updater
from deadreckon.replay.source import ReplaySource
from deadreckon.runtime import nested
from deadreckon.train.agent import Agent, Loss
from deadreckon.types import Values

_LAMBDA, _HEAVIEST, _FINAL_RATE = 0.7, 20.0, 0.1
_MATURING = 4_000  # The updates of practice after which the critics can be trusted.


class ChunkTransitions(NamedTuple):
    """Chunks that began at any step, and what came of them after each of n executed chunks."""

    features: Tensor  # [B, F]
    chunk: Tensor  # [B, T, A], in the head's terms. Past its episode, the last action repeats.
    taken: Tensor  # [B, T]: whether a step is within its episode.
    is_known: Tensor  # [B]: False where the record is cut off within the executed steps.
    reward: Tensor  # [B, n], discounted and summed.
    discount: Tensor  # [B, n]: 0 after termination.
    following: Tensor  # [B, n, F]


class QChunking(Agent[BestOfN, QChunkingConfig, ChunkTransitions]):
    """It trains `critics` and `head`. The policy's own are moving averages of those."""

    def __init__(self, policy: BestOfN, config: QChunkingConfig) -> None:
        super().__init__(policy, config)
        self.critics, self.head = policy.critics, policy.network.head
        self.mean_critics = EMA(self.critics, config.ema)
        self.mean_head = EMA(self.head, config.ema)
        policy.critics, policy.network.head = self.mean_critics.model, self.mean_head.model
        policy.requires_grad_(False)
        self.discount = config.discount ** (1 / policy.critics.steps)
        """For each step."""

    def setup(self) -> None:
        config = self.config
        updates = config.lr_updates or max(1, config.updates_by(config.steps))

        def updater(module: torch.nn.Module, rate: float, delay: int = 0) -> Updater:
            optimizer = adamw(module, rate, config.weight_decay)
            schedule = warmup_cosine(optimizer, updates, updates // 100, _FINAL_RATE, delay=delay)
            return Updater(module, optimizer, clip=config.clip, schedule=schedule)

        own = [part for name, part in self.named_children() if name not in ("policy", "head")]
        self.updater = updater(torch.nn.ModuleList(own), config.lr)
        # Imitating by the advantages of young critics would make the head worse at first.
        delay = 0 if config.data else min(_MATURING, updates // 4)
        rate = config.head_rate * config.lr
        self.head_updater = rate and updater(self.head, rate, delay)

    def sample(self, source: ReplaySource) -> ChunkTransitions:
        config, chunks, stride = self.config, self.policy.chunks, self.critics.steps
        horizon, length = stride * config.return_chunks, chunks.shape[0]
        window = source.sample(config.batch_size or 256, max(horizon, length))
        seen = nested.take(source.observations(window.rows[:, 0]), np.s_[:, 0])
        steps = torch.arange(window.reward.shape[1] + 1, device=self.device)
        last = window.length[:, None] - 1
        places = steps[:length].minimum(last)[..., None].expand(-1, -1, chunks.shape[1])
        chunk = chunks.normalised(window.action.gather(1, places), seen["state"])

        powers = discount_powers(self.discount, len(steps), self.device)
        ends = steps[stride : horizon + 1 : stride]
        lengths = ends.minimum(window.length[:, None])
        is_over = window.terminated[:, None] & (lengths > last)
        following = source.observations(window.rows[:, ends].flatten())["features"]
        return ChunkTransitions(
            features=seen["features"],
            chunk=chunk,
            taken=steps[:length] <= last,
            is_known=window.terminated | (window.length >= stride),
            reward=(window.reward * powers[:-1]).cumsum(1)[:, ends - 1],
            discount=powers[lengths] * ~is_over,
            following=following.view(*lengths.shape, -1),
        )

    def loss(self, batch: ChunkTransitions) -> Loss:
        """Q learns a lambda-return, the value an expectile of Q, and the head the better chunks."""
        config, policy, chunk = self.config, self.policy, batch.chunk[:, None]
        with torch.no_grad():
            following = policy.value(policy.critics.state(batch.following)[..., 0])
            shares = discount_powers(_LAMBDA, config.return_chunks, self.device)
            returns = (batch.reward + batch.discount * following) @ (shares / shares.sum())
            q = policy.value(policy.critics(batch.features, chunk)[..., 0]).mean(0)
        known = batch.is_known / len(returns)
        critic = policy.error(self.critics(batch.features, chunk)[..., 0], returns).sum(0) @ known

        output = self.critics.state(batch.features)[:, 0]
        value = policy.value(output.detach())
        side = torch.where(q > value, config.expectile, 1 - config.expectile)
        state = policy.error(output, q) @ (side * known)
        loss = Loss(q.new_zeros(()), {"value": q.mean()}).plus(critic=critic, value=state)
        if not config.head_rate:
            return loss

        advantage = returns - value
        standardised = ((advantage - advantage.mean()) / advantage.std()).nan_to_num(0, 0, 0)
        weight = (config.greed * standardised).exp().clamp(max=_HEAVIEST) * batch.is_known
        # A mixture's likelihood has no weight for a whole chunk, so the chunks are drawn by it.
        totals, count = weight.cumsum(0), len(weight) // 2 + 1
        places = (torch.arange(count, device=self.device) + 0.5) / count
        rows = torch.searchsorted(totals, places * totals[-1]).clamp(max=len(totals) - 1)
        target = Target(batch.chunk[rows], batch.taken[rows].float())
        return loss.plus(**self.head.loss(Conditioning(batch.features[rows]), target))

    def learn(self, source: ReplaySource) -> Values:
        return {k: v.detach() for k, v in self.update(self.sample(source)).metrics.items()}

    def update(self, batch: ChunkTransitions) -> Loss:
        loss = super().update(batch)
        self.mean_critics.update()
        self.mean_head.update()
        self.policy.maturity.add_(1 if self.config.data else 1 / _MATURING).clamp_(max=1)
        return loss
