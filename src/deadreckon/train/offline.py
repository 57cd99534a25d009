"""The part of an experiment that agents trained on fixed data share: one update a step."""

from deadreckon.data.batches import Batches
from deadreckon.errors import InputError
from deadreckon.train.protocols import OfflineAgent
from deadreckon.types import Values


class Offline:
    """A family adds `spec`, `evaluate` and `conclude`.

    Args:
        digest: Of the data. A run refuses to resume with another.
        accumulate: Batches in a step, as many as the agent's Updater takes for an update.
    """

    stride = 1

    def __init__(
        self, agent: OfflineAgent, batches: Batches, total: int, digest: str, accumulate: int = 1
    ) -> None:
        self.agent, self.batches, self.total = agent, batches, total
        self.policy = agent.policy
        self._data, self._accumulate = _SameData(digest), accumulate

    def parts(self) -> dict[str, object]:
        return {"data": self._data, **self.agent.parts(), "batches": self.batches}

    def advance(self, step: int) -> Values:
        """The values that every batch reported are averaged. The others are the last batch's."""
        *earlier, last = (self.agent.learn(next(self.batches)) for _ in range(self._accumulate))
        shared = [name for name in last if earlier and all(name in values for values in earlier)]
        totals = {name: sum((values[name] for values in earlier), last[name]) for name in shared}
        return {**last, **{name: total / self._accumulate for name, total in totals.items()}}

    def close(self) -> None:
        self.batches.close()


class _SameData:
    def __init__(self, digest: str) -> None:
        self._digest = digest

    def state_dict(self) -> dict[str, str]:
        return {"digest": self._digest}

    def load_state_dict(self, state: dict[str, str]) -> None:
        if state["digest"] != self._digest:
            raise InputError(
                "The data has changed since this run began. Restore it, or add --fresh."
            )
