"""LeRobot 2.0, 2.1 and 3.0.

The data files decide which episodes exist and how long they are. The metadata, which is often
wrong, is asked only for what they cannot say: the tasks' text, and where each video is.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from deadreckon import files
from deadreckon.data.demos import parquet, video
from deadreckon.data.demos.episodes import (
    Column,
    Demonstrations,
    Episode,
    Field,
    fault,
    is_present,
    listing,
    wrong_totals,
)
from deadreckon.errors import InputError

_VERSIONS = ("2.0", "2.1", "3.0")
_RESULTS = {"action": "action", "actions": "action", "next.reward": "reward"}
_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")


def read_lerobot(root: Path) -> Demonstrations:
    reader = _Reader(root)
    paths = [path for path in sorted(root.glob("data/**/[!.]*.parquet")) if is_present(path)]
    episodes = [episode for path in paths for episode in reader.episodes(path)]
    episodes.sort(key=lambda episode: int(episode.name))
    if not episodes:
        raise InputError(f"{root} has LeRobot's metadata, but nothing under data/ was downloaded.")
    return Demonstrations(f"LeRobot {reader.version}", episodes, reader.notes(episodes))


class _Reader:
    def __init__(self, root: Path) -> None:
        self._root, self._described = root, root / "meta" / "info.json"
        self._info = files.read_json(self._described)
        match self._info:
            case {"codebase_version": str(version), "features": dict(features), "fps": fps} if (
                isinstance(fps, int | float) and fps > 0
            ):
                self.version, self._fps = version.removeprefix("v"), float(fps)
            case _:
                raise InputError(f"{self._described} needs a codebase_version, features and fps.")
        if self.version not in _VERSIONS:
            raise InputError(f"{root} is LeRobot {version}. {', '.join(_VERSIONS)} can be read.")
        self._kinds = {k: v.get("dtype") for k, v in features.items() if isinstance(v, dict)}
        self._names = _field_names(self._kinds)
        self._fields: dict[str, Field] = {}
        self._lacking: dict[str, list[int]] = defaultdict(list)
        self._listed = self._episode_table()
        self._tasks = self._task_table()

    def episodes(self, path: Path) -> Iterator[Episode]:
        with parquet.opened(path) as file:
            table = parquet.Table(path, file)
            if "episode_index" not in table.names:
                raise InputError(f"{path}: the field 'episode_index' is missing.")
            keys = [key for key in ("episode_index", "task_index") if key in table.names]
            rows = file.read(keys, use_threads=False).to_pydict()
        numbers = np.ravel(rows["episode_index"]).astype(int)
        tasks = np.ravel(rows.get("task_index", np.full(len(numbers), -1)))
        edges = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1)).tolist()
        for start, stop in itertools.pairwise(edges):
            number = int(numbers[start])
            columns = {
                name: column
                for key, name in self._names.items()
                if (column := self._column(key, number, table, start))
            }
            said = self._listed.get(number, {}).get("tasks") or [None]
            instruction = self._tasks.get(tasks[start], said[0])
            yield Episode(self._root, str(number), stop - start, columns, instruction, self._fps)

    def notes(self, episodes: list[Episode]) -> list[str]:
        lengths = {int(episode.name): episode.length for episode in episodes}
        claims = {
            "episodes": (self._info.get("total_episodes"), len(episodes)),
            "frames": (self._info.get("total_frames"), sum(lengths.values())),
        }
        notes = wrong_totals(self._described, claims)
        if absent := sorted(self._listed.keys() - lengths.keys()):
            notes.append(f"{self._root} lacks the data of these episodes: {listing(absent)}.")
        listed = {number: row.get("length") for number, row in self._listed.items()}
        if wrong := [n for n, length in lengths.items() if listed.get(n) not in (None, length)]:
            notes.append(f"{self._root} lists a wrong length for these episodes: {listing(wrong)}.")
        for key, numbers in self._lacking.items():
            which = (
                "any episode" if len(numbers) == len(episodes) else f"episodes {listing(numbers)}"
            )
            notes.append(f"{self._root} has no video of {key!r} for {which}.")
        return notes

    def _column(self, key: str, number: int, table: parquet.Table, start: int) -> Column | None:
        if self._kinds[key] == "video":
            return self._frames(key, number)
        if key not in table.names:
            raise fault(table.path, str(number), key, "is missing")
        if key not in self._fields:
            try:
                first = table.rows(key, np.array([start]))
            except (OSError, ValueError) as error:
                raise fault(table.path, str(number), key, f"cannot be read: {error}") from error
            self._fields[key] = Field(first.shape[1:], first.dtype.name)
        return parquet.Rows(table, key, self._fields[key], start)

    def _frames(self, key: str, number: int) -> video.Frames | None:
        path, start = self._locate(key, number)
        if path is None or not is_present(path):
            self._lacking[key].append(number)
            return None
        if key not in self._fields:
            self._fields[key] = video.frame_field(path, str(number), key)
        return video.Frames(path, self._fields[key], self._fps, start)

    def _locate(self, key: str, number: int) -> tuple[Path | None, float]:
        """An episode's video file, and the second at which it begins there."""
        row = self._listed.get(number, {})
        places = {name: row.get(f"videos/{key}/{name}") for name in ("chunk_index", "file_index")}
        if self.version == "3.0" and None in places.values():
            return None, 0
        template = self._info.get("video_path")
        try:
            chunk = number // int(self._info.get("chunks_size") or 1000)
            name = template.format(
                video_key=key, episode_index=number, episode_chunk=chunk, **places
            )
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{self._described} has an unusable video_path: {template}."
            ) from error
        return self._root / name, row.get(f"videos/{key}/from_timestamp") or 0.0

    def _episode_table(self) -> dict[int, dict[str, Any]]:
        rows = _json_lines(self._root / "meta" / "episodes.jsonl")
        for path in filter(is_present, sorted(self._root.glob("meta/episodes/*/[!.]*.parquet"))):
            with parquet.opened(path) as file:
                keys = [key for key in file.schema_arrow.names if not key.startswith("stats/")]
                rows += file.read(keys, use_threads=False).to_pylist()
        try:
            return {
                int(row["episode_index"]): row
                for row in rows
                if row.get("episode_index") is not None
            }
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(
                f"{self._root} lists an episode_index that is no number: {error}."
            ) from error

    def _task_table(self) -> dict[int, str]:
        rows = _json_lines(self._root / "meta" / "tasks.jsonl")
        if is_present(path := self._root / "meta" / "tasks.parquet"):
            with parquet.opened(path) as file:
                rows += file.read(use_threads=False).to_pylist()
        # In 3.0 the text is the index of a pandas table, which may have no name.
        texts = {
            row.get("task_index"): row.get("task", row.get("__index_level_0__")) for row in rows
        }
        return {n: text for n, text in texts.items() if n is not None and isinstance(text, str)}


def _field_names(kinds: dict[str, Any]) -> dict[str, str]:
    """Our name for each feature that is an observation, the action or the reward."""
    names: dict[str, str] = {}
    for key, kind in kinds.items():
        aside = key in _BOOKKEEPING or key.startswith(("next.", "annotation.", "action."))
        if key in _RESULTS and _RESULTS[key] not in names.values():
            names[key] = _RESULTS[key]
        elif not aside and kind not in ("string", "language"):
            short = key.removeprefix("observation.").removeprefix("images.")
            names[key] = key if short in (*names.values(), "action", "reward") else short
    return names


def _json_lines(path: Path) -> list[dict[str, Any]]:
    rows = []
    for number, line in enumerate(files.read_text(path).split("\n") if path.exists() else [], 1):
        try:
            rows.append(json.loads(line) if line.strip() else {})
        except ValueError as error:
            raise InputError(f"{path}, line {number} is not valid JSON: {error}.") from error
    return [row for row in rows if isinstance(row, dict)]
