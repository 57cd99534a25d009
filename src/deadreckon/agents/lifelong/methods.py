"""The ways of learning a new task without losing the old ones.

sequential, multitask and er differ only in what their batches hold, so they share `Learner`.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.packing import FREE, trainable
from deadreckon.agents.lifelong.policy import Imitator
from deadreckon.agents.lifelong.schedule import Position
from deadreckon.imitation.augmentation import Augmentation
from deadreckon.imitation.examples import Batch
from deadreckon.imitation.vision import adamw_with_backbones
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.optim.updater import Updater
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import derive_seed, preserve_rng
from deadreckon.train.agent import Loss
from deadreckon.types import StateDict, Values


class Learner:
    """Behaviour cloning, with a new optimizer and schedule for each phase."""

    def __init__(self, config: LifelongConfig, policy: Imitator) -> None:
        self._config, self.policy = config, policy
        self._weights = trainable(policy.network)
        self._augment = Augmentation(config.augment, config.vision.crop)
        self._reset_optimizer(1)

    def loss(self, batch: Batch[Tensor]) -> Loss:
        """The head's own. The batch's cameras are already augmented."""
        loss = self.policy.losses(batch).mean()
        return Loss(loss, {"loss": loss})

    def update(self, batch: Batch[Tensor]) -> Values:
        """One optimizer step. It reads nothing back from the device."""
        metrics = self._backward(batch)
        self._updater.step()
        return {**metrics, "grad_norm": self._updater.grad_norm}

    def learn(self, batch: Batch[Tensor], at: Position) -> Values:
        """Do the step at this place in the run."""
        if at.index == 0:
            self._reset_optimizer(at.length)
        return self.update(self._augmented(batch))

    def state_dict(self) -> StateDict:
        return {"length": self._length, "updater": self._updater.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        self._reset_optimizer(state["length"])
        self._updater.load_state_dict(state["updater"])

    def _reset_optimizer(self, length: int) -> None:
        config, network, self._length = self._config, self.policy.network, length
        optimizer = adamw_with_backbones(network, config.lr, config.weight_decay)
        schedule = warmup_cosine(optimizer, length, warmup=length // 20)
        self._updater = Updater(network, optimizer, clip=config.clip, schedule=schedule)

    def _augmented(self, batch: Batch[Tensor]) -> Batch[Tensor]:
        cameras = {name: self._augment(batch.observation[name]) for name in self.policy.cameras}
        return batch._replace(observation=batch.observation | cameras)

    def _backward(self, batch: Batch[Tensor]) -> Values:
        """Fill in the gradients. Each method edits them here."""
        loss = self.loss(batch)
        self._updater.backward(loss.total)
        return {name: value.detach() for name, value in loss.metrics.items()}

    def _gradient_of(self, batch: Batch[Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.loss(batch).total, self._weights, materialize_grads=True)

    @property
    def _gradients(self) -> list[Tensor]:
        """One for each weight, also where an encoder has a layer that it does not use."""
        for weights in self._weights:
            if weights.grad is None:
                weights.grad = torch.zeros_like(weights)
        return [weights.grad for weights in self._weights if weights.grad is not None]


@contextlib.contextmanager
def _frozen_batch_norm(network: nn.Module) -> Iterator[None]:
    """A user's encoder may have BatchNorm, which then uses its running statistics unchanged."""
    learning = (module for module in network.modules() if module.training)
    norms = [module for module in learning if getattr(module, "track_running_stats", False)]
    try:
        for norm in norms:
            norm.eval()
        yield
    finally:
        for norm in norms:
            norm.train()


class AGem(Learner):
    """A-GEM: projects out the part of the gradient that would raise the loss on episodic memory."""

    def _backward(self, batch: Batch[Tensor]) -> Values:
        size = self._config.batch_size
        metrics = super()._backward(nested.take(batch, slice(size)))
        if len(batch.actions) == size:  # The first task has no memory.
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
    """Online EWC, whose penalty is strength / 2 * fisher * (weights - anchor) ** 2.

    The Fisher is the empirical one: the mean of the squared gradient of each example's loss.
    """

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
        with preserve_rng(), _frozen_batch_norm(self.policy.network):
            # All ranks must make the same estimate, so they share the noise and the augmentation.
            torch.manual_seed(derive_seed(self._config.seed, "fisher", at.stage, at.index))
            batch, count = self._augmented(batch), len(batch.actions)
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
            self._packing.prune(self.policy.network, at.stage, self._share_to_prune(at.stage))
            free = sum(int((owner == FREE).sum()) for owner in self._packing.buffers())
            return {"packnet/free": free / sum(weights.numel() for weights in self._weights)}
        if at.starts_stage and at.stage and self._config.packnet.reinitialise:
            seed = derive_seed(self._config.seed, "free weights", at.stage)
            self._packing.reinitialise(self.policy.network, seed)
        if at.index == 0 or not self._masks:
            own = FREE if at.phase == "learn" else at.stage
            self._masks = [(owner == own).float() for owner in self._packing.buffers()]
        with _frozen_batch_norm(self.policy.network) if at.stage else contextlib.nullcontext():
            return super().learn(batch, at)

    def _share_to_prune(self, task: int) -> float:
        config, tasks = self._config.packnet, len(self.policy.tasks)
        if config.prune or task == tasks - 1:
            return config.prune or 0.0
        spare = tasks * config.reserve / (1 - config.reserve)  # The reserve, in tasks' shares.
        return 1 - 1 / (tasks - task + spare)

    def _backward(self, batch: Batch[Tensor]) -> Values:
        metrics = super()._backward(batch)
        torch._foreach_mul_(self._gradients, self._masks)
        return metrics


LEARNERS = {"agem": AGem, "ewc": Ewc, "packnet": PackNet}
