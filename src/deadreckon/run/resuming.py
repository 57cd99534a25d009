"""A script on its way from `restore` back to the place where its checkpoint was made.

The code in between ran before the checkpoint too, and must not count twice. It may hold whole
loops that have nothing left to do, such as finished epochs, and whatever stands between them.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from deadreckon.errors import InexactResumeWarning
from deadreckon.run.parts import OWN, Fingerprints, Parts
from deadreckon.run.reading import Checkpoint
from deadreckon.runtime import ranks
from deadreckon.runtime.seeds import GlobalStreams

ONE_LOOP = "one loop over run.steps(), with each epoch's work inside a step, resumes exactly"
_SKIPPED = f"the script skipped the code after the loop that made the checkpoint ({ONE_LOOP})"
_DRAWN = (
    "the random numbers drawn before the checkpoint's loop came out otherwise, which matters if "
    f"the loop uses them (if not, draw them in dr.preserve_rng(); {ONE_LOOP})"
)


@dataclass
class Place:
    """How far a script has got, beyond its step. A checkpoint keeps it."""

    total: int | None = None  # Of the latest loop.
    saves: int = 0  # Calls of `save` since that loop ended.
    left: list[int] = field(default_factory=list)  # The totals of the loops left by `break`.
    stopped_early: bool = False
    follows_a_loop: bool = False  # Whether the latest loop is not the script's first.


@dataclass
class Doubts:
    """Suspected causes of an inexact resume, which count only if a second loop begins."""

    parts: Parts
    skipped: bool  # A finished loop gave way to a longer one, as it does when a run is extended.
    drew: bool  # Perhaps for an evaluation, and perhaps for the epoch's order.
    began_at_save: bool  # The script went on from a `save` between loops, and not what followed.
    streams: str | None = None  # As the loop ended.
    saved: Fingerprints | None = None  # As they were at the latest `save` since.

    def end_loop(self) -> None:
        self.streams = self.parts.streams_fingerprint() if self.drew else None

    def note_save(self) -> None:
        self.saved = self.parts.fingerprints() if self.began_at_save else None

    def faults(self) -> list[str]:
        drew_again = self.streams and self.streams != self.parts.streams_fingerprint()
        skipped = self.skipped or (self.saved and self.saved != self.parts.fingerprints())
        return [_SKIPPED] * bool(skipped) + [_DRAWN] * bool(drew_again)


class Resumption:
    """Loads the parts, and loads again what the script has disturbed once it has caught up."""

    def __init__(self, checkpoint: Checkpoint, parts: Parts) -> None:
        self._checkpoint, self._parts = checkpoint, parts
        self.own = checkpoint.states[OWN]
        self.place = Place(**self.own.get("place", {}))  # Format 1 has neither place nor notes.
        self._notes = self.own.get("notes")
        self.had_ended = False  # Whether an earlier launch ran on from here to the script's end.
        self.doubts: Doubts | None = None
        self._passed: list[int] = []  # The totals of the loops that had nothing left to do.
        self._met_its_loop = self._drew_first = self._drew_last = False
        self._set_first: set[tuple[str, object]] = set()  # Entries changed before the first loop.
        self._saves = 0  # Since the latest loop.
        self._saves_to_pass = self._saves_to_redo = 0

    @property
    def passed_a_loop(self) -> bool:
        return bool(self._passed)

    @property
    def starts_redoing(self) -> bool:
        """Whether what follows, up to the checkpoint's `save`, is a finished script's last work."""
        return 0 < self._saves_to_redo == self._saves_to_pass

    @property
    def redoes(self) -> bool:
        return self._saves_to_redo > 0

    def load(self) -> list[str]:
        """Returns the reasons why the resume is inexact."""
        self._parts.check(self._checkpoint, self._notes)
        reasons = self._load(list(self._parts.named))
        self._fingerprints = self._parts.fingerprints()
        self._streams = self._parts.streams_fingerprint()
        return reasons

    def awaits_its_loop(self) -> bool:
        """Whether a loop made the checkpoint, none has begun, and no rank has changed a part."""
        if self.passed_a_loop or self.place.total is None:
            return False
        return not ranks.anyone(self._parts.fingerprints() != self._fingerprints)[0]

    def reaches_loop(self, total: int, stride: int) -> bool:
        """Whether training goes on from this loop. Otherwise an earlier launch was through it."""
        step, place = self._checkpoint.step, self.place
        streams = self._parts.streams_fingerprint()
        self._drew_last, self._streams = streams != self._streams, streams
        first, self._saves_to_redo = not self._passed, 0
        if total != place.total and total in place.left:
            reached = False
        elif step - stride < total <= step:
            # This loop ended at the checkpoint's step, which a `save` after it may have made.
            reached, self._saves_to_pass = not place.saves, place.saves
            self._met_its_loop = True
            if self.had_ended:  # The saves that also followed the loop before belong to the epoch.
                self._saves_to_redo = max(place.saves - self._saves, 0)
        else:
            reached = total > step
        if first:
            self._drew_first = self._drew_last
        if reached:
            place.left = [each for each in place.left if each in (*self._passed, total)]
        else:
            self._set_first = self._changed() if first else self._set_first
            self._passed.append(total)
        self._saves = 0
        return reached

    def reaches_save(self) -> bool:
        """Whether this call of `save`, after a loop that was passed, made the checkpoint."""
        self._saves, self._saves_to_pass = self._saves + 1, self._saves_to_pass - 1
        return self._saves_to_pass == 0

    def loop_faults(self) -> list[str]:
        """Why it is inexact to train on in the loop that has been reached."""
        if self._saves_to_pass > 0:
            return [f"the save() that made the checkpoint was not called again ({ONE_LOOP})"]
        if (total := self.place.total) is None:
            return []
        midway = total > self._checkpoint.step
        if self._passed:
            return [_DRAWN] * (midway and self._drew_first and self._drew_last)
        skipped, drew = not (midway or self.place.saves), midway and self._drew_first
        self.doubts = Doubts(self._parts, skipped, drew, self.place.saves > 0)
        return [_SKIPPED] * skipped + [_DRAWN] * drew if self.place.follows_a_loop else []

    def exit_faults(self) -> list[str]:
        """Why it is inexact for the script to end here, without having caught up."""
        several = len(self._passed) > 1 or (self.passed_a_loop and self.place.follows_a_loop)
        if not several or self._met_its_loop or self.place.stopped_early:
            return []
        return [
            "the script ended before it reached the checkpoint's loop, perhaps because the code "
            f"between finished loops ran again on the restored parts ({ONE_LOOP})"
        ]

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
        changed = self._changed()
        # A change before the first loop may be meant, as a new learning rate is, so it stands.
        kept = _names(changed & self._set_first if self._passed else changed)
        reasons = [f"the code between restore() and the loop changed {name!r}" for name in kept]
        undone = [name for name in _names(changed) if name not in kept]
        return reasons + self._load([*undone, *self._parts.streams])

    def keep_redone(self) -> list[str]:
        """Like `catch_up`, for work after the last loop, which may differ on purpose and stands."""
        names = _names(self._changed())
        reasons = [f"the code after the last loop ran again, and changed {n!r}" for n in names]
        return reasons + self._load(self._parts.streams)

    def _changed(self) -> set[tuple[str, object]]:
        return _differing(self._parts.fingerprints(), self._fingerprints)

    def _load(self, names: list[str]) -> list[str]:
        def load() -> None:
            self._parts.load(self._checkpoint, self._notes, names)
            self._parts.load_beside_states(self._checkpoint, self._notes)

        reasons = _inexact_reasons(load)
        if not self._checkpoint.inherited:  # A new rank keeps streams of its own.
            GlobalStreams().load_state_dict(self.own["streams"])
        return reasons


def _differing(a: Fingerprints, b: Fingerprints) -> set[tuple[str, object]]:
    return {entry for entry, _ in a.items() ^ b.items()}


def _names(entries: set[tuple[str, object]]) -> list[str]:
    return sorted({name for name, _ in entries})


def _inexact_reasons(work: Callable[[], None]) -> list[str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", InexactResumeWarning)
        work()
    for warning in caught:
        if warning.category is not InexactResumeWarning:
            warnings.warn(warning.message, stacklevel=3)
    return [str(w.message).rstrip(".") for w in caught if w.category is InexactResumeWarning]
