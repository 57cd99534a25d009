"""From a loss to new weights, the same way on one device or many."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from deadreckon.errors import InputError
from deadreckon.runtime import ranks
from deadreckon.runtime.devices import Precision, pick_precision
from deadreckon.runtime.modules import is_sharded
from deadreckon.types import StateDict


class Updater:
    """Backward pass, accumulation, averaging over ranks, clipping, loss scaling and schedule.

        update = Updater(model, optimizer, accumulate=4, clip=1.0, precision="mixed")
        with update.autocast():
            loss = loss_of(model, batch)
        if update(loss):
            ema.update()

    Under torchrun, ranks start from rank 0's weights and stay equal, whether the model is bare,
    sharded by FSDP2, in DistributedDataParallel, or in that and called through `.module`.
    As a part of a checkpoint, it includes its optimizer and schedule.

    Args:
        accumulate: Calls per optimizer step. Their losses are averaged.
        clip: The largest gradient norm, or None for no limit.
        schedule: Advanced once per optimizer step.
        precision: "fp32", "bf16", "fp16" or "mixed".
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        accumulate: int = 1,
        clip: float | None = None,
        schedule: LRScheduler | None = None,
        precision: str | Precision = "fp32",
    ) -> None:
        if accumulate < 1 or (clip is not None and not clip > 0):
            raise InputError("An updater needs accumulate >= 1, and a clip above 0 or None.")
        self.optimizer, self.schedule = optimizer, schedule
        self.updates = 0
        """Optimizer steps so far."""
        self.grad_norm: torch.Tensor | None = None
        """The last step's norm before clipping. None without `clip`, or after an fp16 overflow."""

        self._accumulate, self._clip, self._pending = accumulate, clip, 0
        device = self._parameters()[0].device
        if isinstance(precision, str):
            precision = pick_precision(precision, device)
        self._precision = precision
        self._scaler = torch.amp.GradScaler(device.type, enabled=precision.scales_loss)
        self._distributed = ranks.world_size() > 1
        self._ddp = next((m for m in model.modules() if type(m) is DistributedDataParallel), None)
        self._ddp_will_average = False
        if self._ddp is not None:
            self._ddp.register_forward_pre_hook(self._before_ddp_forward)
        elif self._distributed:
            ranks.broadcast(t for t in (*model.parameters(), *model.buffers()) if not is_sharded(t))

    def autocast(self) -> torch.autocast:
        """The context for the forward pass and the loss."""
        return self._precision.autocast()

    def __call__(self, loss: torch.Tensor) -> bool:
        """Add the gradient of `loss`, and step if enough are in. Returns whether it stepped."""
        self.backward(loss)
        return self._pending == self._accumulate and self.step()

    def backward(self, loss: torch.Tensor) -> None:
        """The first half of a call, for code that edits gradients before `step`."""
        if self._pending == 0:
            self.optimizer.zero_grad()  # Here, so that another loss's stray gradients never count.
        self._scaler.scale(loss / self._accumulate if self._accumulate > 1 else loss).backward()
        self._pending += 1

    def step(self) -> bool:
        """The second half of a call. Returns False if an fp16 overflow made it skip."""
        if self._distributed and not self._ddp_will_average:
            _average_gradients(self._parameters())
        self._pending, self._ddp_will_average = 0, False
        if self._clip is not None:
            self._scaler.unscale_(self.optimizer)
            self.grad_norm = _clip_gradients(self._parameters(), self._clip)
        scale = self._scaler.get_scale()
        self._scaler.step(self.optimizer)
        self._scaler.update()
        if self._scaler.get_scale() < scale:
            self.grad_norm = None
            return False
        self.updates += 1
        if self.schedule is not None:
            self.schedule.step()
        return True

    def state_dict(self) -> StateDict:
        return {
            "optimizer": self.optimizer.state_dict(),
            "schedule": None if self.schedule is None else self.schedule.state_dict(),
            "scaler": self._scaler.state_dict(),
            "updates": self.updates,
            "grad_norm": self.grad_norm,
            "pending": self._pending,
            "gradients": [p.grad for p in self._parameters()] if self._pending else [],
        }

    def load_state_dict(self, state: StateDict) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if self.schedule is not None:
            self.schedule.load_state_dict(state["schedule"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self.updates, self._pending = state["updates"], state["pending"]
        self.grad_norm = state["grad_norm"]
        for parameter, gradient in zip(self._parameters(), state["gradients"], strict=False):
            parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)

    def _parameters_with_gradients(self) -> list[torch.Tensor]:
        """A `Run` does not save their gradients: `state_dict` does, while they are accumulating."""
        return self._parameters()

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _before_ddp_forward(self, ddp: DistributedDataParallel, inputs: object) -> None:
        """Let DDP average, overlapped with the backward pass, on a step's last batch alone."""
        if torch.is_grad_enabled():
            last = self._pending + 1 == self._accumulate
            ddp.require_backward_grad_sync = self._ddp_will_average = last


def _clip_gradients(parameters: list[torch.Tensor], largest: float) -> torch.Tensor:
    """Returns their norm from before."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    plain = torch.Tensor, parameters[0].device, torch.float32
    if {(type(g), g.device, g.dtype) for g in gradients} != {plain}:
        norm = nn.utils.clip_grad_norm_(parameters, largest)
        return norm.full_tensor() if is_sharded(norm) else norm
    # The same without sorting them by device and type, which is most of a small network's time.
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    torch._foreach_mul_(gradients, (largest / (norm + 1e-6)).clamp_(max=1))
    return norm


def _average_gradients(parameters: list[torch.Tensor]) -> None:
    """One all-reduce for each type of parameter. Ranks may have used different parameters."""
    kinds: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = defaultdict(list)
    for parameter in parameters:
        if parameter.requires_grad and not is_sharded(parameter):  # FSDP averages its own.
            kinds[parameter.device, parameter.dtype].append(parameter)
    for group in kinds.values():
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in group]
        used = group[0].new_tensor([p.grad is not None for p in group])
        flat = torch.cat([*(gradient.reshape(-1) for gradient in gradients), used])
        dist.all_reduce(flat.div_(ranks.world_size()))
        *means, used = flat.split([*(p.numel() for p in group), len(group)])
        for parameter, gradient, mean, share in zip(
            group, gradients, means, used.tolist(), strict=True
        ):
            parameter.grad = gradient.copy_(mean.view(parameter.shape)) if share else None
