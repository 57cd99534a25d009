"""Training: noise the actions and the future frame, each to its own level, and recover both."""

from typing import NamedTuple

import torch
from torch import Tensor

from deadreckon.agents.video_action.config import LEVELS
from deadreckon.agents.video_action.examples import Example
from deadreckon.agents.video_action.policy import Present, WorldPolicy
from deadreckon.optim.averaging import EMA
from deadreckon.optim.parameters import adamw
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.optim.updater import Updater
from deadreckon.runtime import nested
from deadreckon.train.loss import Loss
from deadreckon.types import Values

# The shares of noise levels that are 0 and the highest. Every use holds one modality at either.
_GIVEN, _HIDDEN = 0.2, 0.35


class Batch(NamedTuple):
    """Each dict has the "actions" and the "frame"."""

    present: Present[Tensor]
    clean: dict[str, Tensor]  # [B, chunk, A] and [B, cameras, 3, side, side]
    known: dict[str, Tensor]  # [B, chunk] and [B, cameras]: whether it was recorded.
    noise: dict[str, Tensor]  # Like `clean`.
    level: dict[str, Tensor]  # [B]


class VideoAction:
    """Trains the policy's network, and leaves the policy with its moving average.

    `motion` is the frames' mean squared change: the loss of predicting none.
    """

    def __init__(self, policy: WorldPolicy, motion: float) -> None:
        config, self.policy, self._motion = policy.config, policy, motion
        self.network = network = policy.network
        optimizer = adamw(network, config.lr, config.weight_decay)
        updates = config.lr_updates
        schedule = warmup_cosine(optimizer, updates, warmup=updates // 40, floor=0.1)
        self._updater = Updater(
            network, optimizer, clip=config.clip, schedule=schedule, precision=config.precision
        )
        self._ema = EMA(network, config.ema, start=updates // 10)
        policy.network = self._ema.model

    def parts(self) -> dict[str, object]:
        return {"network": self.network, "updater": self._updater, "ema": self._ema}

    def loss(self, batch: Batch) -> Loss:
        """The squared error in denoising each modality, where it was recorded."""
        policy, (present, clean, known, noise, level) = self.policy, batch
        noisy = policy.diffusion.corrupt(clean, level, noise=noise).noisy
        with self._updater.autocast():
            denoised = self.network(policy.observe(present, self.network), noisy, level)
        errors = {k: (denoised[k] - clean[k]).square().flatten(2).mean(2) for k in clean}
        actions = (errors["actions"] * known["actions"]).mean()
        frame = (errors["frame"] * known["frame"]).mean() / self._motion
        total = actions + policy.config.frame_weight * frame
        return Loss(total, {"loss/actions": actions, "loss/frame": frame})

    def update(self, batch: Batch) -> Values:
        """One optimizer step. It reads nothing back from the device."""
        loss = self.loss(batch)
        if self._updater(loss.total):
            self._ema.update()
        return {name: value.detach() for name, value in loss.metrics.items()}

    def learn(self, batch: tuple[Example[Tensor], list[int]]) -> Values:
        return self.update(self.prepare(*batch))

    def prepare(self, example: Example[Tensor], seeds: list[int]) -> Batch:
        """Encode the targets, and draw each example's noise and levels from its own seed."""
        clean = {
            "actions": self.policy.encode_actions(example.present, example.actions),
            "frame": self.policy.encode_frame(example.present, example.future),
        }
        known = {"actions": example.has_action, "frame": example.has_future}
        noise, uniform = nested.stack([self._draw(seed, clean) for seed in seeds])
        # What was not recorded is hidden.
        level = {name: _level(uniform[name]).where(known[name].any(1), LEVELS) for name in clean}
        return Batch(example.present, clean, known, noise, level)

    def _draw(self, seed: int, like: dict[str, Tensor]) -> tuple[dict[str, Tensor], ...]:
        """One example's noise, and a uniform number for each modality's level."""
        device = self.policy.device
        rng = torch.Generator(device).manual_seed(seed)
        noise = {k: torch.randn(x.shape[1:], generator=rng, device=device) for k, x in like.items()}
        uniform = torch.rand(len(like), generator=rng, device=device)
        return noise, dict(zip(like, uniform, strict=True))


def _level(uniform: Tensor) -> Tensor:
    return ((uniform - _GIVEN) / (1 - _GIVEN - _HIDDEN) * LEVELS).ceil().clamp(0, LEVELS).long()
