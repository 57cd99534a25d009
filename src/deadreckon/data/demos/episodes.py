"""What every format is read into: episodes whose fields stay on the disk until asked for."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, overload

import numpy as np

from deadreckon.errors import InputError

Indices = Sequence[int] | np.ndarray

SMALLEST_IMAGE = 16  # Pixels a side. Smaller arrays of bytes are grids of symbols.
BLOCK_BYTES = 4_000_000
ENDINGS = "terminated", "truncated", "success"
COPY_BYTES = 32_000_000  # Larger, since each read of a video decodes from a key frame.


class Field(NamedTuple):
    """The form of one step's value."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def is_image(self) -> bool:
        """Whether it is a camera's picture: uint8 [height, width, channels]."""
        pictorial = self.dtype == "uint8" and len(self.shape) == 3 and self.shape[2] in (1, 3, 4)
        return pictorial and min(self.shape[:2]) >= SMALLEST_IMAGE

    @property
    def bytes(self) -> int:
        return int(np.prod(self.shape)) * np.dtype(self.dtype).itemsize


class Column(Protocol):
    """One field of one episode. It can be pickled, and holds nothing open that a fork shares."""

    @property
    def file(self) -> Path: ...

    @property
    def field(self) -> Field: ...

    def read(self, steps: np.ndarray) -> np.ndarray:
        """The values at `steps`, which rise strictly."""


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Episode:
    """One demonstration. At every step, the action is the one taken after seeing the rest.

    Its fields are observations by name, and "action" and "reward" where those were recorded.
    """

    source: Path  # The data set that it belongs to: a file or a folder.
    name: str
    length: int
    columns: Mapping[str, Column]
    instruction: str | None = None
    fps: float | None = None
    splits: tuple[str, ...] = ()  # The data set's own parts that list it, such as "train".
    later_instructions: tuple[tuple[int, str], ...] = ()  # Each with the step at which it begins.
    extras: frozenset[str] = frozenset()  # Fields that its format does not call observations.
    turned: frozenset[str] = frozenset()  # Cameras that were stored upside down.
    # For the vectors whose numbers have names, such as those of a robot's joints.
    names: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    # How it ended. Each is None where the data set does not say.
    terminated: bool | None = None  # For good: nothing more could have been earned.
    truncated: bool | None = None  # By a time limit.
    success: bool | None = None
    # The observation after the last action, as columns of one step. `read_final` reads it.
    final: Mapping[str, Column] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return self.length

    def __repr__(self) -> str:
        return f"<Episode {self.name} of {self.source}: {self.length} steps>"

    @property
    def fields(self) -> dict[str, Field]:
        return {name: column.field for name, column in self.columns.items()}

    @property
    def has_actions(self) -> bool:
        return "action" in self.columns

    @property
    def instructions(self) -> list[str | None]:
        """The instruction at each step. `instruction` is the first."""
        texts = [self.instruction] * self.length
        for step, text in self.later_instructions:
            texts[step:] = [text] * (self.length - step)
        return texts

    def read(self, field: str, steps: int | slice | Indices = slice(None)) -> np.ndarray:
        """A field's values at a step, a slice or any array of steps. Only those are loaded."""
        if field not in self.columns:
            raise fault(self.source, self.name, field, f"is missing. It has {list(self.columns)}")
        column, wanted = self.columns[field], np.arange(self.length)[steps]
        if wanted.size == 0:
            return np.empty((*wanted.shape, *column.field.shape), column.field.dtype)
        rising = wanted.ndim == 1 and (wanted[1:] > wanted[:-1]).all()
        distinct, places = (wanted, slice(None)) if rising else np.unique(wanted, False, True)
        with reading(column.file, self.name, field):
            values = column.read(distinct)
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            first = tuple(np.argwhere(~np.isfinite(values))[0])
            problem = f"is {values[first]} at step {distinct[first[0]]}"
            raise fault(column.file, self.name, field, problem)
        return values[places]

    @property
    def ending(self) -> dict[str, bool]:
        """Those of `terminated`, `truncated` and `success` that are known."""
        return {name: flag for name in ENDINGS if (flag := getattr(self, name)) is not None}

    def read_final(self, field: str) -> np.ndarray:
        """A field's value after the last action."""
        if field not in self.final:
            raise fault(self.source, self.name, field, "was not recorded after the last action")
        return dataclasses.replace(self, length=1, columns=self.final).read(field, 0)

    def first_middle_last(self, field: str) -> np.ndarray:
        """A field at three steps, where reading all of them would take too long."""
        return self.read(field, [0, self.length // 2, -1])

    def blocks(self, field: str, bytes: int = BLOCK_BYTES) -> Iterator[np.ndarray]:
        """All of a field, a few megabytes at a time."""
        size = self.columns[field].field.bytes if field in self.columns else 1
        count = max(1, bytes // max(1, size))
        for start in range(0, self.length, count):
            yield self.read(field, slice(start, start + count))


@dataclass(frozen=True, eq=False, repr=False)
class Demonstrations(Sequence[Episode]):
    """A sequence of episodes. A slice or an array of indices gives another such sequence."""

    format: str
    episodes: Sequence[Episode]
    notes: Sequence[str] = ()  # What the data set lacks, or says wrongly about itself.

    def __len__(self) -> int:
        return len(self.episodes)

    def __repr__(self) -> str:
        return f"<Demonstrations ({self.format}): {len(self)} episodes, {self.steps} steps>"

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice | Indices) -> "Demonstrations": ...
    def __getitem__(self, index: int | slice | Indices) -> "Episode | Demonstrations":
        if isinstance(index, int | np.integer):
            return self.episodes[int(index)]
        chosen = [self.episodes[number] for number in np.arange(len(self))[index]]
        return Demonstrations(self.format, chosen, self.notes)

    @property
    def steps(self) -> int:
        return sum(map(len, self.episodes))

    @property
    def fields(self) -> dict[str, Field]:
        return fields_of(self.episodes)

    @property
    def cameras(self) -> list[str]:
        return [name for name, field in self.fields.items() if field.is_image]

    def having(self, *fields: str) -> "Demonstrations":
        """The episodes that have all of these fields."""
        kept = [episode for episode in self.episodes if episode.columns.keys() >= set(fields)]
        return Demonstrations(self.format, kept, self.notes)

    def check(self, fields: Iterable[str] | None = None) -> None:
        """Read every number, and each camera's last frame, so that faults show now."""
        chosen = None if fields is None else set(fields)
        for episode in self.episodes:
            for name, field in episode.fields.items():
                if chosen is not None and name not in chosen:
                    continue
                if field.is_image:
                    episode.read(name, -1)
                else:
                    for _ in episode.blocks(name):
                        pass


def fields_of(episodes: Iterable[Episode]) -> dict[str, Field]:
    """Every field that any episode has, in the form that the first such episode gives it."""
    found: dict[str, Field] = {}
    for episode in episodes:
        for name, column in episode.columns.items():
            found.setdefault(name, column.field)
    return found


def joint_names(
    names: Mapping[str, tuple[str, ...]], columns: Mapping[str, Column]
) -> dict[str, tuple[str, ...]]:
    """Those of `names` that give each number of a vector a name of its own."""
    return {
        name: joints
        for name, joints in names.items()
        if name in columns and columns[name].field.shape == (len(joints),) == (len(set(joints)),)
    }


def ending_in(stated: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of an `Episode` among a data set's entries about one."""
    return {n: bool(flag) for n in ENDINGS if isinstance(flag := stated.get(n), bool | np.bool_)}


def per_step(instruction: str | Iterable[str | None] | None, length: int) -> list[str | None]:
    """An episode's one instruction repeated, or else the one that it has for each step."""
    if isinstance(instruction, np.ndarray):
        instruction = instruction.tolist()
    if isinstance(instruction, str) or not isinstance(instruction, Iterable):
        return [instruction] * length
    return list(instruction)


def changes(texts: Iterable[str | None]) -> tuple[str | None, tuple[tuple[int, str], ...]]:
    """Each step's text as an `instruction` and `later_instructions`. A blank changes nothing."""
    found: list[tuple[int, str]] = []
    for step, text in enumerate(texts):
        if text and not (found and text == found[-1][1]):
            found.append((step, text))
    return found[0][1] if found else None, tuple(found[1:])


def fault(file: Path, episode: str, field: str, problem: str) -> InputError:
    return InputError(f"{file}, episode {episode}: the field {field!r} {problem.rstrip('.')}.")


@contextlib.contextmanager
def reading(file: Path, episode: str, field: str) -> Iterator[None]:
    """Names the field in whatever error its decoder raises."""
    try:
        yield
    except (OSError, ValueError, KeyError) as error:
        raise fault(file, episode, field, f"cannot be read: {error}") from error


@contextlib.contextmanager
def reported_as(problem: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns what a library raises for a damaged file into an InputError that says `problem`."""
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        raise InputError(f"{problem}: {str(error).rstrip('.')}.") from error


def wrong_totals(source: Path, claims: Mapping[str, tuple[float | None, int]]) -> list[str]:
    """A note for each (claimed, found) pair that differs."""
    return [
        f"{source} claims {claimed} {what}, and {found} are there."
        for what, (claimed, found) in claims.items()
        if claimed not in (None, found)
    ]


def is_present(path: Path) -> bool:
    """False also for what a download leaves in a file's place: nothing, or a Git LFS pointer."""
    if not path.is_file() or (size := path.stat().st_size) == 0:
        return False
    return size > 1024 or not path.read_bytes().startswith(b"version https://git-lfs")
