"""Training: noise the actions and the future frame, each to its own level, and recover both."""

from typing import NamedTuple

import torch
from torch import Tensor

from deadreckon.agents.video_action.config import LEVELS
from deadreckon.agents.video_action.examples import Example
from deadreckon.agents.video_action.latents import SameVae
from deadreckon.agents.video_action.policy import Present, WorldPolicy
from deadreckon.imitation.augmentation import Augmentation
from deadreckon.imitation.vision import adamw_with_backbones
from deadreckon.optim.averaging import EMA
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.optim.updater import Updater
from deadreckon.runtime import nested
from deadreckon.train.agent import Loss
from deadreckon.types import Values

# The shares of examples in which a modality is clean, and in which it is pure noise. Sampling
# always holds one modality at either of those levels.
_GIVEN, _HIDDEN = 0.2, 0.35


class Batch(NamedTuple):
    """Each dict has the "actions" and the "frame"."""

    present: Present[Tensor]  # Cropped and augmented.
    newest: Tensor  # [B, cameras, ...]: its last frames, as pixels or latents.
    clean: dict[str, Tensor]  # [B, chunk, A] and, like `newest`, the change from that.
    known: dict[str, Tensor]  # [B, chunk] and [B, cameras]: whether it was recorded.
    noise: dict[str, Tensor]  # Like `clean`.
    level: dict[str, Tensor]  # [B]


class VideoAction:
    """Trains the policy's network, and leaves the policy with its moving average.

    `motion` is the frames' mean squared change: the loss of predicting none.
    """

    def __init__(self, policy: WorldPolicy, motion: float) -> None:
        config, self.policy, self._motion = policy.config, policy, motion
        self.network = network = policy.network.train()
        optimizer = adamw_with_backbones(network, config.lr, config.weight_decay)
        updates = config.lr_updates
        schedule = warmup_cosine(optimizer, updates, warmup=updates // 40, floor=0.1)
        self._updater = Updater(
            network, optimizer, clip=config.clip, schedule=schedule, precision=config.precision
        )
        self._ema = EMA(network, config.ema, start=updates // 10)
        policy.network = self._ema.model
        self._augment = Augmentation(config.augment, config.vision.crop)

    def parts(self) -> dict[str, object]:
        vae = {"vae": SameVae(self.policy.vae)} if self.policy.vae else {}
        return {"network": self.network, "updater": self._updater, "ema": self._ema, **vae}

    def loss(self, batch: Batch) -> Loss:
        """The squared error in denoising each modality, where it was recorded."""
        policy, (present, newest, clean, known, noise, level) = self.policy, batch
        noisy = policy.diffusion.corrupt(clean, level, noise=noise).noisy
        with self._updater.autocast():
            denoised = self.network(policy.observe(present, newest, self.network), noisy, level)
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
        """Augment, encode the targets, and draw each example's noise and levels from its seed."""
        policy, example = self.policy, self._augmented(example)
        newest = policy.encode_newest(example.present.observation)
        clean = {
            "actions": policy.encode_actions(example.present, example.actions),
            "frame": policy.encode_frames(example.future) - newest,
        }
        known = {"actions": example.has_action, "frame": example.has_future}
        noise, uniform = nested.stack([self._draw(seed, clean) for seed in seeds])
        # What was not recorded is hidden.
        level = {name: _level(uniform[name]).where(known[name].any(1), LEVELS) for name in clean}
        return Batch(example.present, newest, clean, known, noise, level)

    def _augmented(self, example: Example[Tensor]) -> Example[Tensor]:
        """The future frame gets its history's augmentation, or that would look like motion."""
        observation, future = dict(example.present.observation), {}
        for name, frame in example.future.items():
            frames = self._augment(torch.cat([observation[name], frame[:, None]], dim=1))
            observation[name], future[name] = frames[:, :-1], frames[:, -1]
        present = example.present._replace(observation=observation)
        return example._replace(present=present, future=future)

    def _draw(self, seed: int, like: dict[str, Tensor]) -> tuple[dict[str, Tensor], ...]:
        """One example's noise, and a uniform number for each modality's level."""
        device = self.policy.device
        rng = torch.Generator(device).manual_seed(seed)
        noise = {k: torch.randn(x.shape[1:], generator=rng, device=device) for k, x in like.items()}
        uniform = torch.rand(len(like), generator=rng, device=device)
        return noise, dict(zip(like, uniform, strict=True))


def _level(uniform: Tensor) -> Tensor:
    return ((uniform - _GIVEN) / (1 - _GIVEN - _HIDDEN) * LEVELS).ceil().clamp(0, LEVELS).long()
