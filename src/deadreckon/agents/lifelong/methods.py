"""The ways of learning a new task without losing the old ones.

sequential, multitask and er differ only in what their lessons hold, so they share `Learner`.
"""

import dataclasses
from typing import Any

import torch

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.lessons import Lesson
from deadreckon.agents.lifelong.packing import FREE
from deadreckon.agents.lifelong.policy import Imitator
from deadreckon.agents.lifelong.schedule import Position
from deadreckon.optim.parameters import adamw
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.optim.updater import Updater
from deadreckon.runtime import nested
from deadreckon.train.protocols import Values


class Learner:
    """Behaviour cloning, with a new optimizer and schedule for each phase."""

    def __init__(self, config: LifelongConfig, policy: Imitator) -> None:
        self._config, self._policy = config, policy
        self._weights = list(policy.network.parameters())
        self._begin(1)

    def advance(self, lesson: Lesson, at: Position) -> Values:
        if at.index == 0:
            self._begin(at.length)
        values = self._backward(lesson, at)
        self._update.step()
        return {**values, "grad_norm": self._update.grad_norm}

    def state_dict(self) -> dict[str, Any]:
        return {"length": self._length, "updater": self._update.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._begin(state["length"])
        self._update.load_state_dict(state["updater"])

    def _begin(self, length: int) -> None:
        config, network, self._length = self._config, self._policy.network, length
        optimizer = adamw(network, config.lr, config.weight_decay)
        schedule = warmup_cosine(optimizer, length, warmup=length // 20)
        self._update = Updater(network, optimizer, clip=config.clip, schedule=schedule)

    def _backward(self, lesson: Lesson, at: Position) -> Values:
        loss = self._policy.loss(lesson).mean()
        self._update.backward(loss)
        return {"loss": loss.detach()}

    def _gradient(self, lesson: Lesson) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(self._policy.loss(lesson).mean(), self._weights)

    @property
    def _gradients(self) -> list[Any]:
        return [weights.grad for weights in self._weights]


class AGem(Learner):
    """Takes out of each gradient the part that would raise the loss on remembered episodes."""

    def _backward(self, lesson: Lesson, at: Position) -> Values:
        size = self._config.batch_size
        values = super()._backward(nested.take(lesson, slice(size)), at)
        if at.stage == 0:
            return values
        conflict = project(self._gradients, self._gradient(nested.take(lesson, slice(size, None))))
        return {**values, "agem/conflicts": float(conflict)}


def project(gradients: Any, reference: Any) -> bool:
    """If `gradients` oppose `reference`, make them orthogonal to it, in place, and say so."""

    def dot(left: Any, right: Any) -> float:
        return float(sum(a.ravel() @ b.ravel() for a, b in zip(left, right, strict=True)))

    if (agreement := dot(gradients, reference)) >= 0:
        return False
    torch._foreach_add_(gradients, reference, alpha=-agreement / dot(reference, reference))
    return True


class Ewc(Learner):
    """Pulls each weight back to where the last task left it, as hard as earlier tasks need it."""

    def __init__(self, config: LifelongConfig, policy: Imitator) -> None:
        super().__init__(config, policy)
        self.fisher = [torch.zeros_like(weights) for weights in self._weights]
        self._anchor = [torch.zeros_like(weights) for weights in self._weights]

    def advance(self, lesson: Lesson, at: Position) -> Values:
        if at.phase != "fisher":
            return super().advance(lesson, at)
        if at.index == 0:
            torch._foreach_mul_(self.fisher, self._config.ewc.decay)
            self._anchor = [weights.detach().clone() for weights in self._weights]
        count = len(lesson.action)
        # One example at a time: the square of a batch's mean gradient is near 0 at an optimum.
        for index in range(count):
            gradient = self._gradient(nested.take(lesson, slice(index, index + 1)))
            torch._foreach_addcmul_(self.fisher, gradient, gradient, 1 / (count * at.length))
        return {"ewc/fisher": sum(part.sum() for part in self.fisher)}

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "fisher": self.fisher, "anchor": self._anchor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        kept = nested.to_device((state["fisher"], state["anchor"]), self._weights[0].device)
        self.fisher, self._anchor = kept

    def _backward(self, lesson: Lesson, at: Position) -> Values:
        values = super()._backward(lesson, at)
        with torch.no_grad():  # The gradient of strength / 2 * fisher * (weights - anchor) ** 2.
            moved = torch._foreach_sub(list(self._weights), self._anchor)
            torch._foreach_addcmul_(self._gradients, self.fisher, moved, self._config.ewc.strength)
        return values


class PackNet(Learner):
    """Learns with the free weights, keeps the largest of them, retrains those and freezes them.

    A frozen weight has no gradient from the start of a phase, when the optimizer is new, so it has
    no momentum either. Weight decay would still move it, and is off.
    """

    def __init__(self, config: LifelongConfig, policy: Imitator) -> None:
        super().__init__(dataclasses.replace(config, weight_decay=0.0), policy)
        assert policy.packing is not None
        self._packing = policy.packing
        self._plastic: list[torch.Tensor] = []

    def advance(self, lesson: Lesson, at: Position) -> Values:
        if at.phase != "prune":
            return super().advance(lesson, at)
        share = self._config.packnet.prune or 1 - 1 / (len(self._policy.tasks) - at.stage)
        self._packing.prune(self._policy.network, at.stage, share)
        free = sum(int((owner == FREE).sum()) for owner in self._packing.buffers())
        return {"packnet/free": free / sum(weights.numel() for weights in self._weights)}

    def _backward(self, lesson: Lesson, at: Position) -> Values:
        if at.index == 0 or not self._plastic:
            own = FREE if at.phase == "learn" else at.stage
            self._plastic = [(owner == own).float() for owner in self._packing.buffers()]
        values = super()._backward(lesson, at)
        torch._foreach_mul_(self._gradients, self._plastic)
        return values


LEARNERS = {"agem": AGem, "ewc": Ewc, "packnet": PackNet}
