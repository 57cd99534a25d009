"""`Run`: a folder, a loop that resumes exactly, and a log."""

import contextlib
import logging
import operator
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Self

from deadreckon import files
from deadreckon.errors import InexactResumeWarning, InputError, Stopped, blaming
from deadreckon.run import codec, parts, provenance
from deadreckon.run import folder as folders
from deadreckon.run.checkpoints import Checkpoint, Checkpoints
from deadreckon.run.config import differences, plain_config
from deadreckon.run.metrics import Metrics
from deadreckon.run.signals import StopRequest, handling_stops
from deadreckon.run.trackers import Tracker, Trackers
from deadreckon.runtime import ranks
from deadreckon.runtime.seeds import GlobalStreams, seed_all
from deadreckon.types import Record, StateDict, Values

_OWN = "(run)"  # The part of a checkpoint that belongs to the run itself.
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

    Under torchrun, every rank makes the same calls, and only rank 0's values are logged.

    Args:
        folder: New, empty, or holding this run.
        config: objectthing that `plain_config` takes. A run refuses to continue with another.
        seed: Seeds Python, NumPy and torch, alike on all ranks until `restore`.
        may_change: Settings, or groups of them, that may differ from one launch to the next.
        keep: How many checkpoints stay. None keeps all.
        trackers: `WandB` and `TensorBoard` objects that mirror the log.
        fresh: Start in the next free numbered folder instead of continuing.
        deterministic: Use only kernels that repeat exactly, which matters on a GPU.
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
    ) -> None:
        _check_positive(keep=keep)
        settings = None if config is None else plain_config(config)
        if seed is not None:
            seed_all(seed, deterministic=deterministic)
        elif deterministic:
            raise InputError("A deterministic run needs a seed.")
        ranks.connect()
        path = folders.redirected(folder)
        if fresh:
            path = ranks.on_main(lambda: folders.numbered_folder(folder))
        self.folder = path.absolute()
        self.step = 0
        """The step under way, or outside the loop the last one completed."""
        self.inexact: list[str] = []
        """Why this run may differ from one that never stopped. Empty while it is exact."""

        self._seed = None if seed is None else int(seed)
        self._parts: dict[str, object] | None = None
        self._checkpoints = Checkpoints(self.folder, keep)
        self._resumed: Checkpoint | None = None
        self._metrics: Metrics | None = None
        self._earlier_config: Record | None = None
        self._looping = self._row_wanted = self._save_wanted = self._closed = False
        self._signals, self._lock = contextlib.ExitStack(), contextlib.ExitStack()
        trackers = trackers if isinstance(trackers, Iterable) else [trackers]
        skip = [may_change] if isinstance(may_change, str) else may_change
        ranks.on_main(lambda: self._open(settings, skip, trackers))

    def restore(self, **stateful: object) -> int:
        """Name everything that training changes, and load it if there is a checkpoint.

        A part has `state_dict` and `load_state_dict`, or is a random generator, a tensor, a dict
        or a list. The global random streams need no naming. Returns the steps already completed.
        """
        self._check_open()
        if self._parts is not None:
            raise InputError("Call restore() once, with every part, before steps() and save().")
        for name, state in parts.capture(stateful).items():
            codec.encode(state, name)  # What cannot be saved should fail now, not in an hour.
        if self._seed is not None and not ranks.is_main():
            seed_all(self._seed, per_rank=True)
        try:
            self._load(stateful)
        except InputError:
            if self._earlier_config is not None:  # This launch has come to nothing.
                files.write_json(self.folder / "config.json", self._earlier_config)
            raise
        self._parts = stateful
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
        self._check_open()
        if self._parts is None and self.restore():
            _log.warning(
                "Continuing after step %d, but restore() was not called, so no model was loaded. "
                "Name its parts in restore(), or use a new folder.",
                self.step,
            )
        if self._resumed and self.step - stride < total:
            # The checkpoint was made in this loop. The code since restore() ran before it too,
            # and must not count twice.
            parts.restore(parts.streams(self._parts or {}), _without_own(self._resumed))
            self._rewind(self._resumed)
            self._resumed = None
        if self._metrics and self.step == 0:
            self._metrics.end_row(0)
        stop = StopRequest()
        with self._signals:
            self._signals.enter_context(handling_stops(stop))
            self._signals.callback(setattr, self, "_looping", False)
            self._looping = True
            while self.step < total:
                self.step += stride
                yield self.step
                last = self.step >= total
                stopping, self._save_wanted = ranks.anyone(stop.made, self._save_wanted)
                row_due = self._row_wanted or is_due(self.step, log_every, stride)
                if self._metrics and (row_due or last):
                    self._metrics.end_row(self.step)
                if last or stopping or self._save_wanted or is_due(self.step, save_every, stride):
                    self._save()
                self._row_wanted = self._save_wanted = False
                if stopping:
                    if ranks.is_main():
                        _log.warning("Stopped and saved at step %d, in %s.", self.step, self.folder)
                    raise Stopped

    def log(
        self, values: Values | None = None, /, *, step: int | None = None, **more: object
    ) -> None:
        """Record numbers, text, nested dicts of them, figures, and `Image`, `Video`, `Histogram`.

        Outside `steps`, `step` says where the values belong, and each replaces any earlier one
        of its name there. Inside, `step=step` asks for a row
        at this very step, whatever `log_every` says.
        """
        self._check_open()
        merged: Record = {**values, **more} if values else more
        given = merged.pop("step", step)
        at = self.step if given is None else operator.index(given)
        if self._looping and at != self.step:
            raise InputError(f"Cannot log at step {at} while steps() is at step {self.step}.")
        self._row_wanted |= self._looping and given is not None
        if self._metrics and self._looping:
            self._metrics.add(merged, at)
        elif self._metrics:
            self._metrics.put(merged, at, may_replace=given is not None)

    def save(self, step: int | None = None) -> None:
        """Save now, as having completed `step`. Inside `steps`, save when this step ends."""
        self._check_open()
        if self._parts is None:
            raise InputError("Call restore() before save(), to name the parts to be saved.")
        if self._looping:
            self._save_wanted = True
            return
        if step is not None and step < self.step:
            raise InputError(f"Cannot save as step {step}: the run has reached step {self.step}.")
        self.step, self._resumed = self.step if step is None else operator.index(step), None
        self._save()

    def flush(self) -> None:
        """Bring the metrics files up to date now. That happens by itself about once a second."""
        if self._metrics:
            if not self._looping:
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
        with self._lock, self._signals:
            try:
                if self._save_wanted and error is None and not self._closed:
                    self._save()  # The loop was left by `break`, so its step never came to an end.
            finally:
                self._close_metrics(error)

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
            self._metrics = Metrics(self.folder, mirrors)
            self._lock = undo.pop_all()

    def _load(self, stateful: Mapping[str, object]) -> None:
        if checkpoint := self._checkpoints.load():
            with blaming(f"The checkpoint of step {checkpoint.step} in {self.folder}"):
                self._resume(checkpoint, stateful)
        elif (self.folder / "summary.json").exists():
            raise InputError(
                f"{self.folder} has finished, but its checkpoints are gone, so it cannot continue. "
                "Start again in a new folder."
            )
        elif self._metrics:
            self._metrics.rewind(None, 0)

    def _resume(self, checkpoint: Checkpoint, stateful: Mapping[str, object]) -> None:
        own = checkpoint.states[_OWN]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", InexactResumeWarning)
            parts.restore(stateful, _without_own(checkpoint))
        reasons = differences(own["conditions"], provenance.conditions(), skip=())
        for warning in caught:
            if warning.category is InexactResumeWarning:
                reasons.append(str(warning.message).rstrip("."))
            else:
                warnings.warn(warning.message, stacklevel=3)
        streams = {name: checkpoint.states[name] for name in parts.streams(stateful)}
        self.step = checkpoint.step
        self._resumed = Checkpoint(self.step, {_OWN: own, **streams}, checkpoint.inherited)
        if not self._rewind(self._resumed):
            reasons.append("metrics.jsonl has lost rows that the checkpoint counted")
        reasons = list(dict.fromkeys(r for some in ranks.together(lambda: reasons) for r in some))
        self.inexact = own["inexact"] + [f"at step {self.step}, {reason}" for reason in reasons]
        if reasons and ranks.is_main():
            message = f"The resume at step {self.step} is inexact: {'; '.join(reasons)}."
            warnings.warn(InexactResumeWarning(message), stacklevel=3)
            record = folders.read_provenance(self.folder)
            record["launches"][-1]["inexact"] = reasons
            files.write_json(self.folder / "provenance.json", record)

    def _rewind(self, checkpoint: Checkpoint) -> bool:
        own = checkpoint.states[_OWN]
        if not checkpoint.inherited:  # A new rank keeps streams of its own.
            GlobalStreams().load_state_dict(own["streams"])
        return self._metrics is None or self._metrics.rewind(own["metrics"], checkpoint.step)

    def _save(self) -> None:
        states = parts.capture(self._parts or {})
        states[_OWN] = {
            "streams": GlobalStreams().state_dict(),
            "metrics": ranks.on_main(lambda: self._metrics and self._metrics.mark()),
            "conditions": provenance.conditions(),
            "inexact": self.inexact,
        }
        self._checkpoints.save(self.step, states)

    def _check_open(self) -> None:
        if self._closed:
            raise InputError(f"The run in {self.folder} is closed. Use it inside its with block.")


def _without_own(checkpoint: Checkpoint) -> StateDict:
    return {name: state for name, state in checkpoint.states.items() if name != _OWN}


def _check_positive(**values: int | None) -> None:
    for name, value in values.items():
        if value is not None and operator.index(value) < 1:
            raise InputError(f"{name} must be at least 1, not {value}.")
