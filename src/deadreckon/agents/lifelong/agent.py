"""Learning a new task without losing the old ones: cloning, with a hook on its gradients.

sequential, multitask and er need no hook, as they differ only in what their batches hold.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.policy import LifelongPolicy
from deadreckon.agents.lifelong.schedule import Stage
from deadreckon.imitation.agent import Cloning
from deadreckon.imitation.examples import ChunkExamples
from deadreckon.optim.packing import FREE, trainable
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import derive_seed, preserve_rng
from deadreckon.train.agent import Loss
from deadreckon.types import StateDict, Values


class Lifelong(Cloning):
    """It has a new optimizer and schedule for each phase. The trainer sets `at` before a step."""

    config: LifelongConfig
    policy: LifelongPolicy
    at: Stage

    def setup(self) -> None:
        if self.config.method == "packnet":  # Weight decay would move the frozen weights.
            self.config = dataclasses.replace(self.config, weight_decay=0.0)
        self.method = _METHODS.get(self.config.method, Method)(self)
        self.start_phase(1)

    def start_phase(self, length: int) -> None:
        self.length, config = length, self.config
        self.start_schedule(length, int(length * config.lr_warmup), config.lr_floor)

    def learn(self, source: ChunkExamples[Tensor]) -> Values:
        if (instead := self.method.before(self.at, source)) is not None:
            return instead
        if self.at.index == 0:
            self.start_phase(self.at.length)
        return super().learn(source)

    def update(self, batch: ChunkExamples[Tensor]) -> Loss:
        """One optimizer step, with the gradients as the method edits them."""
        self._set_mode(training=True)
        with self.method.training(self.at):
            loss = self.method.backward(batch)
        self.updater.step()
        self._set_mode(training=False)
        return Loss(loss.total, loss.metrics | {"grad_norm": self.updater.grad_norm})  # type: ignore[arg-type]

    def parts(self) -> StateDict:
        added = {n: part for n, part in self.named_children() if n not in ("policy", "network")}
        parts = {"policy": self.policy, "learner": self.method}
        return parts | ({"trained": nn.ModuleDict(added)} if added else {})


class Method:
    """The hook that does nothing. As a part of a checkpoint, it includes the phase's updater."""

    def __init__(self, agent: Lifelong) -> None:
        self._agent, self._weights = agent, trainable(agent.network)

    def before(self, at: Stage, batch: ChunkExamples[Tensor]) -> Values | None:
        """Prepare the step. If that is all there is to it, returns what to log."""
        return None

    def training(self, at: Stage) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def backward(self, batch: ChunkExamples[Tensor]) -> Loss:
        """Fill in the gradients."""
        loss = self._agent.loss(batch)
        self._agent.updater.backward(loss.total)
        return loss

    def state_dict(self) -> StateDict:
        return {"length": self._agent.length, "updater": self._agent.updater.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        self._agent.start_phase(state["length"])
        self._agent.updater.load_state_dict(state["updater"])

    def _gradient_of(self, batch: ChunkExamples[Tensor]) -> tuple[Tensor, ...]:
        loss = self._agent.loss(batch).total
        return torch.autograd.grad(loss, self._weights, materialize_grads=True)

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


class AGem(Method):
    """A-GEM: projects out the part of the gradient that would raise the loss on episodic memory."""

    def backward(self, batch: ChunkExamples[Tensor]) -> Loss:
        if not self._agent.at.stage:  # The first task has no memory.
            return super().backward(batch)
        size = len(batch.actions) // 2
        loss = super().backward(nested.take(batch, slice(size)))
        reference = self._gradient_of(nested.take(batch, slice(size, None)))
        conflicts = project(self._gradients, reference).float()
        return Loss(loss.total, loss.metrics | {"agem/conflicts": conflicts})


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


class Ewc(Method):
    """Online EWC, whose penalty is strength / 2 * fisher * (weights - anchor) ** 2.

    The Fisher is the empirical one: the mean of the squared gradient of each example's loss.
    """

    def __init__(self, agent: Lifelong) -> None:
        super().__init__(agent)
        self.fisher = [torch.zeros_like(weights) for weights in self._weights]
        self._anchor = [torch.zeros_like(weights) for weights in self._weights]

    def before(self, at: Stage, batch: ChunkExamples[Tensor]) -> Values | None:
        if at.phase != "fisher":
            return None
        config, count = self._agent.config, len(batch.actions)
        if at.index == 0:
            torch._foreach_mul_(self.fisher, config.ewc.decay)
            torch._foreach_copy_(self._anchor, [weights.detach() for weights in self._weights])
        with preserve_rng():
            # All ranks must make the same estimate, so they share the noise and the augmentation.
            torch.manual_seed(derive_seed(config.seed, "fisher", at.stage, at.index))
            batch, size = self._agent.sample(batch), 1 if config.ewc.per_example else count
            for start in range(0, count, size):
                gradient = self._gradient_of(nested.take(batch, slice(start, start + size)))
                torch._foreach_addcmul_(self.fisher, gradient, gradient, size / (count * at.length))
        return {"ewc/fisher": sum(part.sum() for part in self.fisher)}

    def backward(self, batch: ChunkExamples[Tensor]) -> Loss:
        loss, strength = super().backward(batch), self._agent.config.ewc.strength
        with torch.no_grad():  # The penalty's gradient, in closed form, which needs no graph.
            moved = torch._foreach_sub(list(self._weights), self._anchor)
            torch._foreach_addcmul_(self._gradients, self.fisher, moved, strength)
        return loss

    def state_dict(self) -> StateDict:
        return {**super().state_dict(), "fisher": self.fisher, "anchor": self._anchor}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        kept = nested.to_device((state["fisher"], state["anchor"]), self._weights[0].device)
        self.fisher, self._anchor = kept


class PackNet(Method):
    """Learns with the free weights, keeps the largest of them, retrains those and freezes them.

    A frozen weight has no gradient from the start of a phase, when the optimizer is new, so it has
    no momentum either.
    """

    def __init__(self, agent: Lifelong) -> None:
        super().__init__(agent)
        assert agent.policy.packing is not None
        self._packing, self._network = agent.policy.packing, agent.network
        self._masks: list[Tensor] = []  # 1 for each weight that this phase trains.

    def before(self, at: Stage, batch: ChunkExamples[Tensor]) -> Values | None:
        config = self._agent.config
        if at.phase == "prune":
            self._packing.prune(self._network, at.stage, self._share_to_prune(at.stage))
            free = sum(int((owner == FREE).sum()) for owner in self._packing.buffers())
            return {"packnet/free": free / sum(weights.numel() for weights in self._weights)}
        if at.starts_stage and at.stage and config.packnet.reinitialise:
            seed = derive_seed(config.seed, "free weights", at.stage)
            self._packing.reinitialise(self._network, seed)
        if at.index == 0 or not self._masks:
            own = FREE if at.phase == "learn" else at.stage
            self._masks = [(owner == own).float() for owner in self._packing.buffers()]
        return None

    def training(self, at: Stage) -> contextlib.AbstractContextManager[None]:
        return _frozen_batch_norm(self._network) if at.stage else contextlib.nullcontext()

    def backward(self, batch: ChunkExamples[Tensor]) -> Loss:
        loss = super().backward(batch)
        torch._foreach_mul_(self._gradients, self._masks)
        return loss

    def _share_to_prune(self, task: int) -> float:
        config, tasks = self._agent.config.packnet, len(self._agent.policy.tasks)
        if config.prune or task == tasks - 1:
            return config.prune or 0.0
        spare = tasks * config.reserve / (1 - config.reserve)  # The reserve, in tasks' shares.
        return 1 - 1 / (tasks - task + spare)


_METHODS: dict[str, type[Method]] = {"agem": AGem, "ewc": Ewc, "packnet": PackNet}
