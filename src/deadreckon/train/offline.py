"""The part of an experiment that agents trained on fixed data share: one update a step."""

from deadreckon.data.batches import Batches
from deadreckon.train.protocols import OfflineAgent
from deadreckon.types import Record, Values


class Offline:
    """A family adds `spec`, `evaluate` and `conclude`.

    Args:
        digest: A hash or a fingerprint of the data. A run refuses to go on with another.
        accumulate: Batches in a step, as many as the agent's Updater takes for an update.
    """

    stride = 1

    def __init__(
        self,
        agent: OfflineAgent,
        batches: Batches,
        total: int,
        digest: str | Record,
        accumulate: int = 1,
    ) -> None:
        self.agent, self.batches, self.total = agent, batches, total
        self.policy = agent.policy
        self.fingerprint = {"content": digest} if isinstance(digest, str) else digest
        self._accumulate = accumulate

    def parts(self) -> dict[str, object]:
        return {"data": _FormerDigest(), **self.agent.parts(), "batches": self.batches}

    def advance(self, step: int) -> Values:
        """The values that every batch reported are averaged. The others are the last batch's."""
        *earlier, last = (self.agent.learn(next(self.batches)) for _ in range(self._accumulate))
        shared = [name for name in last if earlier and all(name in values for values in earlier)]
        totals = {name: sum((values[name] for values in earlier), last[name]) for name in shared}
        return {**last, **{name: total / self._accumulate for name, total in totals.items()}}

    def close(self) -> None:
        self.batches.close()


class _FormerDigest:
    """Stands in for the part in which checkpoints up to release 0.2 have a digest of the data."""

    def state_dict(self) -> Record:
        return {}

    def load_state_dict(self, state: Record) -> None:
        pass
