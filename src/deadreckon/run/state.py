"""What a checkpoint holds of a run, and how that gets in and out."""

import contextlib
import math
from collections.abc import Iterator

import torch

from deadreckon.errors import InputError, RunError, blaming
from deadreckon.run import codec, provenance
from deadreckon.run.checkpoints import Checkpoints, Draft
from deadreckon.run.config import differences
from deadreckon.run.launch import Launch
from deadreckon.run.memory import naming_lack_of_memory
from deadreckon.run.metrics import Metrics
from deadreckon.run.parts import Fingerprints, Parts, RandomStates, differing
from deadreckon.run.place import Place, Saved
from deadreckon.run.reading import OWN
from deadreckon.run.resuming import Resumption
from deadreckon.run.rows import Rows
from deadreckon.runtime import determinism, ranks
from deadreckon.runtime.seeds import GlobalStreams
from deadreckon.types import Record


class State:
    """The step, the parts, the script's place and the log. Every rank makes each call."""

    def __init__(
        self, launch: Launch, checkpoints: Checkpoints, background: bool, single_loop: bool
    ) -> None:
        self._single_loop = single_loop
        self.launch, self.checkpoints, self._background = launch, checkpoints, background
        self.step, self.parts, self.place, self.rows = 0, Parts({}), Place(), Rows()
        self.metrics: Metrics | None = None  # Only rank 0 writes.
        self.folder, self._kernels = launch.folder, ""
        self.watch: determinism.Watch | None = None
        self.resumed_at: int | None = None
        self._saved: tuple[int, Saved] | None = None  # The latest checkpoint.
        self._first: Fingerprints | None = None  # From `restore`, until the first loop.
        self._streams: RandomStates | None = None  # As they were when the latest loop ended.

    def watch_kernels(self, choose: bool) -> None:
        """Until the launch ends. It may `choose` deterministic ones, unless the script has."""
        if choose and not torch.are_deterministic_algorithms_enabled():
            self.launch.lock.enter_context(determinism.keeping_kernels())
            determinism.choose_kernels(strict=False)
        self.watch = self.launch.lock.enter_context(determinism.Watch(self._note_operation))

    def _note_operation(self, name: str) -> None:
        self.launch.flag_alone(self.step, f"{name} has no deterministic kernel on this GPU")

    def has_saved(self, *kinds: Saved) -> bool:
        """Whether this step has a checkpoint, and of one of these kinds if any are given."""
        step, kind = self._saved or (None, None)
        return step == self.step and (not kinds or kind in kinds)

    def restore(self, parts: Parts) -> Resumption | None:
        """Load the newest checkpoint, if there is one."""
        self._kernels = provenance.math_kernels(parts.gpus)
        if not (latest := self.checkpoints.load(parts.gpus)):
            if (self.folder / "summary.json").exists():
                raise InputError(
                    f"{self.folder} has finished, but its checkpoints are gone, so it cannot "
                    "continue. Start again in a new folder."
                )
            if self.metrics:
                self.metrics.rewind(None, 0 if self.launch.follows_training() else math.inf)
                self.launch.note(began=True)
            self.parts = parts
            self._first, self._streams = parts.fingerprints(), RandomStates(parts)
            return None
        with self._reading(latest.step):
            finished = self._single_loop or self.launch.has_ended_at(latest.step)
            resuming = Resumption(
                latest, self.checkpoints.loop_end(latest, parts.gpus), parts, finished
            )
            before, now = resuming.latest["conditions"], self._conditions()
            reasons = differences(before, now, skip=now.keys() - before.keys()) + resuming.load()
            self.launch.inexact += resuming.latest["inexact"]
            self.step, self.parts, self.place = latest.step, parts, resuming.latest_place
            self._saved = latest.step, self.place.saved
            [self.place.stopped_early] = ranks.anyone(self.place.stopped_early)
            if self.metrics:
                if not self.metrics.reaches(resuming.own["metrics"]):
                    reasons.append("metrics.jsonl has lost rows that the checkpoint counted")
                self.metrics.rewind(resuming.latest["metrics"], self.step)
        self.launch.flag(self.step, reasons)
        self.resumed_at, self._streams = self.step, RandomStates(parts)
        self._first = None if self.place.loops else resuming.fingerprints
        return resuming if self.place.loops or self.place.saved != "by hand" else None

    def catch_up(self, resuming: Resumption) -> None:
        with self._reading(self.step):
            reasons = resuming.catch_up()
            self.place, self._streams = resuming.place, RandomStates(self.parts)
            if self.metrics:
                self.metrics.rewind(resuming.own["metrics"], self.step)
        self.launch.flag(self.step, reasons)

    def record_loop(self, total: int) -> bool:
        """Note what the code before a loop has done, and return whether it has done anything."""
        assert self._streams is not None
        before, self._streams = self._streams, RandomStates(self.parts)
        after = self._streams.fingerprints
        draws = {name: (before.states.get(name), after[name]) for name in sorted(before.drawn())}
        self.place.loops.append({"total": total, "draws": draws})
        if self._first is not None:
            self.place.setup = sorted(differing(self.parts.fingerprints(), self._first))
            self._first = None
        return bool(draws or self.place.setup)

    def end_loop(self, left: bool = False, seen: bool = True) -> None:
        """If its end was not `seen`, the code after it has run already."""
        self.place.over, self.place.left = True, left
        if seen:
            self._streams = RandomStates(self.parts)

    def raise_if_not_finite(self) -> None:
        self.rows.read()
        if self.rows.not_finite:
            raise RunError(self.rows.not_finite)

    def save(self, saved: Saved = "in a loop") -> None:
        self.place.saved, beside = saved, saved == "after a loop"
        with naming_lack_of_memory(f"saving step {self.step}"):
            self.checkpoints.save(self.step, self._capture, self._background, beside)
        self._saved = self.step, saved

    def draft(self) -> Draft:
        """Write this rank's share of a checkpoint that `commit` may later make real."""
        self.place.saved = "in a loop"
        return self.checkpoints.draft(self.step, self._capture)

    def commit(self, draft: Draft) -> None:
        with naming_lack_of_memory(f"saving step {self.step}"):
            self.checkpoints.commit(draft)
        self._saved = self.step, "in a loop"

    def _capture(self) -> dict[str, codec.Encoded]:
        self.raise_if_not_finite()
        mark = self.metrics and self.metrics.mark()
        encoded, notes = self.parts.capture()
        own = {
            "streams": GlobalStreams().state_dict(),
            "metrics": mark,
            "conditions": self._conditions(),
            "inexact": self.launch.inexact,
            "place": vars(self.place),
            "notes": notes,
        }
        return encoded | {OWN: codec.encode(own, OWN)}

    def _conditions(self) -> Record:
        return provenance.conditions() | {"the math kernels' checksum": self._kernels}

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        source = f"checkpoint of step {step} in {self.folder}"
        with naming_lack_of_memory(f"restoring the {source}"), blaming(f"The {source}"):
            yield
