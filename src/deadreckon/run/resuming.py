"""A script on its way from `restore` back to the loop that made its checkpoint.

The loops before that one have nothing left to do, but the code between them runs again. It gets
the random numbers that it got before, and what it does to the parts is undone.
"""

import logging
import warnings
from collections.abc import Iterable

from deadreckon.errors import InexactResumeWarning
from deadreckon.run.parts import Parts, RandomStates, differing
from deadreckon.run.place import Place
from deadreckon.run.reading import OWN, Checkpoint
from deadreckon.runtime import ranks
from deadreckon.runtime.seeds import GlobalStreams
from deadreckon.types import Record

_log = logging.getLogger("deadreckon")
_ADVICE = "every launch must call the same loops, finished ones too"
_DRAWN = (
    "the random numbers drawn before a loop came out otherwise (if no loop uses them, draw them "
    "in dr.preserve_rng())"
)
SKIPPED = f"the script may have skipped the code after a loop ({_ADVICE})"
REPEATED = "the code outside the loops ran again, on parts that it may already have changed"
ENDED = (
    "the script ended before it reached the checkpoint's loop, perhaps because the code between "
    "finished loops ran again on the restored parts (end them with run.stop_early())"
)
LEFT = (
    "training goes on after a break, whose step may not have been complete (if it is, call "
    "run.save() before the break)"
)
ZIPPED = (
    "something was drawn between run.steps() and its first step (in a zip, put run.steps() "
    "first, and wrap a DataLoader in dr.Cycle)"
)
REFUSED = (
    "The run in {folder} was stopped after the loop that ended at step {step}. This launch called "
    f"no loop, so the code after that one is missing: {_ADVICE}. To only read a model, use "
    "dr.load_model."
)
RAISED = (
    "The run was resuming at step {step}, so the code after its finished loops ran again, on the "
    "restored parts. If that is the cause, do each epoch's last work inside its last step."
)


class Resumption:
    """`latest` is the newest save, and `loop_end` the one beside it if it followed a loop.

    `finished` says whether the script has run on from there to its end.
    """

    def __init__(
        self, latest: Checkpoint, loop_end: Checkpoint | None, parts: Parts, finished: bool
    ) -> None:
        self.step, self.latest = latest.step, latest.states[OWN]
        self.latest_place = Place.read(self.latest.get("place", {}))
        point = loop_end if loop_end and self.latest_place.saved == "after a loop" else latest
        self._parts, self._loaded, self._point = parts, latest, point
        self._own = {latest: self.latest, point: point.states[OWN]}
        self.place = Place.read(self.own.get("place", {}))
        self.finished = finished
        self.passed_a_loop = self.repeating = False
        self.pending_reasons: list[str] = []  # Why the resume is inexact, if another loop follows.
        self._next = 0  # Among the place's loops.
        self._reasons: list[str] = []
        self._edited: set[tuple[str, str]] = set()

    @property
    def own(self) -> Record:
        """The run's own state in the checkpoint from which training goes on."""
        return self._own[self._point]

    def load(self) -> list[str]:
        """Returns the reasons why the resume is inexact."""
        notes = self.latest.get("notes", {})
        self._parts.check(self._loaded, notes)
        reasons = self._load(self._loaded, self._parts.named) + self._parts.unrepeatable(notes)
        self.fingerprints = self._parts.fingerprints()
        self._repeat_draws()
        return reasons

    def reaches(self, total: int, stride: int) -> bool:
        """Whether a loop that the script now begins is the checkpoint's, and not a finished one."""
        if not self.passed_a_loop:  # A change that the first launch did not make here is meant.
            changed = self._changed()
            self._edited = changed - set(self.place.setup)
            if (again := changed - self._edited) and ranks.is_main():
                what = "The code before the first loop changed %r again. That counts only once."
                _log.warning(what, min(again)[0])
        totals = [loop["total"] for loop in self.place.loops]
        known = total in totals[self._next :]
        if not known and total <= self.step - stride:
            self.passed_a_loop = True
            return False
        index = totals.index(total, self._next) if known else len(totals) - 1
        if totals:
            draws, now = self.place.loops[index]["draws"], RandomStates(self._parts).fingerprints
            drawn = self._streams.drawn() & draws.keys()
            if any(now[name] != draws[name][1] for name in drawn):
                self._reasons.append(_DRAWN)
            # The loop after one that was left may have the same total, and be mistaken for it.
            if self.place.left and not self.finished and drawn != draws.keys():
                self._reasons.append(SKIPPED)
            if not known:
                self._change_total(total, skipped=index > self._next)
        if self.place.saved != "in a loop":
            self._reasons.append(REPEATED)
        self._next = index + 1
        if self._next >= len(totals):
            return True
        self.passed_a_loop = self.repeating = True
        self._repeat_draws()
        return False

    def catch_up(self) -> list[str]:
        """Undo what has happened since `load`. Returns the reasons why that is not exact."""
        changed = self._changed()
        kept = sorted({name for name, _ in changed & self._edited})
        reasons = [f"the code between restore() and the loop changed {name!r}" for name in kept]
        stale = {name for name, _ in changed} | set(self._parts.streams)
        stale = stale if self._point is self._loaded else set(self._parts.named)
        names = [name for name in self._parts.named if name in stale and name not in kept]
        return self._reasons + reasons + self._load(self._point, names)

    def load_streams(self) -> None:
        self._load(self._loaded, self._parts.streams)

    def _change_total(self, total: int, skipped: bool) -> None:
        """The last loop is longer or shorter, or else the script has gone straight to the next."""
        if self.place.over and (skipped or not self.finished):
            self._reasons.append(SKIPPED)
            self._point = self._loaded
        elif len(self.place.loops) > 1 and not self.finished:
            self._reasons.append(f"a loop's total has changed to {total} ({_ADVICE})")
        elif len(self.place.loops) == 1:
            self.pending_reasons = [SKIPPED]
        self.place.loops[-1]["total"] = total
        self.place.over, self.finished = self.place.left, True

    def _repeat_draws(self) -> None:
        for loop in self.place.loops[self._next :][:1]:
            if not self._loaded.inherited:
                self._parts.set_streams({name: was for name, (was, _) in loop["draws"].items()})
        self._streams = RandomStates(self._parts)

    def _changed(self) -> set[tuple[str, str]]:
        return differing(self._parts.fingerprints(), self.fingerprints)

    def _load(self, checkpoint: Checkpoint, names: Iterable[str]) -> list[str]:
        own = self._own[checkpoint]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", InexactResumeWarning)
            self._parts.load(checkpoint, own.get("notes", {}), names)
            self._parts.load_beside_states(checkpoint, own.get("notes", {}))
        if not checkpoint.inherited:  # A new rank keeps streams of its own.
            GlobalStreams().load_state_dict(own["streams"])
        for warning in caught:
            if warning.category is not InexactResumeWarning:
                warnings.warn(warning.message, stacklevel=3)
        return [str(w.message).rstrip(".") for w in caught if w.category is InexactResumeWarning]
