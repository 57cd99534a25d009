"""Training: classify the task, and recover plans whose steps are noised each to its own level."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from deadreckon.agents.procedure.config import AugmentConfig, ProcedureConfig
from deadreckon.agents.procedure.policy import Planner
from deadreckon.data.procedures import Windows
from deadreckon.optim.averaging import EMA
from deadreckon.optim.parameters import adamw
from deadreckon.optim.updater import Updater
from deadreckon.train.protocols import Values


class ProcedureAgent:
    def __init__(
        self, config: ProcedureConfig, spec: Mapping[str, Any], train: Windows, device: torch.device
    ) -> None:
        self._augment = config.augment
        self.policy = Planner(config, spec).to(device)
        self._model = self.policy.model
        optimizer = adamw(self._model, config.lr, config.weight_decay)
        self._update = Updater(self._model, optimizer, accumulate=config.accumulate)
        self._ema = EMA(self._model, config.ema, start=config.ema_start)
        self.policy.model = self._ema.model

        deviation, mean = torch.std_mean(torch.from_numpy(train.start), dim=(0, 1))
        self.policy.mean.copy_(mean)
        # With a floor, or a feature that barely varies here would swamp the rest in a new video.
        self.policy.deviation.copy_(deviation.clamp(min=float(deviation.mean()) / 10 or 1))
        counts = np.zeros(self.policy.transitions.shape)
        np.add.at(counts, (train.plan[:, :-1], train.plan[:, 1:]), 1 / (config.horizon - 1))
        self.policy.transitions.copy_(torch.from_numpy(counts))

    def parts(self) -> dict[str, Any]:
        return {"model": self._model, "updater": self._update, "ema": self._ema}

    def learn(self, batch: Any) -> Values:
        model, levels = self._model, self._model.diffusion.levels
        ends = _damaged(self.policy.standardised(batch.start, batch.goal), self._augment)
        task_logits, context = model.observe(ends)
        # The draws that overshoot teach the two ends: a step that is given, and one that is not.
        overshoot = levels // 10
        level = torch.randint_like(batch.plan, -overshoot, levels + overshoot + 1).clamp(0, levels)
        noisy = model.diffusion.corrupt(model.encode(batch.plan), level).noisy
        logits = model(noisy, level, context + model.task(batch.task))
        plan_loss = functional.cross_entropy(logits.flatten(0, 1), batch.plan.flatten())
        task_loss = functional.cross_entropy(task_logits, batch.task)
        if self._update(plan_loss + task_loss):
            self._ema.update()
        return {"loss/plan": plan_loss.detach(), "loss/task": task_loss.detach()}


def _damaged(ends: torch.Tensor, augment: AugmentConfig) -> torch.Tensor:
    """Observations [B, 2, ROWS, width], each blended with another of the batch, plus noise."""
    flat = ends.flatten(0, 1)
    other = flat[torch.randperm(len(flat), device=flat.device)]
    share = augment.blend * torch.rand(len(flat), 1, 1, device=flat.device)
    return flat.lerp(other, share).add_(torch.randn_like(flat), alpha=augment.noise).view_as(ends)
