"""The part of an experiment that agents trained on fixed data share: one batch a step."""

from typing import Any

from deadreckon.data.batches import Batches
from deadreckon.train.protocols import OfflineAgent, Values


class Offline:
    """Steps are batches. A family adds `spec`, `evaluate` and `conclude`."""

    stride = 1

    def __init__(self, agent: OfflineAgent, batches: Batches, total: int) -> None:
        self.agent, self.batches, self.total = agent, batches, total
        self.policy = agent.policy

    def parts(self) -> dict[str, Any]:
        return {**self.agent.parts(), "batches": self.batches}

    def advance(self, step: int) -> Values:
        return self.agent.learn(next(self.batches))

    def close(self) -> None:
        self.batches.close()
