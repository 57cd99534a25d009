"""Whatever a caller passes, in NumPy. This does not import torch, so every layer may use it."""

from typing import Any

import numpy as np


def host(value: Any) -> np.ndarray:
    """An array, or a tensor on any device, in NumPy. It may be a view.

    Floats that NumPy lacks, such as bfloat16, become float32.
    """
    if type(value) is np.ndarray:
        return value
    if not hasattr(value, "detach"):
        return np.asarray(value)
    try:
        return value.numpy(force=True)
    except TypeError:
        return value.float().numpy(force=True)
