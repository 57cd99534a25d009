"""Training: noise the actions and the future frame, each to its own level, and recover both."""

from typing import Any

import torch
from torch import Tensor

from deadreckon.agents.video_action.config import LEVELS
from deadreckon.agents.video_action.examples import Example
from deadreckon.agents.video_action.policy import WorldPolicy
from deadreckon.optim.averaging import EMA
from deadreckon.optim.parameters import adamw
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.optim.updater import Updater
from deadreckon.runtime import nested
from deadreckon.train.protocols import Values

# Every use holds one modality at an end of the scale, so those ends get shares of their own.
_GIVEN, _HIDDEN = 0.2, 0.35


class VideoAction:
    """`motion` is the frames' mean squared change: the loss of predicting none."""

    def __init__(self, policy: WorldPolicy, motion: float) -> None:
        config, self.policy, self._motion = policy.config, policy, motion
        self._network = network = policy.network
        optimizer = adamw(network, config.lr, config.weight_decay)
        updates = config.lr_updates
        schedule = warmup_cosine(optimizer, updates, warmup=updates // 40, floor=0.1)
        self._update = Updater(
            network, optimizer, clip=config.clip, schedule=schedule, precision=config.precision
        )
        self._ema = EMA(network, config.ema, start=updates // 10)
        policy.network = self._ema.model
        self._generator = torch.Generator(policy.device)

    def parts(self) -> dict[str, Any]:
        return {"network": self._network, "updater": self._update, "ema": self._ema}

    def learn(self, batch: tuple[Example, list[int]]) -> Values:
        policy, (example, seeds) = self.policy, batch
        clean = {
            "actions": policy.encode_actions(example.present, example.actions),
            "frame": policy.encode_frame(example.present, example.future),
        }
        known = {"actions": example.acted, "frame": example.filmed}
        noise, draws = nested.stack([self._draw(seed, clean) for seed in seeds])
        # What was not recorded is hidden, and has no loss.
        level = {name: _level(draws[name]).where(known[name].any(1), LEVELS) for name in clean}
        noisy = policy.diffusion.corrupt(clean, level, noise=noise).noisy
        with self._update.autocast():
            answer = self._network(policy.observe(example.present, self._network), noisy, level)
        errors = {name: (answer[name] - clean[name]).square().flatten(2).mean(2) for name in clean}
        actions, frame = ((errors[name] * known[name]).mean() for name in clean)
        frame = frame / self._motion
        if self._update(actions + policy.config.frame_weight * frame):
            self._ema.update()
        return {"loss/actions": actions.detach(), "loss/frame": frame.detach()}

    def _draw(self, seed: int, like: dict[str, Tensor]) -> tuple[Any, Any]:
        """One example's noise, and a uniform number for each modality's level."""
        source: Any = {"generator": self._generator.manual_seed(seed), "device": self.policy.device}
        noise = {name: torch.randn(batch.shape[1:], **source) for name, batch in like.items()}
        return noise, dict(zip(like, torch.rand(len(like), **source), strict=True))


def _level(uniform: Tensor) -> Tensor:
    return ((uniform - _GIVEN) / (1 - _GIVEN - _HIDDEN) * LEVELS).ceil().clamp(0, LEVELS).long()
