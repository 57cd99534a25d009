"""A saved lifelong policy, put to work."""

from numpy.typing import ArrayLike

from deadreckon.agents.lifelong.policy import Imitator
from deadreckon.errors import unknown
from deadreckon.imitation.actor import ImitationActor
from deadreckon.policy.saved import SavedPolicy


class TaskActor(ImitationActor):
    """A saved lifelong policy. `act` takes `instruction=`."""

    def __init__(self, saved: SavedPolicy, seed: int = 0) -> None:
        self._whole: Imitator = saved.module
        self.tasks = [task["name"] for task in self._whole.tasks]
        """The tasks' names, in the order in which they were learned."""
        self.instructions = list(self._whole.instructions.numbers)
        """The instructions that it was trained on."""
        super().__init__(saved, seed)

    def reset(self, task: str | None = None, ended: ArrayLike | None = None) -> None:  # type: ignore[override]
        """Forget the episode so far. PackNet needs `task` where the instruction is ambiguous."""
        if task is not None and task not in self.tasks:
            raise unknown("task", task, self.tasks)
        if task is not None:
            self._module = self._whole.for_task(self.tasks.index(task))
        elif ended is None:
            self._module = self._whole
        super().reset(ended)
