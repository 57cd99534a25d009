"""Whatever a caller passes, in NumPy. This does not import torch, so every layer may use it."""

from typing import TYPE_CHECKING, cast

import numpy as np

if TYPE_CHECKING:
    import torch


def host(value: object) -> np.ndarray:
    """An array, or a tensor on any device, in NumPy. It may be a view.

    Floats that NumPy lacks, such as bfloat16, become float32.
    """
    if type(value) is np.ndarray:
        return value
    if not hasattr(value, "detach"):
        return np.asarray(value)
    tensor = cast("torch.Tensor", value)
    try:
        return tensor.numpy(force=True)
    except TypeError:
        return tensor.float().numpy(force=True)
