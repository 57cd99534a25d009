"""One process's turn in a run's folder: its lock, and what provenance.json says of it."""

import contextlib
import inspect
import traceback
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path

from deadreckon import files
from deadreckon.errors import InexactResumeWarning
from deadreckon.run import folder as folders
from deadreckon.run import provenance
from deadreckon.runtime import ranks
from deadreckon.types import Record


class Launch:
    """Every rank has one, and only rank 0's touches the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.lock = folder, contextlib.ExitStack()
        self.inexact: list[str] = []
        self._record: Record = {}
        self._earlier_config: Record | None = None

    def open(self, config: Record | None, seed: int | None, may_change: Collection[str]) -> None:
        folder = self.folder
        folders.check_usable(folder, config, may_change)  # Before the lock leaves a file there.
        self.lock.callback(folders.lock(folder).release)
        folders.check_usable(folder, config, may_change)
        folders.check_self_contained(folder)
        record: Record = {"format": folders.FORMAT, "seed": seed, "launches": []}
        if (folder / "provenance.json").exists():
            record = folders.read_provenance(folder)
        if seed not in (None, record.get("seed")):
            change = f"seed was {record.get('seed')} and is now {seed}"
            raise folders.changed_settings(folder, [change])
        record["launches"].append(provenance.launch())
        self._record = record
        files.remove_leftovers(folder)
        self.note()
        if (folder / "config.json").exists():
            self._earlier_config = folders.read_config(folder)
        if config is not None or self._earlier_config is None:
            files.write_json(folder / "config.json", config or {})

    def undo_config(self) -> None:
        """A launch that cannot resume must not change the config."""
        if self._earlier_config is not None:
            files.write_json(self.folder / "config.json", self._earlier_config)

    def note(self, **facts: object) -> None:
        if self._record:
            self._record["launches"][-1].update(facts)
            files.write_json(self.folder / "provenance.json", self._record)

    def has_ended_at(self, step: int) -> bool:
        """Whether a launch has trained to `step`, and then closed the run without an error."""
        return ranks.on_main(lambda: any(x.get("ended") == step for x in self._record["launches"]))

    def follows_training(self) -> bool:
        """Whether the launch before began to train from the start. Only rank 0 knows."""
        return any(launch.get("began") for launch in self._record["launches"][-2:-1])

    def has_first_command(self) -> bool:
        launches = self._record.get("launches", [])
        return ranks.on_main(lambda: launches[0].get("command") == launches[-1]["command"])

    def flag_alone(self, step: int, reason: str) -> None:
        """Record it once for the whole run, without a warning, and without the other ranks."""
        if not any(note.endswith(f", {reason}") for note in self.inexact):
            self.inexact.append(f"at step {step}, {reason}")
            if self._record:
                self.note(inexact=[*self._record["launches"][-1].get("inexact", []), reason])

    def flag(self, step: int, reasons: Iterable[str]) -> None:
        """Record and warn of any rank's reasons why the run is inexact from `step` on."""
        everyones = [reason for some in ranks.together(lambda: list(reasons)) for reason in some]
        notes = {f"at step {step}, {reason}": reason for reason in everyones}
        notes = {note: reason for note, reason in notes.items() if note not in self.inexact}
        self.inexact += notes
        if notes and self._record:
            self.note(inexact=[*self._record["launches"][-1].get("inexact", []), *notes.values()])
            message = f"From step {step} on, the run is inexact: {'; '.join(notes.values())}."
            frames = traceback.walk_stack(inspect.currentframe())
            outside = [frame.f_globals.get("__package__") != __package__ for frame, _ in frames]
            warnings.warn(InexactResumeWarning(message), stacklevel=outside.index(True) + 1)
