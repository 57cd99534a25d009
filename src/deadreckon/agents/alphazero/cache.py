"""A cache of the network's outputs by position, which is valid until its weights change."""

import numpy as np
import torch
from torch import Tensor

from deadreckon.agents.alphazero.network import PolicyValueNetwork
from deadreckon.arrays import host


class EvaluationCache:
    """On a CPU the network is most of a search's time, so it sees each position only once.

    Many recur, by transposition or in another game.
    """

    def __init__(self, network: PolicyValueNetwork) -> None:
        self._network = network
        self._outputs: dict[int, np.ndarray] = {}

    def __call__(self, observation: Tensor) -> np.ndarray:
        """For each observation, the logits of the moves and then the value: [B, A + 1]."""
        if not observation.is_cpu:
            return self._evaluate(observation)
        keys = [hash(row.tobytes()) for row in observation.numpy()]
        if new := {key: row for row, key in enumerate(keys) if key not in self._outputs}:
            self._outputs.update(
                zip(new, self._evaluate(observation[[*new.values()]]), strict=True)
            )
        return np.array([self._outputs[key] for key in keys])

    @torch.no_grad()
    def _evaluate(self, observation: Tensor) -> np.ndarray:
        logits, win = self._network(observation)
        return host(torch.cat([logits, self._network.value_of(win)[:, None]], 1))
