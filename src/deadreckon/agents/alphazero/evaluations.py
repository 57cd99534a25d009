"""The network's opinions of positions, for as long as its weights stay the same."""

import numpy as np
import torch
from torch import Tensor

from deadreckon.agents.alphazero.network import Network, value_of
from deadreckon.arrays import host


class Evaluations:
    """On a CPU the network is most of a search's time, so it sees each position only once.

    Many recur, by another order of moves or in another game.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self._known: dict[int, np.ndarray] = {}

    def __call__(self, seen: Tensor) -> np.ndarray:
        """For each observation, the logits of the moves and then the value: [B, A + 1]."""
        if not seen.is_cpu:
            return self._evaluate(seen)
        keys = [hash(row.tobytes()) for row in seen.numpy()]
        if new := {key: row for row, key in enumerate(keys) if key not in self._known}:
            self._known.update(zip(new, self._evaluate(seen[[*new.values()]]), strict=True))
        return np.array([self._known[key] for key in keys])

    @torch.no_grad()
    def _evaluate(self, seen: Tensor) -> np.ndarray:
        logits, win = self._network(seen)
        return host(torch.cat([logits, value_of(win)[:, None]], 1))
