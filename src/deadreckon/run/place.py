"""How far a script has got among its loops, which a checkpoint keeps beside its step."""

from dataclasses import dataclass, field
from typing import Literal, Self, TypedDict

from deadreckon.types import Record

Saved = Literal["in a loop", "after a loop", "by hand"]
"""A save after a loop has the loop's last checkpoint beside it. One by hand has no such thing."""


class LoopRecord(TypedDict):
    total: int
    # For each stream that the code before the loop drew from: its state before that, and its
    # fingerprint after.
    draws: dict[str, tuple[object, str]]


@dataclass
class Place:
    loops: list[LoopRecord] = field(default_factory=list)
    # The entries of parts that the code before the first loop changed.
    setup: list[tuple[str, str]] = field(default_factory=list)
    over: bool = False  # Whether the last loop has ended,
    left: bool = False  # whether it was left before its total,
    asked: bool = False  # and whether the step that left it had called `save`.
    stopped_early: bool = False
    saved: Saved = "in a loop"

    @classmethod
    def read(cls, stored: Record) -> Self:
        if "loops" in stored:
            return cls(**stored)
        # Checkpoints of release 0.2 name the last loop and those left by break, and 0.1's none.
        last = stored.get("total")
        by_hand = stored.get("saves") or (stored and last is None)
        totals = [] if last is None else [*(t for t in stored["left"] if t != last), last]
        return cls(
            [{"total": total, "draws": {}} for total in totals],
            stopped_early=stored.get("stopped_early", False),
            saved="by hand" if by_hand else "in a loop",
        )
