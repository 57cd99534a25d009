"""XQC (Palenicek et al., 2026): SAC with batch norm, unit weights and categorical critics.

The actor's and the temperature's losses are SAC's own.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from deadreckon.agents.sac.agent import SAC, SACPolicy
from deadreckon.agents.sac.recipe import XQCConfig
from deadreckon.envs.step import Step, TimeStep
from deadreckon.nn.normalisers import STATISTICS, PeakReturnScale
from deadreckon.nn.normed import BatchStatistics, NormedEnsemble
from deadreckon.ops.support import project
from deadreckon.optim import parameters
from deadreckon.optim.averaging import EMA
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.optim.updater import Updater
from deadreckon.replay.buffer import Recorded
from deadreckon.replay.source import ReplaySource
from deadreckon.replay.transitions import Transitions
from deadreckon.runtime import nested
from deadreckon.runtime.draws import Rng
from deadreckon.runtime.nested import Nested
from deadreckon.train.agent import Decision, Loss

_LIMIT, _PEAK = 5.0, 3.3  # The furthest atom, and where the largest return so far lies.
_RATE, _FEWEST_INPUTS, _MOST_INPUTS = 0.0125, 8, 400
_FINAL_RATE = 0.1  # As a share of the first.
_ACTOR_WIDTH = 128
_STEPS_A_HOLD, _LONGEST_HOLD = 4, 32  # A hold lasts a quarter of the episode's age, on average.


class CategoricalCritics(nn.Module):
    """Two networks that each give a distribution of the return, over evenly spaced `atoms`."""

    atoms: Tensor

    def __init__(self, features: nn.Module, widths: list[int], momentum: float) -> None:
        super().__init__()
        self.features, self.network = features, NormedEnsemble(2, widths, momentum)
        self.scale = PeakReturnScale(_PEAK)
        self.register_buffer("atoms", torch.linspace(-_LIMIT, _LIMIT, widths[-1]), persistent=False)

    def forward(self, features: Tensor, action: Tensor, frozen: bool = False) -> Tensor:
        """Q values [2, B]. If `frozen`, only the inputs get a gradient."""
        with parameters.frozen(self.network if frozen else ()):
            return self.scale(self.logits(features, action).softmax(2) @ self.atoms)

    def logits(self, features: Tensor, action: Tensor, learning: bool = False) -> Tensor:
        """[2, B, atoms]"""
        # Among many features, a few actions would hardly move a unit whose weights have length 1.
        weight = max(1.0, math.sqrt(features.shape[1] / action.shape[1]))
        return self.network(torch.cat([features, weight * action], 1), learning)


class XQCPolicy(SACPolicy):
    config: XQCConfig
    name = "xqc"

    def networks(self, features: int, actions: int) -> tuple[nn.Module, nn.Module]:
        config, inputs = self.config, features + actions
        hidden = config.hidden or [32 * min(7, max(3, round(1.25 * math.sqrt(inputs))))] * 3
        narrower = config.actor_hidden or [min(width, _ACTOR_WIDTH) for width in hidden]
        actor = NormedEnsemble(1, [self.seen.width, *narrower, 2 * actions], config.tau)
        # The statistics lag by as much as the target's weights do, so the target can share them.
        return actor, CategoricalCritics(self.features, [inputs, *hidden, config.atoms], config.tau)

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Where a gradient is taken, the batch's own statistics apply."""
        output = self.network(features[:, : self.seen.width], learning=torch.is_grad_enabled())
        return self.distribution.reparameterised(output[0], noise)


class XQC(SAC):
    """An update is `critic_steps` steps of the critics, of which the last is a step on `loss`."""

    config: XQCConfig
    pessimism: Tensor  # 1 once an episode has terminated, and 0 until then.
    latest: Tensor  # [N, 1 + A]: each environment's last reward and action, in the warm-up.
    repeats: Tensor  # [2]: the repeated actions, and those of them that earned another reward.

    def setup(self) -> None:
        config = self.config
        self.register_buffer("pessimism", torch.zeros((), device=self.device))
        shape = config.envs, 1 + self.policy.distribution.size
        self.register_buffer("latest", torch.zeros(shape, device=self.device))
        self.register_buffer("repeats", torch.zeros(2, device=self.device))
        # Adam moves every weight alike, which turns a unit the further, the more inputs it has.
        inputs = self.policy.features.width + self.policy.distribution.size
        rate = config.lr or _RATE / math.sqrt(min(_MOST_INPUTS, max(_FEWEST_INPUTS, inputs)))
        optimizer = parameters.adam(self.parameters(), rate)
        updates = config.lr_updates or config.all_updates
        schedule = warmup_cosine(optimizer, updates * config.critic_steps, floor=_FINAL_RATE)
        self.updater = Updater(self, optimizer, schedule=schedule)
        shared = *STATISTICS, BatchStatistics
        self.target = EMA(self.policy.critics, decay=1 - config.tau, share=shared)

    def make_source(self) -> ReplaySource:
        source = super().make_source()
        source.recency = self.config.recency
        return source

    def explore(self, timestep: TimeStep, carry: Nested, rng: Rng, step: int) -> Decision:
        """The warm-up holds its random actions the longer, the longer an episode has gone on.

        Noise that is drawn afresh at each step never builds up the momentum that a goal may need.
        But holding throws a body over, so it stops where the reward shows the way by itself.
        """
        frames, held, age = carry or (None, None, None)
        action, frames, *_ = super().explore(timestep, frames, rng, step)
        if step > self.config.warmup or self.config.pretrained:
            return Decision(action, (frames, None, None))
        age = (~timestep.first) * (0.0 if age is None else age + 1)
        draws = nested.to_device(rng.random(len(age), np.float32), age.device)
        holds = draws * (age / _STEPS_A_HOLD).clamp(max=_LONGEST_HOLD) > 1
        holds &= 2 * self.repeats[1] <= self.repeats[0]
        action = action if held is None else nested.where(holds, held, action)
        return Decision(action, (frames, action, age))

    def observe(self, step: Step) -> None:
        super().observe(step)
        self.pessimism.clamp_(min=step.terminated.any())
        if not self.updater.updates:
            now = torch.column_stack(
                [step.reward, step.action.reshape(len(step.reward), -1)]
            ).float()
            is_same = now == self.latest
            is_repeated = is_same[:, 1:].all(1)
            self.repeats += torch.stack([is_repeated, is_repeated & ~is_same[:, 0]]).sum(1)
            self.latest.copy_(now)

    def observe_logs(self, episodes: Iterable[Recorded]) -> None:
        for episode in episodes:
            super().observe_logs([episode])
            self.pessimism.clamp_(min=episode.terminated)

    def sample(self, source: ReplaySource) -> Transitions:
        """A batch for each step of the critics, one after another."""
        return self._transitions(source, self.config.critic_steps * self.config.batch_size)

    def combined(self, q: Tensor) -> Tensor:
        """The lower of the two where a mistake can end an episode. Elsewhere that only slows."""
        return q.mean(0).lerp(torch.minimum(*q), self.pessimism)

    def critic_loss(self, batch: Transitions, features: Tensor) -> Loss:
        """The cross-entropy to the target's distribution, moved by the soft Bellman backup."""
        critics, atoms = self.policy.critics, self.policy.critics.atoms
        with torch.no_grad():
            next_features, action, bonus = self.following(batch)
            following = self.target.model.logits(next_features, action).softmax(2)
            q = following @ atoms
            second_share = 0.5 + self.pessimism * ((q[1] < q[0]).float() - 0.5)
            following = following[0].lerp(following[1], second_share[:, None])
            reward = critics.scale.inverse(batch.reward) + batch.discount * bonus
            returns = reward[:, None].addcmul(batch.discount[:, None], atoms)
            wanted = project(following, returns, -_LIMIT, _LIMIT)
        log_probs = critics.logits(features, batch.action, learning=True).log_softmax(2)
        loss = -(wanted * log_probs).sum() / len(wanted)
        return Loss(loss, {"loss/critic": loss, "value": critics.scale((wanted @ atoms).mean())})

    def update(self, batch: Transitions) -> Loss:
        policy, size = self.policy, self.config.batch_size
        starts = range(0, len(batch.reward), size)
        *earlier, last = (nested.take(batch, slice(start, start + size)) for start in starts)
        for part in earlier:
            self._set_mode(training=True)
            self.updater(self.critic_loss(part, policy.features(part.observation)).total)
            policy.critics.network.project()
            self.target.update()
        loss = super().update(last)
        policy.critics.network.project()
        policy.network.project()
        return loss
