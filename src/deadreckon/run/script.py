"""A script's sequence of loops, and the saves between them."""

import functools
import logging
import warnings
import weakref
from collections.abc import Iterator

from deadreckon.errors import InputError, Stopped
from deadreckon.run import resuming as reasons
from deadreckon.run.loops import Loop, LoopBounds, Observer, Steps
from deadreckon.run.parts import Parts, RandomStates
from deadreckon.run.resuming import Resumption
from deadreckon.run.signals import StopRequest
from deadreckon.run.state import State
from deadreckon.runtime import ranks

_log = logging.getLogger("deadreckon")
_OPEN = weakref.WeakSet["Script"]()


def is_repeating() -> bool:
    """Whether any run's script is going again through the code between its finished loops."""
    return any(script.is_repeating for script in _OPEN)


class Script:
    def __init__(self, state: State, observer: Observer | None) -> None:
        self._state, self._observer, self._stop = state, observer, StopRequest()
        self.loop: Loop | None = None  # The latest, until it is settled.
        self._resuming: Resumption | None = None
        self._save_wanted = self._looped = False
        self._stops_later = False  # Whether an earlier launch called `stop_early` from here on.
        self._pending_reasons: list[str] = []  # Why the run is inexact, if another loop begins.
        self._failed: int | None = None  # A step that raised, and may have changed some parts.

    @property
    def is_repeating(self) -> bool:
        """Whether the script is between loops that an earlier launch has been through."""
        return self._resuming is not None and self._resuming.repeating

    def restore(self, parts: Parts) -> None:
        self._resuming = self._state.restore(parts)
        _OPEN.add(self)

    def steps(self, schedule: LoopBounds) -> Steps:
        streams = RandomStates(self._state.parts) if self._resuming else None
        return Steps(functools.partial(self._begin, schedule, streams))

    def save(self, step: int | None) -> None:
        if self.loop and self.loop.in_step:
            self.loop.save_wanted = True
            return
        self.settle()
        state = self._state
        step = state.step if step is None or step == self._failed else step
        if step > state.step:
            self._save_as(step)
        elif step < state.step and not self.is_repeating:
            raise InputError(f"Cannot save as step {step}: the run has reached step {state.step}.")
        elif self._resuming:
            self._save_wanted = True  # At the end, unless a loop comes and undoes what came before.
        elif self._failed is None:
            state.save(
                "after a loop" if state.has_saved("in a loop", "after a loop") else "by hand"
            )
        elif not state.has_saved():  # Otherwise the checkpoint is exact, and the state may not be.
            self._flag_failed_step()
            state.save()

    def close(self, error: BaseException | None) -> None:
        _OPEN.discard(self)
        self.settle(error)
        state = self._state
        state.place.stopped_early |= self._stops_later
        if error:
            if self.is_repeating and isinstance(error, Exception):
                error.add_note(reasons.RAISED.format(step=state.step))
        elif self._resuming:
            self._end_early(self._resuming)
        elif self._looped:
            if state.place.over and not state.has_saved() and state.step:
                state.save("by hand")
            state.checkpoints.wait()
            state.launch.note(ended=state.step)

    def settle(self, error: BaseException | None = None) -> None:
        loop, self.loop = self.loop, None
        if loop:
            self._failed = loop.settle(error)

    def _begin(self, schedule: LoopBounds, streams: RandomStates | None) -> Iterator[int]:
        """`streams` are as they were at the call of `steps`, if the run was resuming."""
        self.settle()
        state, total, place = self._state, schedule.total, self._state.place
        if self._resuming:
            drawn = streams.drawn() if streams else set()
            reached = self._resuming.reaches(total, schedule.stride)
            goes_on = reached and self._catch_up(self._resuming, total)
            loop = self._loop_over(schedule) if goes_on else None
            return self._resume(loop, RandomStates(state.parts), drawn)
        place.stopped_early |= self._stops_later
        if self._failed is not None:  # It takes the place of the loop that raised.
            self._flag_failed_step()
            place.loops[-1]["total"] = total
        else:
            if place.loops and place.loops[-1]["total"] == total <= state.step:
                warnings.warn(
                    f"steps({total}) has nothing left to do. Its total counts from the start of "
                    "the run, so each epoch's loop needs a larger one.",
                    stacklevel=3,
                )
            if state.record_loop(total) and state.resumed_at == state.step and not self._looped:
                self._pending_reasons = [reasons.REPEATED]
        if state.step < total and ranks.anyone(bool(self._pending_reasons))[0]:
            state.launch.flag(state.step, self._pending_reasons)
            self._pending_reasons = []
        if state.metrics:
            state.rows.end()
        loop = self._loop_over(schedule)
        if state.has_saved("after a loop", "by hand") or (state.step and not state.has_saved()):
            state.save()  # From here, a resume has no code outside the loops left to redo.
        return loop.count()

    def _loop_over(self, schedule: LoopBounds) -> Loop:
        state, self._looped = self._state, True
        state.place.over = state.step >= schedule.total or state.place.stopped_early
        state.place.left = False
        state.parts.note_switches()
        self.loop = Loop(state, schedule, self._stop, self._observer)
        return self.loop

    def _catch_up(self, resuming: Resumption, total: int) -> bool:
        """Returns whether the checkpoint's loop goes on."""
        state, self._stops_later = self._state, self._state.place.stopped_early
        state.catch_up(resuming)
        self._resuming, self._save_wanted, self._looped = None, False, True
        self._pending_reasons, place = resuming.pending_reasons, state.place
        if not place.loops:
            state.record_loop(total)
        if self._stops_later and state.step < total and ranks.is_main():
            _log.warning("The run in %s stopped early, at step %d.", state.folder, state.step)
        if place.over and not (place.left and resuming.finished):
            return False
        if place.over:
            state.launch.flag(state.step, [] if place.asked else [reasons.LEFT])
        place.stopped_early = self._stops_later
        return True

    def _resume(self, loop: Loop | None, streams: RandomStates, drawn: set[str]) -> Iterator[int]:
        """A `zip` may draw from another iterable before it asks for a step."""
        state, drawn = self._state, drawn | streams.drawn()
        streams.put_back()
        if loop:
            if state.parts.loaders:  # Their iterators draw a seed, and go on from their places.
                drawn &= state.parts.named.keys()
            lost = drawn and not state.place.over
            state.launch.flag(state.step, [reasons.ZIPPED] if lost else [])
            yield from loop.count()

    def _save_as(self, step: int) -> None:
        """For a loop that does without `steps`."""
        state = self._state
        if self._resuming and state.place.loops:
            state.launch.flag(state.step, [reasons.REPEATED])
        self._flag_failed_step()
        self._resuming, state.step = None, step
        state.end_loop()
        stopping = self._observer and self._observer.end(state)[1]
        state.save("by hand")
        if stopping:
            raise Stopped

    def _flag_failed_step(self) -> None:
        """Call it before the state that a failed step left behind is saved or trained on."""
        if (step := self._failed) is not None:
            self._failed = None
            reason = f"step {step} raised part of the way through, and what it changed was kept"
            self._state.launch.flag(self._state.step, [reason])

    def _end_early(self, resuming: Resumption) -> None:
        """The script has ended without an error, and without reaching the checkpoint's loop."""
        state, place = self._state, resuming.place
        if resuming.passed_a_loop:
            state.launch.flag(state.step, [reasons.ENDED] if resuming.repeating else [])
            if self._save_wanted and ranks.is_main():
                _log.warning("save() did nothing, since no loop reached step %d.", state.step)
            return
        # Another command may well restore a run only to evaluate it.
        if place.over and not resuming.finished and state.launch.has_first_command():
            if len(place.loops) > 1 and not state.place.stopped_early:
                raise InputError(reasons.REFUSED.format(folder=state.folder, step=state.step))
            state.launch.flag(state.step, [reasons.SKIPPED])
        if self._save_wanted:
            resuming.load_streams()
            state.save("in a loop" if state.has_saved("in a loop") else "by hand")
