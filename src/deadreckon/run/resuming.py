"""A script on its way from `restore` back to the place where its checkpoint was made.

The code in between ran before the checkpoint too, and must not count twice. It may hold whole
loops that have nothing left to do, such as finished epochs, and whatever stands between them.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from deadreckon.errors import InexactResumeWarning
from deadreckon.run.parts import OWN, Parts
from deadreckon.run.reading import Checkpoint
from deadreckon.runtime import ranks
from deadreckon.runtime.seeds import GlobalStreams


@dataclass
class Place:
    """How far a script has got, beyond its step. A checkpoint keeps it."""

    total: int | None = None  # Of the latest loop.
    saves: int = 0  # Calls of `save` since that loop ended.
    left: list[int] = field(default_factory=list)  # The totals of the loops left by `break`.
    stopped_early: bool = False


class Resumption:
    """Loads the parts, and loads again what the script has disturbed once it has caught up."""

    def __init__(self, checkpoint: Checkpoint, parts: Parts) -> None:
        self._checkpoint, self._parts = checkpoint, parts
        self.own = checkpoint.states[OWN]
        self.place = Place(**self.own.get("place", {}))  # Format 1 has neither place nor notes.
        self._notes = self.own.get("notes")
        self.passed_a_loop = False
        self._saves_to_pass = 0

    def load(self) -> list[str]:
        """Returns the reasons why the resume is inexact."""
        self._parts.check(self._checkpoint, self._notes)
        reasons = self._load(list(self._parts.named))
        self._fingerprints = self._parts.fingerprints()
        return reasons

    def awaits_its_loop(self) -> bool:
        """Whether a loop made the checkpoint, none has begun, and no rank has changed a part."""
        if self.passed_a_loop or self.place.total is None:
            return False
        return not ranks.anyone(self._parts.fingerprints() != self._fingerprints)[0]

    def reaches_loop(self, total: int, stride: int) -> bool:
        """Whether training goes on from this loop. Otherwise an earlier launch was through it."""
        step, place = self._checkpoint.step, self.place
        if total != place.total and total in place.left:
            reached = False
        elif step - stride < total <= step:
            # This loop ended at the checkpoint's step, which a `save` after it may have made.
            reached, self._saves_to_pass = not place.saves, place.saves
        else:
            reached = total > step
        self.passed_a_loop |= not reached
        return reached

    def reaches_save(self) -> bool:
        """Whether this call of `save`, after a loop that was passed, made the checkpoint."""
        self._saves_to_pass -= 1
        return self._saves_to_pass == 0

    def zip_faults(self, before: tuple, after: tuple) -> list[str]:
        """Why a loop is inexact, given what `zip` draws from before its steps and after them."""
        named = self._parts.named
        reasons = [
            f"zip() draws from {name!r} before each save, so a batch is lost: put run.steps() first"
            for name, part in named.items()
            if any(part is each for each in before)
        ]
        loads = any(isinstance(each, _BaseDataLoaderIter) for each in before + after)
        if loads and not any(isinstance(part, DataLoader) for part in named.values()):
            reasons.append("the DataLoader in zip() starts its epoch again: wrap it in dr.Cycle")
        return reasons

    def catch_up(self) -> list[str]:
        """Undo what has happened since `load`. Returns the reasons why that is not exact."""
        now = self._parts.fingerprints()
        changed = sorted(name for name in now if now[name] != self._fingerprints[name])
        if self.passed_a_loop:
            return self._load([*changed, *self._parts.streams])
        # This may be meant, as when a new learning rate is set, so it is not undone.
        reasons = [f"the code between restore() and the loop changed {name!r}" for name in changed]
        return reasons + self._load(self._parts.streams)

    def _load(self, names: list[str]) -> list[str]:
        def load() -> None:
            self._parts.load(self._checkpoint, self._notes, names)
            self._parts.load_beside_states(self._checkpoint, self._notes)

        reasons = _inexact_reasons(load)
        if not self._checkpoint.inherited:  # A new rank keeps streams of its own.
            GlobalStreams().load_state_dict(self.own["streams"])
        return reasons


def _inexact_reasons(work: Callable[[], None]) -> list[str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", InexactResumeWarning)
        work()
    for warning in caught:
        if warning.category is not InexactResumeWarning:
            warnings.warn(warning.message, stacklevel=3)
    return [str(w.message).rstrip(".") for w in caught if w.category is InexactResumeWarning]
