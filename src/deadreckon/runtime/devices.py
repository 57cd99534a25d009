"""Where to compute, and in which precision."""

from dataclasses import dataclass

import torch

from deadreckon.errors import InputError, unknown
from deadreckon.runtime import launchers, ranks


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """The device asked for, or an error: never a silent CPU.

    "auto" takes CUDA, then MPS, then the CPU. Under torchrun, "cuda" is this rank's GPU.
    """
    if name == "auto":
        mps = torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise unknown("device", str(name), ["auto", "cpu", "cuda", "cuda:0", "mps"]) from None
    if device.type == "cpu":
        return device
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    present = accelerator and accelerator.type == device.type
    count = torch.accelerator.device_count() if present else 0
    if count == 0:
        raise InputError(
            f"Device {str(name)!r} is not available: torch {torch.__version__} finds no "
            f"{device.type.upper()} device here. Use 'cpu' or 'auto'."
        )
    index = ranks.local_rank() if device.index is None else device.index
    if device.index is None and count == 1 and launchers.under_srun():
        index = 0  # With --gpus-per-task, each task sees its own GPU alone.
    if index >= count:
        raise InputError(
            f"Device '{device.type}:{index}' is not available: this machine has {count}, "
            "numbered from 0."
        )
    return torch.device(device.type, index)


@dataclass(frozen=True)
class Precision:
    """The type that forward passes run in. Weights stay in float32."""

    device: torch.device
    dtype: torch.dtype = torch.float32

    @property
    def scales_loss(self) -> bool:
        """Whether small gradients would vanish unless the loss is scaled."""
        return self.dtype == torch.float16

    def autocast(self) -> torch.autocast:
        mixed = self.dtype != torch.float32
        kind = "cpu" if self.device.type == "meta" else self.device.type  # Meta has no autocast.
        return torch.autocast(kind, self.dtype if mixed else None, enabled=mixed)


def processor_has_bfloat16() -> bool:
    """Other processors emulate it, many times more slowly than they compute in float32."""
    return torch.cpu._is_avx512_bf16_supported()


def pick_precision(name: str = "fp32", device: str | torch.device = "cpu") -> Precision:
    """Resolve "fp32", "bf16", "fp16", or "mixed".

    "mixed" is bf16 on a GPU that has it, and fp16 on another. On a CPU it is fp32, since most
    only emulate 16 bits, many times more slowly.
    """
    device = pick_device(device) if device == "auto" else torch.device(device)
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    dtypes = {
        "fp32": torch.float32,
        "bf16": torch.bfloat16,
        "fp16": torch.float16,
        "mixed": torch.bfloat16 if has_bf16 else torch.float16,
    }
    if device.type == "cpu":
        dtypes["mixed"] = torch.float32
    if name not in dtypes:
        raise unknown("precision", name, dtypes)
    if name == "bf16" and not has_bf16:
        raise InputError(f"{device} has no bfloat16. Use 'mixed', which falls back to fp16.")
    return Precision(device, dtypes[name])
