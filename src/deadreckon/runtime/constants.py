"""Fixed arrays for code that computes wherever its inputs are."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from deadreckon.runtime import nested


class Constants:
    """They are uploaded once for each device, so that a CUDA graph can use them."""

    def __init__(self, *arrays: ArrayLike) -> None:
        self._arrays = tuple(map(torch.tensor, arrays))
        self._moved = {torch.device("cpu"): self._arrays}

    def on(self, device: torch.device) -> tuple[Tensor, ...]:
        if device not in self._moved:
            with torch.inference_mode(False):
                self._moved[device] = nested.to_device(self._arrays, device)
        return self._moved[device]
