"""A run that reads its metrics off the device only when a row or a checkpoint needs them."""

import math

import numpy as np
import torch

from deadreckon.errors import RunError
from deadreckon.run.run import Run
from deadreckon.types import Values

_MOST_HELD = 256


class DeferredRun(Run):
    """Reading a tensor waits for its device. No save passes a value that is not finite."""

    _held: tuple[tuple[int, Values], ...] = ()

    def hold(self, values: Values) -> None:
        """Keep this step's values until `release`."""
        kept = {k: v.detach().clone() if torch.is_tensor(v) else v for k, v in values.items()}
        self._held += ((self.step, kept),)
        scalars = all(isinstance(value, float | int | torch.Tensor) for value in kept.values())
        if len(self._held) >= _MOST_HELD or not scalars:  # Media are filed under the current step.
            self.release()

    def release(self) -> None:
        """Check and log what is held."""
        held, self._held = self._held, ()
        for step, values in held:
            read = {k: v.item() if _is_scalar(v) else v for k, v in values.items()}
            for name, value in read.items():
                if isinstance(value, float | np.floating) and not math.isfinite(value):
                    raise RunError(f"{name} was {value} at step {step}, which is not finite.")
            self.log(read)

    def _save(self) -> None:
        self.release()
        super()._save()


def _is_scalar(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1
