"""Histories, action chunks and future frames around each step."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import PIL.Image

from deadreckon.data.demos import frame_cache
from deadreckon.data.demos.episodes import BLOCK_BYTES, Episode, Field, Indices, fault
from deadreckon.errors import InputError
from deadreckon.runtime import nested

STRETCH = 128
"""Stretch N is this many consecutive windows, from the index N * STRETCH on."""

_VIDEO_BYTES = 64_000_000  # In one read. Each starts again from a key frame, so few are better.
_log = logging.getLogger("deadreckon")


class Window(NamedTuple):
    """What surrounds one step. In a batch, every array has another axis in front."""

    values: dict[str, np.ndarray]  # [offsets, ...] for each field.
    valid: dict[str, np.ndarray]  # [offsets]: False where the value is padding.
    episode: np.ndarray  # Its index among the episodes.
    step: np.ndarray


class Windows:
    """A map-style data set with one `Window` for every step of every episode.

        Windows(demos, {"state": [-1, 0], "wrist": [-1, 0, 16], "action": range(16)})

    A window never crosses an episode's end: it repeats the first or last step, marked not valid.
    An episode without actions gives zeros for them, also not valid. Floats come as float32.
    An array of indices gives a whole batch, much faster than its items one by one.

    Args:
        offsets: For each field, the steps wanted, counted from the window's own.
        image_size: (height, width) to resize every camera to, or a dict of those by camera.
        memory: Bytes to spend on keeping whole fields, smallest first. Others stay on the disk.
        disk: Bytes of the user's cache folder to spend on the frames of videos beyond that, which
            are then decoded only once.
        doubles: The fields whose floats come as float64.
    """

    def __init__(
        self,
        episodes: Sequence[Episode],
        offsets: Mapping[str, Iterable[int]],
        *,
        image_size: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
        memory: int = 64_000_000,
        disk: int = 0,
        doubles: Collection[str] = (),
    ) -> None:
        self._episodes, self._doubles = list(episodes), doubles
        self._sizes: Mapping[str, Sequence[int] | None] = (
            image_size if isinstance(image_size, Mapping) else dict.fromkeys(offsets, image_size)
        )
        self._offsets = {name: np.array(list(steps), int) for name, steps in offsets.items()}
        if not self._episodes or not offsets or not all(map(len, self._offsets.values())):
            raise InputError("Windows need an episode, a field, and an offset for each field.")
        self.starts = np.cumsum([0, *map(len, self._episodes)])
        """The index of each episode's first window, and after those the number of windows."""
        self.fields = {name: self._common_field(name) for name in offsets}
        """The form in which each field comes."""
        self._acted = np.array([episode.has_actions for episode in self._episodes])
        self._held: dict[str, np.ndarray] = {}
        for name, field in sorted(self.fields.items(), key=lambda item: item[1].bytes):
            if (memory := memory - field.bytes * len(self)) >= 0:
                self._held[name] = self._load(name)
        self._cached = self._plan_cache(disk) if disk else {}
        self._stretches: dict[int, dict[str, tuple[int, np.ndarray]]] = {}  # First row and rows.

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, index: int | Indices) -> Window:
        places = np.asarray(index)
        if places.ndim == 0:
            return nested.take(self[places[None]], 0)
        if ((places < -len(self)) | (places >= len(self))).any():
            raise IndexError(f"There are {len(self)} windows, and {index} was asked for.")
        places = places % len(self)
        episode = np.searchsorted(self.starts, places, side="right") - 1
        first, last = self.starts[episode, None], self.starts[episode + 1, None] - 1
        in_stretches = places.size and self._stretches.keys() >= {*(places // STRETCH).tolist()}
        values, valid = {}, {}
        for name, offsets in self._offsets.items():
            wanted = places[:, None] + offsets
            rows = np.minimum(np.maximum(wanted, first), last)
            if name in self._held:
                values[name] = self._held[name][rows]
            elif in_stretches:
                values[name] = self._from_stretches(name, places // STRETCH, rows)
            else:
                values[name] = self._fetch(name, episode, rows - first)
            valid[name] = (rows == wanted) & (name != "action" or self._acted[episode, None])
        return Window(values, valid, episode, places - first[:, 0])

    @property
    def has_video(self) -> bool:
        """Whether any field comes from a video file, wherever its frames are now kept."""
        columns = (each.columns.get(name) for each in self._episodes for name in self.fields)
        return any(column and frame_cache.is_video(column) for column in columns)

    def keep_stretches(self, numbers: Iterable[int]) -> None:
        """Keep in memory what the windows of these stretches need, and forget other stretches.

        A video is decoded far faster a stretch at a time than a window at a time.
        """
        numbers = sorted(numbers)
        self._stretches = {n: self._stretches[n] for n in numbers if n in self._stretches}
        unheld = [name for name in self.fields if name not in self._held]
        for number in numbers:
            if number not in self._stretches:
                self._stretches[number] = {name: self._stretch(name, number) for name in unheld}

    def _stretch(self, name: str, number: int) -> tuple[int, np.ndarray]:
        start, stop = number * STRETCH, min((number + 1) * STRETCH, len(self))
        first, last = np.searchsorted(self.starts, [start, stop - 1], side="right") - 1
        offsets = self._offsets[name]
        rows = np.arange(
            max(start + offsets.min(initial=0), self.starts[first]),
            min(stop + offsets.max(initial=0), self.starts[last + 1]),
        )
        episode = np.searchsorted(self.starts, rows, side="right") - 1
        return rows[0], self._fetch(name, episode, (rows - self.starts[episode])[:, None])[:, 0]

    def _from_stretches(self, name: str, numbers: np.ndarray, rows: np.ndarray) -> np.ndarray:
        kept = (self._stretches[number][name] for number in numbers.tolist())
        return np.stack([values[r - first] for (first, values), r in zip(kept, rows, strict=True)])

    def _common_field(self, name: str) -> Field:
        common = None
        for episode in self._episodes:
            if name not in episode.columns:
                if name == "action":
                    continue
                problem = f"is missing. It has {list(episode.columns)}"
                raise fault(episode.source, episode.name, name, problem)
            shape, dtype = field = episode.columns[name].field
            if field.is_image and (size := self._sizes.get(name)):
                shape = (*size, shape[2])
            common = common or Field(shape, dtype)
            if dtype.startswith("float"):  # Perhaps earlier episodes held only whole numbers.
                common = common._replace(dtype="float64" if name in self._doubles else "float32")
            elif not common.dtype.startswith("float"):
                common = common._replace(dtype=np.promote_types(common.dtype, dtype).name)
            if shape != common.shape:
                problem = f"has shape {shape}, and earlier episodes have {common.shape}"
                raise fault(episode.source, episode.name, name, problem)
        if common is None:
            raise InputError(f"No episode of {self._episodes[0].source} has actions.")
        return common

    def _load(self, name: str) -> np.ndarray:
        field = self.fields[name]
        whole = np.zeros((len(self), *field.shape), field.dtype)
        for episode, row in zip(self._episodes, self.starts, strict=False):
            if name in episode.columns:
                _read_into(whole[row : row + len(episode)], episode, name, np.arange(len(episode)))
        return whole

    def _plan_cache(self, disk: int) -> dict[tuple[str, int], frame_cache.CachedFrames]:
        """By field and episode, as many as fit."""
        cached = {}
        unheld = {name: field for name, field in self.fields.items() if name not in self._held}
        for number, episode in enumerate(self._episodes):
            for name, field in unheld.items():
                column, size = episode.columns.get(name), field.bytes * len(episode)
                if column and frame_cache.is_video(column) and size <= disk:
                    cached[name, number] = frame_cache.CachedFrames(column, len(episode), field)
                    disk -= size
        if cached:
            frame_cache.make_room(cached.values(), spare=disk)
        return cached

    def _fetch(self, name: str, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        field = self.fields[name]
        values = np.zeros((*steps.shape, *field.shape), field.dtype)
        for number in np.unique(episodes).tolist():
            if name in self._episodes[number].columns:
                here = episodes == number
                distinct, places = np.unique(steps[here].ravel(), return_inverse=True)
                found = self._read(name, number, distinct)[places]
                values[here] = found.reshape(-1, *values.shape[1:])
        return values

    def _read(self, name: str, number: int, steps: np.ndarray) -> np.ndarray:
        def from_source(steps: np.ndarray) -> np.ndarray:
            shape, dtype = self.fields[name]
            values = np.empty((len(steps), *shape), dtype)
            _read_into(values, self._episodes[number], name, steps)
            return values

        if cached := self._cached.get((name, number)):
            try:
                return cached.read(steps, from_source)
            except frame_cache.CacheError as error:
                _log.warning("Cannot keep decoded frames in %s. Loading will be slower.", error)
                self._cached = {}
        return from_source(steps)


def _read_into(values: np.ndarray, episode: Episode, name: str, steps: np.ndarray) -> None:
    """Fill `values` with a field's steps, resized to fit, without holding many at full size."""
    column = episode.columns[name]
    most = _VIDEO_BYTES if frame_cache.is_video(column) else BLOCK_BYTES
    count = max(1, most // max(1, column.field.bytes))
    for start in range(0, len(steps), count):
        block = episode.read(name, steps[start : start + count])
        fits = block.shape[1:] == values.shape[1:]
        values[start : start + count] = block if fits else resize(block, values.shape[1:3])


def resize(frames: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """uint8 [N, H, W, C] as [N, *size, C]. Use it at run time too, to match what training saw."""
    pictures = (
        PIL.Image.fromarray(frame.squeeze(-1) if frame.shape[-1] == 1 else frame)
        for frame in frames
    )
    smooth = PIL.Image.Resampling.BILINEAR
    resized = np.stack([np.asarray(each.resize((size[1], size[0]), smooth)) for each in pictures])
    return resized.reshape(len(frames), *size, -1)
