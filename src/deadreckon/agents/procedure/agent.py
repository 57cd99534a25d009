"""Training: classify the task, and make the true plan likely."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deadreckon.agents.procedure.config import AugmentConfig
from deadreckon.agents.procedure.crf import CRF, log_likelihood
from deadreckon.agents.procedure.observations import narrowed
from deadreckon.agents.procedure.policy import ProcedurePlanner
from deadreckon.data.procedures import PlanWindows
from deadreckon.data.procedures.windows import ROWS
from deadreckon.nn.precision import adopt_dense_layers
from deadreckon.optim.averaging import EMA
from deadreckon.optim.parameters import adamw
from deadreckon.optim.updater import Updater
from deadreckon.runtime import nested
from deadreckon.train.agent import Loss
from deadreckon.types import Values


class PlanExamples(NamedTuple):
    ends: Tensor  # [B, 2, rows, width]: the start and the goal, standardised and augmented.
    task: Tensor  # [B]
    plan: Tensor  # [B, T]
    level: Tensor | None = None  # [B, T], for diffusion.
    noise: Tensor | None = None  # [B, T, A]


class ProcedureAgent:
    """Trains the planner's model, and leaves the planner with its moving average."""

    def __init__(self, policy: ProcedurePlanner) -> None:
        config, self.policy, self.model = policy.config, policy, policy.model
        optimizer = adamw(self.model, config.lr, config.weight_decay)
        self._updater = Updater(self.model, optimizer, accumulate=config.accumulate)
        self._ema = EMA(self.model, config.ema, start=config.ema_start)
        adopt_dense_layers(config.precision, self.model)
        self._links = policy.links()
        policy.model = self._ema.model

    def parts(self) -> dict[str, object]:
        return {"model": self.model, "updater": self._updater, "ema": self._ema}

    def loss(self, batch: PlanExamples) -> Loss:
        """The cross-entropy of the task, plus that of the plan for each of its steps.

        For diffusion, the second is of the clean steps given the noisy plan.
        """
        model, (ends, task, plan, level, noise) = self.model, batch
        task_logits, context = model.observe(ends)
        if isinstance(model, CRF):
            logits = model(context, task[:, None])[:, 0]
            plan_loss = -log_likelihood(logits, self._links, plan).mean() / model.horizon
        else:
            noisy = model.diffusion.corrupt(model.encode(plan), level, noise=noise).noisy
            logits = model(noisy, level, context + model.task(task))
            plan_loss = functional.cross_entropy(logits.flatten(0, 1), plan.flatten())
        task_loss = functional.cross_entropy(task_logits, task)
        return Loss(plan_loss + task_loss, {"loss/plan": plan_loss, "loss/task": task_loss})

    def update(self, batch: PlanExamples) -> Values:
        """Add a gradient, and step if enough are in. It reads nothing back from the device."""
        loss = self.loss(batch)
        if self._updater(loss.total):
            self._ema.update()
        return {name: value.detach() for name, value in loss.metrics.items()}

    def learn(self, batch: PlanWindows) -> Values:
        return self.update(self.prepare(batch))

    def prepare(self, windows: PlanWindows) -> PlanExamples:
        """Augment the observations, and for diffusion draw each step's noise and level."""
        policy = self.policy
        batch = nested.to_device(windows, policy.mean.device)
        ends = _augment(policy.standardised(batch.start, batch.goal), policy.config.augment)
        if isinstance(self.model, CRF):
            return PlanExamples(ends, batch.task, batch.plan)
        levels = self.model.diffusion.levels
        # Clamping piles levels up at both extremes, where a step is given or wholly unknown.
        overshoot = levels // 10
        level = torch.randint_like(batch.plan, -overshoot, levels + overshoot + 1).clamp(0, levels)
        noise = torch.randn(*level.shape, self.model.actions, device=level.device)
        return PlanExamples(ends, batch.task, batch.plan, level, noise)


def _augment(ends: Tensor, config: AugmentConfig) -> Tensor:
    """Observations [B, 2, rows, width], each blended with another of the batch, plus noise."""
    flat = ends.flatten(0, 1)
    other = flat[torch.randperm(len(flat), device=flat.device)]
    share = config.blend * torch.rand(len(flat), 1, 1, device=flat.device)
    ends = flat.lerp(other, share).add_(torch.randn_like(flat), alpha=config.noise).view_as(ends)
    # Batches are shuffled, so their first windows are a random choice.
    cut = ends[: round(config.narrow * len(ends))]
    cut[::2], cut[1::2] = narrowed(cut[::2], 1), narrowed(cut[1::2], ROWS)
    return ends
