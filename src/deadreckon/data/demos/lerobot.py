"""LeRobot 2.0, 2.1 and 3.0.

The data files decide which episodes exist and how long they are. The metadata, which is often
wrong, is asked only for what they cannot say: the tasks' text, and where each video is.
"""

import contextlib
import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath

import numpy as np

from deadreckon import files
from deadreckon.data.demos import alignment, limits, parquet, video
from deadreckon.data.demos.episodes import (
    Column,
    Demonstrations,
    Episode,
    Field,
    changes,
    ending_in,
    fault,
    is_present,
    joint_names,
    reading,
    reported_as,
    wrong_totals,
)
from deadreckon.data.demos.views import Concatenated, InMemory
from deadreckon.errors import InputError
from deadreckon.types import Json, Record
from deadreckon.wording import some

BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
# Our writer puts EXTRA before a label whose own name would mean something else here.
EXTRA = "extras."
PREFIXES = ("observation", "images.", "action", "next.", "annotation.", "language", EXTRA)
VECTOR = "is_vector"  # Its mark on a feature of shape [1] that is not a scalar.
FINAL = "final/"  # In meta/episodes, it puts this before a feature's value after the last action.

_VERSIONS = ("2.0", "2.1", "3.0")
_RESULTS = {
    "action": "action",
    "actions": "action",
    "next.reward": "reward",
    "next.success": "success",
}
_COUNTERS = ("episode_index", "frame_index", "task_index")
_PLACE = re.compile(r"\{(\w+)(?::(0?\d{0,2}d?))?\}")  # In a path, as {episode_index:06d}.
_SPAN = re.compile(r"(\d{1,9}):(\d{1,9})")
_LATEST = 1e8  # Seconds into a video.


def read_lerobot(root: Path) -> Demonstrations:
    reader = _Reader(root)
    # The second pattern is for folders that are symbolic links, which the first does not enter.
    found = {*root.glob("data/**/[!.]*.parquet"), *root.glob("data/*/[!.]*.parquet")}
    present = filter(is_present, sorted(found))
    episodes = [each for path in present for each in reader.episodes(path)]
    episodes.sort(key=lambda episode: int(episode.name))
    nothing = [f"{root} has LeRobot's metadata, but nothing under data/ was downloaded."]
    notes = reader.notes(episodes) if episodes else nothing
    return Demonstrations(f"LeRobot {reader.version}", episodes, notes)


class _Reader:
    def __init__(self, root: Path) -> None:
        self._root, self._described = root, root / "meta" / "info.json"
        if not is_present(self._described):
            raise InputError(f"{self._described} is empty, or was not downloaded.")
        self._info = files.read_json(self._described)
        match self._info:
            case {"codebase_version": str(version), "features": dict(features), "fps": fps} if (
                rate := limits.frame_rate(fps)
            ):
                self.version, self._fps = version.removeprefix("v"), rate
            case _:
                raise InputError(f"{self._described} needs a codebase_version, features and fps.")
        if self.version not in _VERSIONS:
            raise InputError(f"{root} is LeRobot {version}. {', '.join(_VERSIONS)} can be read.")
        self._kinds = {k: v.get("dtype") for k, v in features.items() if isinstance(v, dict)}
        self._names = _field_names(self._kinds)
        self._extras = _extras(self._names, self._kinds)
        self._action_parts = [] if "action" in self._names.values() else _action_parts(self._kinds)
        self._joints = {n: _flattened(features[key].get("names")) for key, n in self._names.items()}
        if parts := self._action_parts:
            self._joints["action"] = _flattened([features[key].get("names") for key in parts])
        self._vectors = {key for key in self._kinds if features[key].get(VECTOR)}
        self._depths = {key for key in self._kinds if _is_depth(features[key])}
        self._aligner = alignment.Aligner(self._fps)
        self._flawed: dict[tuple[str, str], list[int]] = defaultdict(list)
        self._fields: dict[str, Field] = {}
        self._lacking: dict[str, list[int]] = defaultdict(list)
        self._file_of: dict[int, Path] = {}
        self._listed = self._episode_table()
        self._tasks = self._task_table()

    def episodes(self, path: Path) -> Iterator[Episode]:
        with parquet.opened(path) as file:
            table = parquet.ParquetTable(path, file)
            if "episode_index" not in table.names:
                raise InputError(f"{path}: the field 'episode_index' is missing.")
            keys = [key for key in _COUNTERS if key in table.names]
            rows = {key: parquet.per_row(path, file, key) for key in keys}
            if "timestamp" in table.names and "video" in self._kinds.values():
                with contextlib.suppress(InputError):  # Frames can go by their numbers instead.
                    rows["timestamp"] = parquet.per_row(path, file, "timestamp")
        numbers = rows["episode_index"]
        starts = (np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist()
        for start, stop in itertools.pairwise([0, *starts, len(numbers)] if len(numbers) else []):
            yield self._episode(table, start, {key: rows[key][start:stop] for key in rows})

    def _episode(
        self, table: parquet.ParquetTable, start: int, own: dict[str, np.ndarray]
    ) -> Episode:
        """`own` has the episode's share of the bookkeeping columns."""
        number, length = int(own["episode_index"][0]), len(own["episode_index"])
        frames = own.get("frame_index", np.zeros(1)).astype(float)
        self._check_order(table.path, number, frames)
        columns = {
            name: self._frames(key, number, self._timing(frames[0], length, own.get("timestamp")))
            if self._kinds[key] == "video"
            else self._column(key, number, table, start)
            for key, name in self._names.items()
        }
        if parts := [self._column(key, number, table, start) for key in self._action_parts]:
            columns["action"] = Concatenated(parts)
        found = {name: column for name, column in columns.items() if column}
        tasks = own["task_index"].tolist() if "task_index" in own else []
        instruction, later = changes(map(self._tasks.get, tasks))
        return Episode(
            self._root,
            str(number),
            length,
            found,
            instruction or self._listed_instruction(number),
            self._fps,
            self._splits(number),
            later,
            extras=self._extras,
            names=joint_names(self._joints, found),
            final=self._final(number, found),
            **ending_in(self._listed.get(number, {})),
        )

    def _final(self, number: int, columns: Mapping[str, Column]) -> dict[str, Column]:
        listed, final = self._listed.get(number, {}), dict[str, Column]()
        for key, name in self._names.items():
            if name in columns and (values := listed.get(FINAL + key)) is not None:
                shape, dtype = columns[name].field
                with contextlib.suppress(TypeError, ValueError):  # The data set has been edited.
                    final[name] = InMemory(self._root, np.array(values, dtype).reshape(1, *shape))
        return final

    def _splits(self, number: int) -> tuple[str, ...]:
        if isinstance(listed := self._listed.get(number, {}).get("splits"), list):
            return tuple(map(str, listed))
        # LeRobot calls everything "train" by default, and that range is often out of date.
        if not isinstance(ranges := self._info.get("splits"), dict) or len(ranges) < 2:
            return ()
        spans = {split: _SPAN.fullmatch(str(span)) for split, span in ranges.items()}
        return tuple(name for name, s in spans.items() if s and int(s[1]) <= number < int(s[2]))

    def _timing(
        self, first: float, length: int, timestamps: np.ndarray | None
    ) -> alignment.FrameTimes:
        # Where an episode's first rows were cut away, its videos still begin with them.
        numbers = int(np.clip(first, 0, limits.MOST_STEPS)) + np.arange(length)
        seconds = numbers / self._fps
        if timestamps is not None and (np.diff(timestamps.astype(float)) > 0).all():
            lead = float(timestamps[0]) - seconds[0]
            # Some recorders stamp a step's end, or the time of day, and not the video's own time.
            is_offset = abs(lead * self._fps - 1) < 0.01 or not 0 <= timestamps[0] < _LATEST
            seconds = timestamps.astype(float) - (lead if is_offset else 0)
        return alignment.FrameTimes(numbers, seconds)

    def notes(self, episodes: list[Episode]) -> list[str]:
        lengths = {int(episode.name): episode.length for episode in episodes}
        claims = {
            "episodes": (limits.number(self._info.get("total_episodes")), len(episodes)),
            "frames": (limits.number(self._info.get("total_frames")), sum(lengths.values())),
        }
        notes = wrong_totals(self._described, claims)
        if absent := sorted(self._listed.keys() - lengths.keys()):
            notes.append(f"{self._root} lacks the data of these episodes: {some(absent)}.")
        listed = {number: row.get("length") for number, row in self._listed.items()}
        if wrong := [n for n, length in lengths.items() if listed.get(n) not in (None, length)]:
            notes.append(f"{self._root} lists a wrong length for these episodes: {some(wrong)}.")
        if blank := [episode.name for episode in episodes if not episode.instruction]:
            notes.append(f"{self._root} has no task text for these episodes: {some(blank)}.")
        for key, numbers in self._lacking.items():
            is_all = len(numbers) == len(episodes)
            which = "any episode" if is_all else f"episodes {some(numbers)}"
            notes.append(f"{self._root} has no video of {key!r} for {which}.")
        for (key, flaw), numbers in self._flawed.items():
            notes.append(f"{self._root}, episodes {some(numbers)}: the video of {key!r} {flaw}.")
        if parts := self._action_parts:
            notes.append(f"{self._root} has its action in parts, joined as {', '.join(parts)}.")
        return notes

    def _check_order(self, path: Path, number: int, frames: np.ndarray) -> None:
        if number in self._file_of:
            problem = f"names an episode that already has rows in {self._file_of[number]}"
            raise fault(path, str(number), "episode_index", problem)
        self._file_of[number] = path
        steps = np.diff(frames)
        if (steps < 0).any():
            raise fault(path, str(number), "frame_index", "is out of order")
        if (steps > 1).any() and "video" in self._kinds.values():
            raise fault(path, str(number), "frame_index", "skips frames that the videos have")

    def _listed_instruction(self, number: int) -> str | None:
        text = self._listed.get(number, {}).get("tasks")
        text = text[0] if isinstance(text, list) and text else text
        return (text.strip() or None) if isinstance(text, str) else None

    def _column(self, key: str, number: int, table: parquet.ParquetTable, start: int) -> Column:
        if key not in table.names:
            raise fault(table.path, str(number), key, "is missing")
        if key not in self._fields:
            with reading(table.path, str(number), key):
                first = table.rows(key, np.array([start]))
            self._fields[key] = Field(first.shape[1:], first.dtype.name)
        rows = parquet.ParquetColumn(table, key, self._fields[key], start)
        return Concatenated([rows]) if key in self._vectors else rows

    def _frames(self, key: str, number: int, rows: alignment.FrameTimes) -> video.Frames | None:
        path, start, end = self._locate(key, number)
        if path is None or not is_present(path):
            self._lacking[key].append(number)
            return None
        if start is None or not -1 < start < _LATEST:
            raise fault(self._root, str(number), key, "has no usable time at which it begins")
        if key not in self._fields:
            self._fields[key] = video.frame_field(path, str(number), key, key in self._depths)
        end = end if end is not None and end > start else math.inf
        with reading(path, str(number), key):
            frames, flaw = self._aligner.frames(path, self._fields[key], rows, start, end)
        if flaw:
            self._flawed[key, flaw].append(number)
        return frames

    def _locate(self, key: str, number: int) -> tuple[Path | None, float | None, float | None]:
        """An episode's video file, and the seconds at which it begins and ends there."""
        size = max(1, int(limits.number(self._info.get("chunks_size")) or 1000))
        places = {"video_key": key, "episode_index": number, "episode_chunk": number // size}
        if self.version != "3.0":
            return self._video_path(places), 0, None
        chunk, file, start, end = (
            limits.number(self._listed.get(number, {}).get(f"videos/{key}/{name}"))
            for name in ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
        )
        if chunk is None or file is None:
            return None, None, None
        return self._video_path(places | {"chunk_index": chunk, "file_index": file}), start, end

    def _video_path(self, places: dict[str, object]) -> Path:
        """Not by `str.format`, whose templates can reach attributes and ask for any width."""
        template = self._info.get("video_path")
        unusable = f"{self._described} has an unusable video_path: {template!r:.200}"
        try:
            name = _PLACE.sub(lambda m: format(places[m[1]], m[2] or "")[:256], template[:1024])
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{unusable}.") from error
        if "{" in name or "}" in name:
            raise InputError(f"{unusable}.")
        # By its spelling, since a download cache links its files to places outside the folder.
        if (spelled := PureWindowsPath(name)).anchor or ".." in spelled.parts:
            raise InputError(f"{unusable}. It gives {name!r}, outside the data set's folder.")
        return self._root / name

    def _episode_table(self) -> dict[int, Record]:
        rows = _json_lines(self._root / "meta" / "episodes.jsonl")
        for path in filter(is_present, sorted(self._root.glob("meta/episodes/*/[!.]*.parquet"))):
            rows += parquet.records(path, lambda key: not key.startswith("stats/"))
        problem = f"{self._root} lists an episode_index that is no number"
        with reported_as(problem, TypeError, ValueError, OverflowError):
            return {int(n): row for row in rows if (n := row.get("episode_index")) is not None}

    def _task_table(self) -> dict[float | None, str]:
        rows = _json_lines(self._root / "meta" / "tasks.jsonl")
        if is_present(path := self._root / "meta" / "tasks.parquet"):
            rows += parquet.records(path, bool)
        # In 3.0 the text is the index of a pandas table, which may have no name.
        texts = {
            limits.number(row.get("task_index")): row.get("task", row.get("__index_level_0__"))
            for row in rows
        }
        return {n: t.strip() for n, t in texts.items() if n is not None and isinstance(t, str)}


def short_name(key: str) -> str:
    """A feature's name without its prefixes: "top" for "observation.images.top"."""
    if key.startswith(EXTRA):
        return key.removeprefix(EXTRA)
    return key.removeprefix("observation.").removeprefix("images.")


def _flattened(names: Json) -> tuple[str, ...]:
    """Joints' names come as [...], [[...]], {"motors": [...]}, or {"wrist": 0} with positions."""
    if isinstance(names, dict):
        if places := {name: place for name, place in names.items() if isinstance(place, int)}:
            return tuple(sorted(places, key=places.__getitem__))
        names = [*names.values()]
    if isinstance(names, list):
        return tuple(name for part in names for name in _flattened(part))
    return () if names is None else (str(names),)


def _field_names(kinds: Mapping[str, object]) -> dict[str, str]:
    """Our name for each feature that is an observation, the action or its result."""
    names: dict[str, str] = {}
    for key, kind in kinds.items():
        aside = key in BOOKKEEPING or key.startswith(("next.", "annotation.", "action."))
        if key in _RESULTS and _RESULTS[key] not in names.values():
            names[key] = _RESULTS[key]
        elif not aside and kind not in ("string", "language"):
            short = short_name(key)
            names[key] = key if short in (*names.values(), "action", "reward") else short
    return names


def _extras(names: Mapping[str, str], kinds: Mapping[str, object]) -> frozenset[str]:
    """Where a data set marks its observations by a prefix, the fields that lack it."""
    marked = {key for key in names if key.startswith("observation")}
    # Converters often leave the cameras or the state bare.
    plain = {key for key in names if key == "state" or kinds[key] in ("video", "image")}
    others = names.keys() - marked - plain - _RESULTS.keys() if marked else ()
    return frozenset(names[key] for key in others)


def _action_parts(kinds: Mapping[str, object]) -> list[str]:
    """In the order in which the metadata lists them."""
    numeric = (key for key in kinds if kinds[key] not in ("string", "language", "video", "image"))
    return [key for key in numeric if key.startswith(("action.", "actions."))]


def _is_depth(feature: Record) -> bool:
    described = (feature.get(key) for key in ("info", "video_info"))
    flags = "is_depth_map", "video.is_depth_map"
    return any(each.get(flag) for each in described if isinstance(each, dict) for flag in flags)


def _json_lines(path: Path) -> list[Record]:
    rows = []
    for number, line in enumerate(files.read_text(path).split("\n") if is_present(path) else [], 1):
        with reported_as(f"{path}, line {number} is not valid JSON", ValueError, RecursionError):
            rows.append(json.loads(line) if line.strip() else {})
    return [row for row in rows if isinstance(row, dict)]
