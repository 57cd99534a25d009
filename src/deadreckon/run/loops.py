"""How the loop over `Run.steps` was left, when it did not run to its end.

Python closes a generator in the same way after `break`, after an exception, and when `zip` finds
that another iterable has run out. A step that raised must not be saved, and the other two must, so
this looks at where the `for` statement's own frame stands.
"""

import contextlib
import dis
import enum
import functools
import gc
import inspect
import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Exit(enum.Enum):
    EXHAUSTED = enum.auto()  # The body ran to its end, and the loop did not ask for more.
    BROKE = enum.auto()  # By `break` or `return`.
    RAISED = enum.auto()
    UNKNOWN = enum.auto()


def consumer(frame: FrameType) -> FrameType:
    """The frame that draws from a generator's, through wrappers such as tqdm."""
    while frame.f_code.co_flags & _SUSPENDABLE and frame.f_back:
        frame = frame.f_back
    return frame


class ForStatement(NamedTuple):
    """The instruction that asked for a step. It is `next()` or the like if no loop did."""

    code: CodeType
    offset: int

    def left_by(self, generator: FrameType) -> Exit:
        """Call it as the generator closes, which is at once unless a variable still holds it."""
        frame = consumer(generator)
        if frame.f_code is not self.code or _lines(*self) is None:
            return Exit.UNKNOWN
        operation = dis.opname[self.code.co_code[frame.f_lasti]]
        if operation == "POP_TOP":
            return Exit.BROKE
        # An exception that is on its way out shows only in the traceback that it has begun.
        traces = [x for x in gc.get_referrers(frame) if isinstance(x, TracebackType)]
        if frame.f_lasti != self.offset and operation not in ("END_FOR", "POP_ITER"):
            return Exit.RAISED if traces else Exit.UNKNOWN
        if frame is not generator.f_back:
            return Exit.UNKNOWN  # A generator in between may have raised.
        failed = any(trace.tb_lasti == frame.f_lasti for trace in traces)  # In a `zip`.
        return Exit.RAISED if failed else Exit.EXHAUSTED


@dataclass(eq=False)
class Loop:
    """One call of `Run.steps`."""

    total: int
    save_every: int | None
    log_every: int
    stride: int
    generator: weakref.ref | None = None
    statement: ForStatement | None = None  # Which asked for the step under way.
    state_at_save: object = None  # Fingerprints from the latest `save`, if it may be made late.
    signals: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def note_consumer(self) -> None:
        """Call it from the generator, before each step. The frame is not kept: it may hold us."""
        frame = consumer(sys._getframe(1))
        if self.statement != (frame.f_code, frame.f_lasti):
            self.statement = ForStatement(frame.f_code, frame.f_lasti)

    @functools.cached_property
    def may_be_held(self) -> bool:
        """Whether more than the `for` statement has the generator, which may hide a `break`."""
        steps = self.generator and self.generator()
        # Ours and the argument's are two references. A wrapper may be held where it cannot be seen.
        return sys.getrefcount(steps) > 3 or bool(gc.get_referrers(steps))

    def zipped_with(self) -> tuple[tuple, tuple]:
        """The iterators before and after the steps, in a `zip` that has them."""
        steps = self.generator and self.generator()
        for held in gc.get_referrers(steps):
            if type(held) is tuple and all(isinstance(each, Iterator) for each in held):
                return held[: held.index(steps)], held[held.index(steps) + 1 :]
        return (), ()

    def raised(self, error: BaseException | None) -> bool:
        """Whether `error` came out of the loop's body, and not from the code after it."""
        if error is None:
            return False
        return self._contains(traceback.walk_tb(error.__traceback__)) or self.raised(
            error.__context__
        )

    def is_running(self) -> bool:
        """Whether the caller is inside the loop's body."""
        return self._contains(traceback.walk_stack(sys._getframe()))

    def _contains(self, places: Iterable[tuple[FrameType, int]]) -> bool:
        if self.statement is None or (lines := _lines(*self.statement)) is None:
            return True
        return any(frame.f_code is self.statement.code and n in lines for frame, n in places)


@functools.lru_cache(64)
def _lines(code: CodeType, offset: int) -> range | None:
    """The lines of the `for` statement whose FOR_ITER is at `offset`."""
    instructions = list(dis.get_instructions(code))
    head = [each for each in instructions if each.offset <= offset][-1]  # 3.12 points past it.
    if head.opname != "FOR_ITER":
        return None
    body = [each for each in instructions if head.offset <= each.offset < head.argval]
    lines = [each.positions.lineno for each in body if each.positions and each.positions.lineno]
    return range(min(lines), max(lines) + 1)
