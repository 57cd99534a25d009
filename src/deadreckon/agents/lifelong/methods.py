"""The ways of learning a new task without losing the old ones.

sequential, multitask and er differ only in what their batches hold, so they share `Learner`.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.packing import FREE
from deadreckon.agents.lifelong.policy import Batch, Imitator
from deadreckon.agents.lifelong.schedule import Position
from deadreckon.optim.parameters import adamw
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.optim.updater import Updater
from deadreckon.runtime import nested
from deadreckon.train.loss import Loss
from deadreckon.types import StateDict, Values


class Learner:
    """Behaviour cloning, with a new optimizer and schedule for each phase."""

    def __init__(self, config: LifelongConfig, policy: Imitator) -> None:
        self._config, self.policy = config, policy
        self._weights = list(policy.network.parameters())
        self._reset_optimizer(1)

    def loss(self, batch: Batch[Tensor]) -> Loss:
        """The negative log-likelihood of the demonstrated actions."""
        nll = -self.policy.log_prob(batch).mean()
        return Loss(nll, {"loss": nll})

    def update(self, batch: Batch[Tensor]) -> Values:
        """One optimizer step. It reads nothing back from the device."""
        metrics = self._backward(batch)
        self._updater.step()
        return {**metrics, "grad_norm": self._updater.grad_norm}

    def learn(self, batch: Batch[Tensor], at: Position) -> Values:
        """Do the step at this place in the run."""
        if at.index == 0:
            self._reset_optimizer(at.length)
        return self.update(batch)

    def state_dict(self) -> StateDict:
        return {"length": self._length, "updater": self._updater.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        self._reset_optimizer(state["length"])
        self._updater.load_state_dict(state["updater"])

    def _reset_optimizer(self, length: int) -> None:
        config, network, self._length = self._config, self.policy.network, length
        optimizer = adamw(network, config.lr, config.weight_decay)
        schedule = warmup_cosine(optimizer, length, warmup=length // 20)
        self._updater = Updater(network, optimizer, clip=config.clip, schedule=schedule)

    def _backward(self, batch: Batch[Tensor]) -> Values:
        """Fill in the gradients. Each method edits them here."""
        loss = self.loss(batch)
        self._updater.backward(loss.total)
        return {name: value.detach() for name, value in loss.metrics.items()}

    def _gradient_of(self, batch: Batch[Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.loss(batch).total, self._weights)

    @property
    def _gradients(self) -> list[Tensor]:
        return [weights.grad for weights in self._weights if weights.grad is not None]


class AGem(Learner):
    """A-GEM: projects out the part of the gradient that would raise the loss on episodic memory."""

    def _backward(self, batch: Batch[Tensor]) -> Values:
        size = self._config.batch_size
        metrics = super()._backward(nested.take(batch, slice(size)))
        if len(batch.action) == size:  # The first task has no memory.
            return metrics
        reference = self._gradient_of(nested.take(batch, slice(size, None)))
        return {**metrics, "agem/conflicts": project(self._gradients, reference).float()}


def project(gradients: Sequence[Tensor], reference: Sequence[Tensor]) -> Tensor:
    """If `gradients` oppose `reference`, make them orthogonal to it, in place, and say so."""

    def dot(left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
        first, *others = (a.ravel() @ b.ravel() for a, b in zip(left, right, strict=True))
        return sum(others, first)

    agreement = dot(gradients, reference)
    scale = torch.where(conflict := agreement < 0, -agreement / dot(reference, reference), 0)
    for gradient, direction in zip(gradients, reference, strict=True):
        gradient.addcmul_(direction, scale)
    return conflict


class Ewc(Learner):
    """Online EWC, whose penalty is strength / 2 * fisher * (weights - anchor) ** 2."""

    def __init__(self, config: LifelongConfig, policy: Imitator) -> None:
        super().__init__(config, policy)
        self.fisher = [torch.zeros_like(weights) for weights in self._weights]
        self._anchor = [torch.zeros_like(weights) for weights in self._weights]

    def learn(self, batch: Batch[Tensor], at: Position) -> Values:
        if at.phase != "fisher":
            return super().learn(batch, at)
        if at.index == 0:
            torch._foreach_mul_(self.fisher, self._config.ewc.decay)
            torch._foreach_copy_(self._anchor, [weights.detach() for weights in self._weights])
        count = len(batch.action)
        # One example at a time: the square of a batch's mean gradient is near 0 at an optimum.
        for index in range(count):
            gradient = self._gradient_of(nested.take(batch, slice(index, index + 1)))
            torch._foreach_addcmul_(self.fisher, gradient, gradient, 1 / (count * at.length))
        return {"ewc/fisher": sum(part.sum() for part in self.fisher)}

    def state_dict(self) -> StateDict:
        return {**super().state_dict(), "fisher": self.fisher, "anchor": self._anchor}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        kept = nested.to_device((state["fisher"], state["anchor"]), self._weights[0].device)
        self.fisher, self._anchor = kept

    def _backward(self, batch: Batch[Tensor]) -> Values:
        metrics = super()._backward(batch)
        with torch.no_grad():  # The penalty's gradient, in closed form, which needs no graph.
            moved = torch._foreach_sub(list(self._weights), self._anchor)
            torch._foreach_addcmul_(self._gradients, self.fisher, moved, self._config.ewc.strength)
        return metrics


class PackNet(Learner):
    """Learns with the free weights, keeps the largest of them, retrains those and freezes them.

    A frozen weight has no gradient from the start of a phase, when the optimizer is new, so it has
    no momentum either. Weight decay would still move it, and is off.
    """

    def __init__(self, config: LifelongConfig, policy: Imitator) -> None:
        super().__init__(dataclasses.replace(config, weight_decay=0.0), policy)
        assert policy.packing is not None
        self._packing = policy.packing
        self._masks: list[Tensor] = []  # 1 for each weight that this phase trains.

    def learn(self, batch: Batch[Tensor], at: Position) -> Values:
        if at.phase == "prune":
            share = self._config.packnet.prune or 1 - 1 / (len(self.policy.tasks) - at.stage)
            self._packing.prune(self.policy.network, at.stage, share)
            free = sum(int((owner == FREE).sum()) for owner in self._packing.buffers())
            return {"packnet/free": free / sum(weights.numel() for weights in self._weights)}
        if at.index == 0 or not self._masks:
            own = FREE if at.phase == "learn" else at.stage
            self._masks = [(owner == own).float() for owner in self._packing.buffers()]
        return super().learn(batch, at)

    def _backward(self, batch: Batch[Tensor]) -> Values:
        metrics = super()._backward(batch)
        torch._foreach_mul_(self._gradients, self._masks)
        return metrics


LEARNERS = {"agem": AGem, "ewc": Ewc, "packnet": PackNet}
