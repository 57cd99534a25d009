"""Where a checkpoint's tensors go back to, when a launch may have other GPUs than the last."""

from collections.abc import Iterable, Sequence

import torch

OTHER_GPUS = "it was on {} and is now on {}, and each GPU has a random stream of its own"


def devices_of(tensors: Iterable[torch.Tensor]) -> list[str]:
    """Those other than the CPU, in the order in which they first come."""
    devices = dict.fromkeys(tensor.device for tensor in tensors)
    return [str(device) for device in devices if device.type not in ("cpu", "meta")]


def home_of(saved: str, then: Sequence[str], now: Sequence[str]) -> torch.device:
    """For a tensor that was on `saved`. The script had built its parts on `then`, and has on `now`.

    If it has moved them, to another GPU or to the CPU, the tensor goes with them.
    """
    if saved in then:
        return torch.device(now[min(then.index(saved), len(now) - 1)] if now else "cpu")
    device = torch.device(saved)
    count = (
        torch.cuda.device_count() if device.type == "cuda" else torch.backends.mps.is_available()
    )
    return device if (device.index or 0) < count else torch.device(now[0] if now else "cpu")
