"""The trainer of agents that learn from fixed data: one update a step."""

from typing import Any

from deadreckon.data.batches import Batches
from deadreckon.nn.precision import fastest_products
from deadreckon.train import graphs
from deadreckon.train.trainer import Trainer
from deadreckon.types import Record, StateDict, Values


class OfflineTrainer(Trainer):
    """A family adds `spec`, `validate` and `test`.

    Args:
        agent: It has a `policy`, `parts()`, and `learn(batch)`.
        digest: A hash or a fingerprint of the data. A run refuses to go on with another.
        accumulate: Batches in a step, as many as the agent's Updater takes for an update.
    """

    def __init__(
        self, agent: Any, batches: Batches, total: int, digest: str | Record, accumulate: int = 1
    ) -> None:
        self.agent, self.batches, self.total = agent, batches, total
        self.policy = agent.policy
        self.fingerprint = {"content": digest} if isinstance(digest, str) else digest
        self._accumulate = accumulate
        self._wants_graph = getattr(self.policy.config, "graphs", False)
        if self._wants_graph:
            graphs.check_device(agent.device)

    def parts(self) -> StateDict:
        return {**self.agent.parts(), "batches": self.batches}

    def advance(self, step: int) -> Values:
        """The values that every batch reported are averaged. The others are the last batch's."""
        agent, device = self.agent, next(self.policy.parameters()).device
        if self._wants_graph:
            self.batches, self._wants_graph = graphs.capture(agent, self.batches), False
        with fastest_products(self.policy.config.precision, device):
            *earlier, last = (agent.learn(next(self.batches)) for _ in range(self._accumulate))
        shared = [name for name in last if earlier and all(name in values for values in earlier)]
        totals = {name: sum((values[name] for values in earlier), last[name]) for name in shared}
        return {**last, **{name: total / self._accumulate for name, total in totals.items()}}

    def close(self) -> None:
        self.batches.close()
