"""One loop over `Run.steps`.

A step is complete when its loop asks for the next. Python closes a generator in the same way after
a `break` and after an exception, so the step at which a loop is left is written as a draft. That
becomes a checkpoint once the script is seen to go on without an error.
"""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from deadreckon.errors import InputError, Stopped
from deadreckon.run.checkpoints import Draft
from deadreckon.run.signals import StopRequest, Watchdog, handling_stops
from deadreckon.run.state import State
from deadreckon.runtime import ranks

_log = logging.getLogger("deadreckon")


def is_due(step: int, every: int | None, stride: int = 1) -> bool:
    """Whether the stride that ended at `step` reached a multiple of `every`."""
    return bool(every and step // every > (step - stride) // every)


class LoopBounds(NamedTuple):
    total: int
    save_every: int | None
    log_every: int
    stride: int


class Observer(Protocol):
    """Sees the parts at each step, as `deadreckon verify` does."""

    def begin(self, state: State) -> None: ...

    def end(self, state: State, ends_loop: bool = False) -> tuple[bool, bool]:
        """Returns whether to save now, and whether to stop."""


class Steps(Iterator[int]):
    """Each `for` gets a generator of its own, which a `break` closes even if a bar holds this."""

    def __init__(self, begin: Callable[[], Iterator[int]]) -> None:
        self._begin = begin
        self._held: Iterator[int] | None = None

    def __iter__(self) -> Iterator[int]:
        steps, self._held = self._held or self._begin(), None
        return steps

    def __next__(self) -> int:
        self._held = iter(self)
        return next(self._held)


class Loop:
    def __init__(
        self, state: State, schedule: LoopBounds, stop: StopRequest, observer: Observer | None
    ) -> None:
        self._state, self._schedule, self._stop, self._observer = state, schedule, stop, observer
        self.in_step = self.row_wanted = self.save_wanted = False
        self._open = self._checked = self._settled = False
        self._draft: Draft | None = None
        self._signals, self._errors = contextlib.ExitStack(), _errors()
        self._alone = ranks.world_size() == 1

    def count(self) -> Iterator[int]:
        state, (total, _, _, stride) = self._state, self._schedule
        try:
            self._signals.enter_context(handling_stops(self._stop))
            self._signals.enter_context(Watchdog(lambda: f"step {state.step} to end and be saved"))
            while state.step < total and not (state.place.stopped_early or self._settled):
                state.step += stride
                if state.watch:
                    state.watch.go_first()
                if self._observer:
                    self._observer.begin(state)
                self.in_step = self._open = True
                yield state.step
                if self._settled:
                    raise InputError("The run is closed, or a later loop took this one's place.")
                self._open = False
                self._end_step()
        except GeneratorExit:
            if not (self._settled or self._stop.insisted):
                self._leave()
                self._draft = state.draft()
        finally:
            self.in_step = False
            self._signals.close()

    def settle(self, error: BaseException | None) -> int | None:
        """Decide on a step that was left open. Returns it if it raised, or may have."""
        state, hidden, self._settled, self.in_step = self._state, self.in_step, True, False
        self._signals.close()
        if not self._open:
            return None
        new = (
            now is not None and now is not old
            for now, old in zip(_errors(), self._errors, strict=True)
        )
        if error or any(new) or not (self._draft or hidden):
            if self._draft:
                self._draft.discard()
            state.step -= self._schedule.stride
            state.place.over = state.place.left = state.place.stopped_early = False
            self._stop.made = self._stop.insisted = False
            return state.step + self._schedule.stride
        [state.place.stopped_early] = ranks.anyone(state.place.stopped_early)
        if self._draft:
            state.commit(self._draft)
        else:  # A variable holds the generator, as in `pairs = enumerate(run.steps(n))`.
            self._leave(seen=False)
        return None

    def _end_step(self) -> None:
        state, place, schedule = self._state, self._state.place, self._schedule
        flags = self._stop.made, self.save_wanted, place.stopped_early
        stopping, wanted, place.stopped_early = flags if self._alone else ranks.anyone(*flags)
        last, self.save_wanted = state.step >= schedule.total, False
        if self._observer:
            pausing, done = self._observer.end(state, last)
            wanted, stopping = wanted or pausing, stopping or done
        last |= place.stopped_early
        self._end_row(last)
        if last:
            state.end_loop()
        if last or stopping or wanted or is_due(state.step, schedule.save_every, schedule.stride):
            state.save()
        elif not self._checked:
            state.parts.check_storable()  # Optimizers and lists have only now got their contents.
        self._checked = True
        if last or stopping:
            state.checkpoints.wait()  # The code after the loop may read the checkpoint.
        if stopping:
            self._stop.made = False
            if ranks.is_main():
                _log.warning("Stopped and saved at step %d, in %s.", state.step, state.folder)
            raise Stopped

    def _leave(self, seen: bool = True) -> None:
        state = self._state
        left = state.step < self._schedule.total and not state.place.stopped_early
        self._end_row(not left)
        state.end_loop(left, seen)
        state.place.asked = self.save_wanted

    def _end_row(self, last: bool) -> None:
        state, schedule = self._state, self._schedule
        wanted, self.row_wanted = self.row_wanted or last, False
        if state.metrics and (wanted or is_due(state.step, schedule.log_every, schedule.stride)):
            state.rows.end(state.step)
            if not self._open:  # A generator that is closing must not raise.
                state.metrics.flush_if_due()


def _errors() -> tuple[object, object]:
    """The exception that is being handled, and the last one that ended a notebook's cell."""
    return sys.exception(), getattr(sys, "last_value", None)
