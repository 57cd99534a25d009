"""`Run`: a folder, a loop that resumes exactly, and a log."""

import contextlib
import dataclasses
import logging
import operator
import sys
import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Self

from deadreckon import files
from deadreckon.errors import InexactResumeWarning, InputError, RunError, Stopped, blaming
from deadreckon.run import codec, provenance
from deadreckon.run import folder as folders
from deadreckon.run.checkpoints import Checkpoints
from deadreckon.run.config import differences, plain_config
from deadreckon.run.loops import Exit, Loop
from deadreckon.run.memory import naming_lack_of_memory
from deadreckon.run.metrics import Metrics
from deadreckon.run.parts import OWN, Parts
from deadreckon.run.probe import Probe
from deadreckon.run.resuming import ONE_LOOP, Doubts, Place, Resumption
from deadreckon.run.rows import Rows
from deadreckon.run.signals import StopRequest, Watchdog, handling_stops
from deadreckon.run.trackers import Tracker, Trackers
from deadreckon.runtime import launchers, ranks
from deadreckon.runtime.seeds import GlobalStreams, seed_all
from deadreckon.types import Record, Values

_log = logging.getLogger("deadreckon")


def is_due(step: int, every: int | None, stride: int = 1) -> bool:
    """Whether the stride that ended at `step` reached a multiple of `every`."""
    return bool(every and step // every > (step - stride) // every)


class Run:
    """One experiment in one folder. Opening the folder again continues it.

        with Run("runs/demo", config=config, seed=0) as run:
            model, optimizer = build(config)
            run.restore(model=model, optimizer=optimizer)
            for step in run.steps(100_000, save_every=1_000):
                run.log(loss=update(model, optimizer))

    Under torchrun or srun, every rank makes the same calls, and only rank 0's values are logged.

    Args:
        folder: New, empty, or holding this run.
        config: Anything that `plain_config` takes. A run refuses to continue with another.
        seed: Seeds Python, NumPy and torch, alike on all ranks until `restore`.
        may_change: Settings, or groups of them, that may differ from one launch to the next.
        keep: How many checkpoints stay. None keeps all.
        trackers: `WandB` and `TensorBoard` objects that mirror the log.
        fresh: Start in the next free numbered folder instead of continuing.
        deterministic: Use only kernels that repeat exactly, which matters on a GPU.
        background_saves: Hold the loop only while a save copies the state, and write it from a
            thread. The copy's memory stays allocated until the run closes.
        check_finite: Raise `RunError` if a step logs NaN or infinity, at the latest before the
            next save. Values logged with `step=`, such as an evaluation's, are exempt.
    """

    def __init__(
        self,
        folder: files.PathLike,
        *,
        config: object = None,
        seed: int | None = None,
        may_change: Collection[str] = (),
        keep: int | None = 3,
        trackers: Tracker | Iterable[Tracker] = (),
        fresh: bool = False,
        deterministic: bool = False,
        background_saves: bool = False,
        check_finite: bool = False,
    ) -> None:
        _check_positive(keep=keep)
        settings = None if config is None else plain_config(config)
        if seed is not None:
            seed_all(seed, deterministic=deterministic)
        elif deterministic:
            raise InputError("A deterministic run needs a seed.")
        ranks.connect()
        if not fresh or launchers.under_srun():  # A fresh folder is rank 0's choice.
            _check_same_on_all_ranks(folder)
        path = folders.redirected(folder)
        if fresh:
            path = ranks.on_main(lambda: folders.numbered_folder(folder))
        self.folder = path.absolute()
        self.step = 0
        """The step under way, or outside the loop the last one completed."""
        self.inexact: list[str] = []
        """Why this run may differ from one that never stopped. Empty while it is exact."""

        self._seed = None if seed is None else int(seed)
        self._parts: Parts | None = None
        self._checkpoints = Checkpoints(self.folder, keep)
        self._background, self._alone = background_saves, ranks.world_size() == 1
        self._resuming: Resumption | None = None
        self._doubts: Doubts | None = None
        self._rows, self._check_finite = Rows(), check_finite
        self._metrics: Metrics | None = None  # Only rank 0 writes.
        self._earlier_config: Record | None = None
        self._loop: Loop | None = None
        self._place, self._stop = Place(), StopRequest()
        self._latest_total: int | None = None  # Of this launch's loops.
        self._unfinished: int | None = None  # A step that raised, and may have changed some parts.
        self._deferred: BaseException | None = None  # From a save as a loop was being left.
        self._row_wanted = self._save_wanted = self._save_passed = self._closed = False
        self._stepped = False
        self._lock = contextlib.ExitStack()
        self._probe = Probe.if_verifying(Path(folder), self.folder)
        trackers = trackers if isinstance(trackers, Iterable) else [trackers]
        skip = [may_change] if isinstance(may_change, str) else may_change
        ranks.on_main(lambda: self._open(settings, skip, () if self._probe else trackers))

    @property
    def stopped_early(self) -> bool:
        """Whether `stop_early` was called, in this launch or an earlier one."""
        return self._place.stopped_early

    def restore(self, **stateful: object) -> int:
        """Name everything that training changes, and load it if there is a checkpoint.

        A part has `state_dict` and `load_state_dict`, or is a random generator, a tensor, a dict
        or a list. The global random streams need no naming. Returns the steps already completed.
        """
        self._check_open()
        if self._parts is not None:
            raise InputError("Call restore() once, with every part, before steps() and save().")
        parts = Parts(stateful)
        if self._seed is not None and not ranks.is_main():
            seed_all(self._seed, per_rank=True)
        try:
            self._load(parts)
        except (InputError, MemoryError):
            if self._earlier_config is not None:  # A failed launch must not change the config.
                files.write_json(self.folder / "config.json", self._earlier_config)
            raise
        self._parts = parts
        return self.step

    def steps(
        self, total: int, *, save_every: int | None = 1000, log_every: int = 1, stride: int = 1
    ) -> Iterator[int]:
        """Count from 1 to `total`, leaving out the steps that the checkpoint has completed.

        Between steps it writes a row every `log_every`, with the mean of what was logged since
        the last, and saves every `save_every` and at the end. After SIGTERM, SIGINT or SIGUSR1 it
        saves and raises `Stopped`. `stride` is how far one pass of the loop advances the count.
        """
        _check_positive(save_every=save_every, log_every=log_every, stride=stride)
        steps = self._count(loop := Loop(total, save_every, log_every, stride))
        loop.generator = weakref.ref(steps)
        return steps

    def log(
        self, values: Values | None = None, /, *, step: int | None = None, **more: object
    ) -> None:
        """Record numbers, text, nested dicts of them, figures, and `Image`, `Video`, `Histogram`.

        Outside `steps`, `step` says where the values belong, and each replaces any earlier one
        of its name there. Inside, `step=step` asks for a row at this very step, whatever
        `log_every` says.
        """
        self._check_open()
        merged: Record = {**values, **more} if values else more
        given = merged.pop("step", step)
        at = self.step if given is None else operator.index(given)
        if self._loop and at != self.step:
            raise InputError(f"Cannot log at step {at} while steps() is at step {self.step}.")
        self._row_wanted |= self._loop is not None and given is not None
        if self._loop and (self._metrics or self._check_finite):
            self._rows.add(merged, at, check=self._check_finite and given is None)
            if self._rows.not_finite:
                raise RunError(self._rows.not_finite)
        elif self._metrics:
            # The code between finished loops logs again what it logged before, and that is cut.
            self._rows.put(merged, at, may_replace=given is not None or self._is_repeating)
            self._metrics.flush_if_due()

    def raise_if_not_finite(self) -> None:
        """Make the check of `check_finite` now, which waits for the GPU if logged values do."""
        self._rows.read()
        if self._rows.not_finite:
            raise RunError(self._rows.not_finite)

    def flag_inexact(self, *reasons: str) -> None:
        """Record and warn that the run may now differ from one that never stopped.

        Every rank must call it. With no reasons on any rank, it does nothing.
        """
        self._note_resume(list(reasons))

    def save(self, step: int | None = None) -> None:
        """Save now, as having completed `step`. Inside `steps`, save when this step ends."""
        self._check_open()
        if self._parts is None:
            raise InputError("Call restore() before save(), to name the parts to be saved.")
        if (loop := self._loop) and loop.raised(sys.exception()) and not loop.is_running():
            self._leave(loop, Exit.RAISED)
        if self._loop:
            self._save_wanted = True
            if self._loop.may_be_held:
                self._loop.state_at_save = self._fingerprints()
            return
        self._raise_deferred()
        step = self.step if step in (None, self._unfinished) else operator.index(step or 0)
        if self._resuming and self._is_repeating and not self._is_new_save(self._resuming, step):
            return
        if self._resuming and step == self.step and self._resuming.awaits_its_loop():
            self._save_passed = True  # So that a save before the loop cannot hide the loop's own.
            return
        if step < self.step:
            raise InputError(f"Cannot save as step {step}: the run has reached step {self.step}.")
        if self._unfinished is not None and step == self.step:
            self._checkpoints.wait()
            if step in folders.checkpoint_steps(self.folder):
                return  # That one is exact, and the state now may not be.
        self._note_unfinished_step()
        advanced, self.step, self._resuming = step > self.step, step, None
        self._place.saves = 0 if advanced or self._latest_total is None else self._place.saves + 1
        stopping = self._probe and advanced and self._probe.end(step, self._named, self.inexact)[1]
        if self._doubts:
            self._doubts.note_save()
        self._save()
        if stopping:
            raise Stopped

    def stop_early(self) -> None:
        """End training for good: save when this step ends, and take no other, now or relaunched."""
        if not self._is_repeating:
            self._place.stopped_early = True
        self.save()

    def flush(self) -> None:
        """Bring the metrics files up to date now. That happens by itself about once a second."""
        if self._metrics:
            if not self._loop:
                self._metrics.end_row()
            self._metrics.flush()
            self._metrics.table.refresh()

    def close(self) -> None:
        """Write what is pending and release the folder. It saves only if a save was asked for."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._lock, contextlib.ExitStack() as last:
            last.callback(self._close_metrics, error)
            last.callback(self._checkpoints.close)
            if self._closed:
                return
            self._settle(error)
            if self._is_repeating and isinstance(error, Exception):
                error.add_note(
                    f"The run was resuming at step {self.step}, so the code after its finished "
                    f"loops ran again, on the restored parts. If that is the cause: {ONE_LOOP}."
                )
            if self._save_wanted and error is None:
                self._save()
            elif self._save_passed and self._resuming and error is None:
                if self._resuming.awaits_its_loop():
                    self._save()  # No loop came, and what was logged is still to be kept.
                elif ranks.is_main():
                    _log.warning("save() did nothing, since no loop reached step %d.", self.step)
            if error is None:
                self._raise_deferred()
                self._note_the_end()
            elif isinstance(self._deferred, Exception):
                error.add_note(f"Before this, a save failed: {self._deferred!r}")

    @property
    def _named(self) -> dict[str, object]:
        return dict(self._parts.named) if self._parts else {}

    @property
    def _is_repeating(self) -> bool:
        """Whether the script is between loops that an earlier launch has been through."""
        return self._resuming is not None and self._resuming.passed_a_loop

    def _is_new_save(self, resuming: Resumption, step: int) -> bool:
        """Whether a `save` after a finished loop has anything to add to the checkpoint."""
        if step > self.step:
            self._note_resume([f"any code between the loop and save(step) ran again ({ONE_LOOP})"])
            return True
        made_it = resuming.reaches_save()
        if made_it and resuming.redoes:
            with self._reading(self.step):
                self._note_resume(resuming.keep_redone())
            self._place.saves -= 1  # It takes the place of the earlier launch's.
            return step == self.step
        self._save_passed = True  # An earlier launch made this save, from the right state.
        if made_it or resuming.starts_redoing:
            self._catch_up(resuming)
        return False

    def _note_the_end(self) -> None:
        """The script has ended without an error."""
        if self._resuming:
            self._note_inexact(self._resuming.exit_faults(), f"The resume at step {self.step}")
        elif self._place.saves and ranks.is_main():
            record = folders.read_provenance(self.folder)
            record["launches"][-1]["ended"] = self.step
            files.write_json(self.folder / "provenance.json", record)

    def _fingerprints(self) -> object:
        parts = self._parts or Parts({})
        return parts.fingerprints(), self.stopped_early or parts.streams_fingerprint()

    def _count(self, loop: Loop) -> Iterator[int]:
        if not self._enter(loop):
            return
        try:
            loop.signals.enter_context(handling_stops(self._stop))
            loop.signals.enter_context(Watchdog(lambda: f"step {self.step} to end and be saved"))
            while self.step < loop.total and not self.stopped_early:
                self.step += loop.stride
                if self._probe:
                    self._probe.begin(self.step, self._named)
                loop.note_consumer()
                yield self.step
                if self._loop is not loop:
                    self._check_open()
                    raise InputError("A later call of steps() has taken this loop's place.")
                self._end_step(loop)
        except GeneratorExit:
            if self._loop is loop and loop.statement:
                try:
                    self._leave(loop, loop.statement.left_by(sys._getframe()))
                except BaseException as error:  # Python would print it here, and carry on.
                    self._deferred = error
        finally:
            self._release(loop)

    def _enter(self, loop: Loop) -> bool:
        """Get ready for a loop, and return whether to run it."""
        self._check_open()
        self._settle()
        self._raise_deferred()
        if self._parts is None and self.restore():
            _log.warning(
                "Continuing after step %d, but restore() was not called, so no model was loaded. "
                "Name its parts in restore(), or use a new folder.",
                self.step,
            )
        if self._latest_total == loop.total <= self.step and loop.total not in self._place.left:
            warnings.warn(
                f"steps({loop.total}) has nothing left to do. Its total counts from the start of "
                "the run, so each epoch's loop needs a larger one.",
                stacklevel=3,
            )
        follows, self._latest_total = self._latest_total is not None, loop.total
        if self._doubts and self.step < loop.total:
            doubts, self._doubts = self._doubts, None
            said = " ".join(self.inexact)
            self._note_resume([x for x in doubts.faults() if x not in said], "The latest resume")
        if self._resuming:
            if not self._resuming.reaches_loop(loop.total, loop.stride):
                if self._resuming.starts_redoing:
                    self._catch_up(self._resuming)
                return False
            follows |= self._place.follows_a_loop
            self._catch_up(self._resuming, loop if self.step < loop.total else None)
            if self.stopped_early and self.step < loop.total and ranks.is_main():
                _log.warning("The run in %s stopped early, at step %d.", self.folder, self.step)
        self._note_unfinished_step()
        if self._parts:
            self._parts.note_switches()
        if self._metrics and self.step == 0:
            self._metrics.end_row(0)
        self._loop, self._place.total, self._place.saves = loop, loop.total, 0
        self._place.follows_a_loop = follows
        return True

    def _end_step(self, loop: Loop) -> None:
        place, last = self._place, self.step >= loop.total
        flags = self._stop.made, self._save_wanted, place.stopped_early
        stopping, wanted, place.stopped_early = flags if self._alone else ranks.anyone(*flags)
        if self._probe:
            pausing, done = self._probe.end(self.step, self._named, self.inexact, last)
            wanted, stopping = wanted or pausing, stopping or done
        last |= place.stopped_early
        row_due = self._row_wanted or is_due(self.step, loop.log_every, loop.stride)
        if self._metrics and (row_due or last):
            self._metrics.end_row(self.step)
        self._row_wanted = self._save_wanted = False
        if last or stopping or wanted or is_due(self.step, loop.save_every, loop.stride):
            self._save()
        elif self._parts and not self._stepped:
            self._parts.check_storable()  # Optimizers and lists have only now got their contents.
        self._stepped = True
        if last or stopping:
            self._checkpoints.wait()  # The code after the loop may read the checkpoint.
        if stopping:
            self._stop.made = False
            if ranks.is_main():
                _log.warning("Stopped and saved at step %d, in %s.", self.step, self.folder)
            raise Stopped

    def _settle(self, error: BaseException | None = None) -> None:
        """Leave a loop that is over, though a variable, such as a progress bar, still holds it."""
        if loop := self._loop:
            error = error or sys.exception() or getattr(sys, "last_value", None)  # In a notebook.
            ended = Exit.BROKE if self.step < loop.total else Exit.EXHAUSTED
            if not (raised := loop.raised(error)):
                self._note_late_save(loop)
            self._leave(loop, Exit.RAISED if raised else ended)

    def _note_late_save(self, loop: Loop) -> None:
        asked = self._save_wanted and loop.state_at_save
        if ranks.anyone(bool(asked) and asked != self._fingerprints())[0]:
            reason = (
                "a variable held the loop, which hid its break, and the state changed before the "
                "save was made (call run.steps() in the for statement itself)"
            )
            self._note_inexact([reason], f"The checkpoint of step {self.step}")

    def _leave(self, loop: Loop, how: Exit) -> None:
        """End the step under way, in a loop that will not ask for another."""
        try:
            if how is Exit.RAISED:
                self._unfinished, self.step = self.step, self.step - loop.stride
                self._row_wanted = self._save_wanted = self._place.stopped_early = False
            elif how is Exit.EXHAUSTED:
                self._end_step(loop)
            elif how is Exit.BROKE:
                if loop.total not in self._place.left:
                    self._place.left.append(loop.total)
                [wanted], self._save_wanted = ranks.anyone(self._save_wanted), False
                if wanted:
                    self._save()
                    self._checkpoints.wait()
            else:
                self._save_wanted |= self.step >= loop.total  # At the close, unless an error comes.
        finally:
            self._release(loop)

    def _release(self, loop: Loop) -> None:
        loop.signals.close()
        if self._loop is loop:
            self._loop = None
            if self._doubts:
                self._doubts.end_loop()

    def _raise_deferred(self) -> None:
        error, self._deferred = self._deferred, None
        if error is not None:
            raise error

    def _note_unfinished_step(self) -> None:
        """Call it before the state that a failed step left behind is saved or trained on."""
        if (step := self._unfinished) is not None:
            self._unfinished = None
            reason = f"step {step} raised part of the way through, and what it changed was kept"
            self._note_inexact([reason], f"Going on from step {self.step}")

    def _close_metrics(self, error: BaseException | None) -> None:
        metrics, self._metrics, self._closed = self._metrics, None, True
        try:
            if metrics:
                metrics.close(failed=isinstance(error, Exception))
        except OSError:
            if error is None:  # Otherwise the first error is the one that explains.
                raise

    def _open(
        self, config: Record | None, skip: Collection[str], trackers: Iterable[Tracker]
    ) -> None:
        folders.check_usable(self.folder, config, skip)  # Before the lock leaves a file there.
        with contextlib.ExitStack() as undo:
            undo.callback(folders.lock(self.folder).release)
            folders.check_usable(self.folder, config, skip)
            folders.check_self_contained(self.folder)
            record: Record = {"format": folders.FORMAT, "seed": self._seed, "launches": []}
            if (self.folder / "provenance.json").exists():
                record = folders.read_provenance(self.folder)
            if self._seed not in (None, record.get("seed")):
                change = f"seed was {record.get('seed')} and is now {self._seed}"
                raise folders.changed_settings(self.folder, [change])
            record["launches"].append(provenance.launch())
            files.remove_leftovers(self.folder)
            files.write_json(self.folder / "provenance.json", record)
            if (self.folder / "config.json").exists():
                self._earlier_config = folders.read_config(self.folder)
            if config is not None or self._earlier_config is None:
                files.write_json(self.folder / "config.json", config or {})
            mirrors = Trackers(trackers, self.folder, folders.read_config(self.folder))
            self._metrics = Metrics(self.folder, self._rows, mirrors)
            self._lock = undo.pop_all()

    def _load(self, parts: Parts) -> None:
        if checkpoint := self._checkpoints.load():
            with self._reading(checkpoint.step):
                resuming = Resumption(checkpoint, parts)
                reasons = differences(resuming.own["conditions"], provenance.conditions(), skip=())
                reasons += resuming.load()
                self.step, self.inexact = checkpoint.step, [*resuming.own["inexact"]]
                self._resuming, self._place = resuming, resuming.place
                resuming.had_ended = bool(self._place.saves) and ranks.on_main(self._had_ended)
                self._rewind(resuming, reasons)
        elif (self.folder / "summary.json").exists():
            raise InputError(
                f"{self.folder} has finished, but its checkpoints are gone, so it cannot continue. "
                "Start again in a new folder."
            )
        elif self._metrics:
            self._metrics.rewind(None, 0)

    def _had_ended(self) -> bool:
        launches = folders.read_provenance(self.folder)["launches"]
        return any(launch.get("ended") == self.step for launch in launches)

    def _catch_up(self, resuming: Resumption, loop: Loop | None = None) -> None:
        reasons = resuming.zip_faults(*loop.zipped_with()) if loop else []
        if loop and not self.stopped_early:
            reasons += resuming.loop_faults()
        with self._reading(self.step):
            self._rewind(resuming, reasons + resuming.catch_up())
        self._resuming, self._doubts = resuming if resuming.redoes else None, resuming.doubts

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        source = f"checkpoint of step {step} in {self.folder}"
        with naming_lack_of_memory(f"restoring the {source}"), blaming(f"The {source}"):
            yield

    def _rewind(self, resuming: Resumption, reasons: list[str]) -> None:
        if self._metrics and not self._metrics.rewind(resuming.own["metrics"], self.step):
            reasons.append("metrics.jsonl has lost rows that the checkpoint counted")
        self._note_resume(reasons)

    def _note_resume(self, reasons: list[str], what: str | None = None) -> None:
        everyones = [reason for some in ranks.together(lambda: reasons) for reason in some]
        self._note_inexact(everyones, what or f"The resume at step {self.step}")

    def _note_inexact(self, reasons: list[str], what: str) -> None:
        notes = {f"at step {self.step}, {reason}": reason for reason in reasons}
        notes = {note: reason for note, reason in notes.items() if note not in self.inexact}
        self.inexact += notes
        if notes and ranks.is_main():
            record = folders.read_provenance(self.folder)
            record["launches"][-1].setdefault("inexact", []).extend(notes.values())
            files.write_json(self.folder / "provenance.json", record)
            message = f"{what} is inexact: {'; '.join(notes.values())}."
            warnings.warn(InexactResumeWarning(message), stacklevel=6)

    def _save(self) -> None:
        """Every save passes through here, and nothing has been captured before."""
        self._checkpoints.wait()
        if self._check_finite:
            ranks.together(self.raise_if_not_finite)
        mark = ranks.on_main(lambda: self._metrics and self._metrics.mark())

        def capture() -> dict[str, codec.Encoded]:
            encoded, notes = (self._parts or Parts({})).capture()
            own = {
                "streams": GlobalStreams().state_dict(),
                "metrics": mark,
                "conditions": provenance.conditions(),
                "inexact": self.inexact,
                "place": dataclasses.asdict(self._place),
                "notes": notes,
            }
            return encoded | {OWN: codec.encode(own, OWN)}

        with naming_lack_of_memory(f"saving step {self.step}"):
            self._checkpoints.save(self.step, capture, self._background)

    def _check_open(self) -> None:
        if self._closed:
            raise InputError(f"The run in {self.folder} is closed. Use it inside its with block.")


def _check_same_on_all_ranks(folder: files.PathLike) -> None:
    if len(named := set(ranks.together(lambda: Path(folder).name))) > 1:
        raise InputError(
            f"The ranks of this job name different folders: {', '.join(sorted(named)[:3])}. They "
            "share one run. If srun's tasks are separate runs, set WORLD_SIZE=1."
        )


def _check_positive(**values: int | None) -> None:
    for name, value in values.items():
        if value is not None and operator.index(value) < 1:
            raise InputError(f"{name} must be at least 1, not {value}.")
