"""Making the updates that are due, from a source of steps."""

from typing import Any

import torch

from deadreckon.train import graphs
from deadreckon.train.trainer import Trainer
from deadreckon.types import Values


class Learning(Trainer):
    """A trainer with an `agent` and its `source`."""

    agent: Any
    source: Any

    def __init__(self, wants_graphs: bool, device: torch.device) -> None:
        self._wants_graphs = wants_graphs
        if wants_graphs:
            graphs.check_device(device)

    def _learn(self, due: int) -> Values:
        values: dict[str, object] = {}
        if due:
            if self._wants_graphs:
                self.source, self._wants_graphs = graphs.capture(self.agent, self.source), False
            self.source.catch_up()
        for _ in range(due):
            values |= self.agent.learn(self.source)
        return values
