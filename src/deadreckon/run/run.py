"""`Run`: a folder, a loop that resumes exactly, and a log."""

import contextlib
import operator
import os
import pkgutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Self

import torch

from deadreckon import files
from deadreckon.errors import InputError, RunError
from deadreckon.run import folder as folders
from deadreckon.run.checkpoints import Checkpoints
from deadreckon.run.config import plain_config
from deadreckon.run.launch import Launch
from deadreckon.run.loops import LoopBounds
from deadreckon.run.metrics import Metrics
from deadreckon.run.parts import Parts
from deadreckon.run.reading import Upgrade
from deadreckon.run.script import Script
from deadreckon.run.state import State
from deadreckon.run.trackers import Tracker, Trackers
from deadreckon.runtime import launchers, ranks
from deadreckon.runtime.seeds import seed_all
from deadreckon.types import Record, Values

OBSERVER_VARIABLE = "DEADRECKON_OBSERVER"
"""Names what makes an `Observer` of the folder that was asked for and the one that is used."""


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
        deterministic: By default, a run with a seed has kernels that repeat exactly on a GPU, and
            is inexact once it uses an operation that has none. With True that operation raises.
            False leaves the kernels alone.
        background_saves: Hold the loop only while a save copies the state, and write it from a
            thread. The copy's memory stays allocated until the run closes.
        check_finite: Raise `RunError` if a step logs NaN or infinity, at the latest before the
            next save. Values logged with `step=`, such as an evaluation's, are exempt.
        single_loop: Declares that the script has one loop, and changes no part after it. A larger
            total then extends the run exactly, even if the code after the loop was cut short.
        upgrade: For parts that you have renamed or reshaped since a checkpoint was saved. It is
            given the stored states by name, and returns those to load.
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
        deterministic: bool | None = None,
        background_saves: bool = False,
        check_finite: bool = False,
        single_loop: bool = False,
        upgrade: Upgrade | None = None,
    ) -> None:
        _check_positive(keep=keep)
        settings = None if config is None else plain_config(config)
        if seed is not None:
            seed_all(seed, deterministic=bool(deterministic))
        elif deterministic:
            raise InputError("A deterministic run needs a seed.")
        ranks.connect()
        if not fresh or launchers.under_srun():  # A fresh folder is rank 0's choice.
            _check_same_on_all_ranks(folder)
        path = folders.redirected(folder)
        if fresh:
            path = ranks.on_main(lambda: folders.numbered_folder(folder))
        self.folder = path.absolute()
        self._seed, self._check_finite = None if seed is None else int(seed), check_finite
        self._launch = Launch(self.folder)
        self.inexact = self._launch.inexact
        """Why this run may differ from one that never stopped. Empty while it is exact."""
        checkpoints = Checkpoints(self.folder, keep, upgrade)
        self._state = State(self._launch, checkpoints, background_saves, single_loop)
        observer = os.environ.get(OBSERVER_VARIABLE)
        made = pkgutil.resolve_name(observer)(Path(folder), self.folder) if observer else None
        self._script = Script(self._state, made)
        self._restored = self._closed = False
        trackers = () if made else trackers if isinstance(trackers, Iterable) else [trackers]
        skip = [may_change] if isinstance(may_change, str) else may_change
        ranks.on_main(lambda: self._open(settings, skip, trackers))
        if torch.cuda.is_available():
            self._state.watch_kernels(choose=seed is not None and deterministic is None)

    @property
    def step(self) -> int:
        """The step under way, or outside the loop the last one completed."""
        return self._state.step

    @property
    def stopped_early(self) -> bool:
        """Whether `stop_early` was called, in this launch or an earlier one."""
        return self._state.place.stopped_early and not self._script.is_repeating

    def restore(self, **stateful: object) -> int:
        """Name everything that training changes, and load it if there is a checkpoint.

        A part has `state_dict` and `load_state_dict`, or is a random generator, a tensor, a dict
        or a list. The global random streams need no naming. Returns the steps already completed.

        An entry of a dict or a list that training reassigned comes back as a new object. A
        `defaultdict` takes its factory from the one that the script builds, or else is a dict.
        """
        self._check_open()
        if self._restored:
            raise InputError("Call restore() once, with every part, before steps() and save().")
        parts = Parts(stateful)
        if self._seed is not None and not ranks.is_main():
            seed_all(self._seed, per_rank=True)
        try:
            self._script.restore(parts)
        except (InputError, MemoryError):
            self._launch.undo_config()
            raise
        self._restored = True
        return self.step

    def steps(
        self, total: int, *, save_every: int | None = 1000, log_every: int = 1, stride: int = 1
    ) -> Iterator[int]:
        """Count from 1 to `total`, leaving out the steps that the checkpoint has completed.

        Between steps it writes a row every `log_every`, with the mean of what was logged since
        the last, and saves every `save_every` and at the end. After SIGTERM, SIGINT or SIGUSR1 it
        saves and raises `Stopped`. `stride` is how far one pass of the loop advances the count.

        A variable may hold the result, or a `tqdm` of it. One that holds an `enumerate` or a `zip`
        of it hides a `break`, and a resume from there is inexact.
        """
        _check_positive(save_every=save_every, log_every=log_every, stride=stride)
        self._check_open()
        if not self._restored:
            if saved := ranks.on_main(lambda: folders.checkpoint_steps(self.folder)):
                self._launch.undo_config()
                raise InputError(
                    f"The run in {self.folder} has reached step {saved[-1]}, but restore() was "
                    "not called, so no model was loaded. Name its parts in run.restore() before "
                    "the loop, even if there are none, or use a new folder."
                )
            self.restore()
        return self._script.steps(LoopBounds(total, save_every, log_every, stride))

    def log(
        self, values: Values | None = None, /, *, step: int | None = None, **more: object
    ) -> None:
        """Record numbers, text, nested dicts of them, figures, and `Image`, `Video`, `Histogram`.

        Outside `steps`, `step` says where the values belong, and each replaces any earlier one
        of its name there. Inside, `step=step` asks for a row at this very step, whatever
        `log_every` says.
        """
        self._check_open()
        state, loop = self._state, self._script.loop
        merged: Record = {**values, **more} if values else more
        given = merged.pop("step", step)
        if loop and not loop.in_step and ranks.world_size() == 1:  # Other ranks may not log.
            self._script.settle()
        at = state.step if given is None else operator.index(given)
        if loop and loop.in_step:
            if at != state.step:
                raise InputError(f"Cannot log at step {at} while steps() is at step {state.step}.")
            loop.row_wanted |= given is not None
            if state.metrics or self._check_finite:
                state.rows.add(merged, at, check=self._check_finite and given is None)
                if state.rows.not_finite:
                    raise RunError(state.rows.not_finite)
        elif state.metrics and not self._script.is_repeating:
            state.rows.put(merged, at, may_replace=given is not None or at == state.resumed_at)
            state.metrics.flush_if_due()

    def raise_if_not_finite(self) -> None:
        """Make the check of `check_finite` now, which waits for the GPU if logged values do."""
        self._state.raise_if_not_finite()

    def flag_inexact(self, *reasons: str) -> None:
        """Record and warn that the run may now differ from one that never stopped.

        Every rank must call it. With no reasons on any rank, it does nothing.
        """
        self._launch.flag(self.step, reasons)

    def save(self, step: int | None = None) -> None:
        """Save now, as having completed `step`. Inside `steps`, save when this step ends."""
        self._check_open()
        if not self._restored:
            raise InputError("Call restore() before save(), to name the parts to be saved.")
        self._script.save(None if step is None else operator.index(step))

    def stop_early(self) -> None:
        """End training for good: save when this step ends, and take no other, now or relaunched."""
        self._state.place.stopped_early |= not self._script.is_repeating
        self.save()

    def flush(self) -> None:
        """Bring the metrics files up to date now. That happens by itself about once a second.

        Once a new name has been logged, metrics.csv may lag behind until this call or the end.
        """
        if metrics := self._state.metrics:
            if not (self._script.loop and self._script.loop.in_step):
                self._state.rows.end()
            metrics.flush()
            metrics.table.refresh()

    def close(self) -> None:
        """Write what is pending, such as the step of a `break`, and release the folder."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._launch.lock, contextlib.ExitStack() as last:
            last.callback(self._close_metrics, error)
            last.callback(self._state.checkpoints.close)
            if not self._closed:
                self._script.close(error)

    def _open(
        self, config: Record | None, skip: Collection[str], trackers: Iterable[Tracker]
    ) -> None:
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._launch.lock)
            self._launch.open(config, self._seed, skip)
            mirrors = Trackers(trackers, self.folder, folders.read_config(self.folder))
            self._state.metrics = Metrics(self.folder, self._state.rows, mirrors)
            undo.pop_all()

    def _close_metrics(self, error: BaseException | None) -> None:
        metrics, self._state.metrics, self._closed = self._state.metrics, None, True
        try:
            if metrics:
                metrics.close(failed=isinstance(error, Exception))
        except OSError:
            if error is None:  # Otherwise the first error is the one that explains.
                raise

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
