"""Writing LeRobot 3.0.

Parquet and MP4 files can be read only once they are closed, so each episode has files of its own.
The metadata is brought up to date after every episode.
"""

import io
import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image

from deadreckon import files
from deadreckon.data.demos import cameras, lerobot, video
from deadreckon.data.demos.episodes import BLOCK_BYTES, COPY_BYTES, ENDINGS, Episode, Field, fault
from deadreckon.data.demos.labels import is_label
from deadreckon.data.demos.lerobot_stats import Statistics
from deadreckon.errors import InputError, require
from deadreckon.types import Record
from deadreckon.wording import some

if TYPE_CHECKING:
    import pyarrow

_CHUNK = 1000  # Files in a folder.
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA, _VIDEO = f"data/{_FILE}.parquet", f"videos/{{video_key}}/{_FILE}.mp4"
_EPISODES = f"meta/episodes/{_FILE}.parquet"
_COUNTERS = {
    key: Field((), "float32" if key == "timestamp" else "int64") for key in lerobot.BOOKKEEPING
}
_MOST_AXES = 5
_CODED = re.compile(r"depth|seg|mask", re.IGNORECASE)  # Their colours are codes, to keep exactly.
# Training reads single frames, and decoding starts at a key frame, so every other frame is one.
_H264 = {"crf": "18", "preset": "veryfast", "g": "2", "bf": "0"}
# LeRobot reads the tasks with pandas, and expects their text as the index.
_TASK = {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object"}
_TASK_INDEX = {"pandas": json.dumps({"index_columns": ["task"], "columns": [_TASK]})}
_log = logging.getLogger("deadreckon")


class LeRobotWriter:
    def __init__(self, root: Path, first: Episode, env: str | Record) -> None:
        self._arrow, self._parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
        if not (fps := first.fps):
            raise InputError("LeRobot needs a frame rate. Give it with --fps (fps= in Python).")
        (first,) = cameras.standardised([first])
        self._root, self._fps = root, int(fps) if fps.is_integer() else fps
        self._robot = (env if isinstance(env, str) else env.get("env_name")) or None
        self._names = _feature_names(first)
        self._fields = {key: first.fields[name] for key, name in self._names.items()} | _COUNTERS
        self._features = {
            key: _feature(key, field, first.names.get(self._names.get(key, "")), self._fps)
            for key, field in self._fields.items()
        }
        self._videos = [key for key, each in self._features.items() if each["dtype"] == "video"]
        after = {key: name for key, name in self._names.items() if name in first.final}
        self._final = {k: name for k, name in after.items() if not _is_picture(self._fields[k])}
        if pictures := [name for key, name in after.items() if key not in self._final]:
            _log.warning("LeRobot has no place for the final picture of %s.", some(pictures))
        self.count, self._steps = 0, 0
        self._tasks: dict[str, int] = {}
        self._splits: dict[str, list[int]] = defaultdict(list)
        self._statistics = self._new_statistics()
        root.mkdir()
        self._write_info()

    def add(self, episode: Episode) -> None:
        (episode,) = cameras.standardised([episode])
        self._check(episode)
        place = {"chunk_index": self.count // _CHUNK, "file_index": self.count % _CHUNK}
        texts, own = [text or "" for text in episode.instructions], self._new_statistics()

        def counted(key: str, block: np.ndarray) -> np.ndarray:
            block = block.astype(self._fields[key].dtype, copy=False)
            own[key].add(block)
            self._statistics[key].add(block)
            return block

        # Readers go by the data files, so this one appears after all that it refers to.
        with files.replacing(self._root / _DATA.format(**place)) as scratch:
            self._write_tables(scratch, self._row_groups(episode, texts, counted))
            for key in self._videos:
                blocks = episode.blocks(self._names[key], COPY_BYTES)
                frames = (frame for block in blocks for frame in counted(key, block))
                path = self._root / _VIDEO.format(video_key=key, **place)
                _encode(path, frames, self._features[key]["info"])
            tasks = {"task_index": [*self._tasks.values()], "task": [*self._tasks]}
            listed = self._listing(episode, texts, place, own)
            for name, table in (
                ("meta/tasks.parquet", self._arrow.table(tasks, metadata=_TASK_INDEX)),
                (_EPISODES.format(**place), listed),
            ):
                with files.replacing(self._root / name) as path:
                    self._write_tables(path, [table])
        for split in episode.splits:
            self._splits[split].append(self.count)
        self.count, self._steps = self.count + 1, self._steps + episode.length
        summaries = {key: each.summary() for key, each in self._statistics.items()}
        files.write_json(self._root / "meta" / "stats.json", summaries)
        self._write_info()

    def close(self) -> None:
        """Nothing stays open between episodes."""

    def _check(self, episode: Episode) -> None:
        usual = {name: self._fields[key] for key, name in self._names.items()}
        for name in sorted({*usual, *episode.columns}):
            its, first = episode.fields.get(name), usual.get(name)
            if not (its and first and its.shape == first.shape and _fits(its, first)):
                problem = f"is {its or 'absent'}, and {first or 'absent'} in the first episode"
                raise fault(episode.source, episode.name, name, problem)

    def _new_statistics(self) -> dict[str, Statistics]:
        return {key: Statistics(field, _is_picture(field)) for key, field in self._fields.items()}

    def _row_groups(
        self, episode: Episode, texts: list[str], counted: Callable[[str, np.ndarray], np.ndarray]
    ) -> Iterator["pyarrow.Table"]:
        tasks = np.array([self._tasks.setdefault(text, len(self._tasks)) for text in texts])
        stored = {key: name for key, name in self._names.items() if key not in self._videos}
        size = max(1, BLOCK_BYTES // max(1, sum(self._fields[key].bytes for key in stored)))
        for steps in np.split(np.arange(episode.length), range(size, episode.length, size)):
            columns = {key: episode.read(name, steps) for key, name in stored.items()} | {
                "timestamp": steps / self._fps,
                "frame_index": steps,
                "episode_index": np.full_like(steps, self.count),
                "index": self._steps + steps,
                "task_index": tasks[steps],
            }
            yield self._arrow.table({k: self._column(counted(k, v)) for k, v in columns.items()})

    def _column(self, values: np.ndarray) -> "pyarrow.Array":
        arrow, field = self._arrow, Field(values.shape[1:], values.dtype.name)
        if _is_picture(field):
            kind = arrow.struct({"bytes": arrow.binary(), "path": arrow.string()})
            return arrow.array([{"bytes": _image_file(picture)} for picture in values], kind)
        column = arrow.array(values.ravel())
        for width in () if field.shape == (1,) else reversed(field.shape):
            column = arrow.FixedSizeListArray.from_arrays(column, width)
        return column

    def _listing(
        self, episode: Episode, texts: list[str], place: Record, own: dict[str, Statistics]
    ) -> "pyarrow.Table":
        """The episode's row in meta/episodes."""
        row = {
            "episode_index": self.count,
            "tasks": [*dict.fromkeys(texts)],
            "length": episode.length,
            "dataset_from_index": self._steps,
            "dataset_to_index": self._steps + episode.length,
        }
        span = place | {"from_timestamp": 0.0, "to_timestamp": episode.length / self._fps}
        groups = {"data": place, "meta/episodes": place}
        groups |= {f"videos/{key}": span for key in self._videos}
        groups |= {f"stats/{key}": each.summary() for key, each in own.items()}
        row |= {f"{group}/{k}": v for group, values in groups.items() for k, v in values.items()}
        arrow = self._arrow
        table = arrow.Table.from_pylist([row])
        # Their types are stated, since they may be empty, and every file must have the same.
        ours: Record = {"splits": (episode.splits, arrow.list_(arrow.string()))}
        ours |= {name: (getattr(episode, name), arrow.bool_()) for name in ENDINGS}
        for key, name in self._final.items():
            is_known = name in episode.final
            final = episode.read_final(name).ravel().astype(float) if is_known else None
            ours[lerobot.FINAL + key] = final, arrow.list_(arrow.float64())
        for name, (value, kind) in ours.items():
            table = table.append_column(name, arrow.array([value], kind))
        return table

    def _write_tables(self, path: Path, tables: Iterable["pyarrow.Table"]) -> None:
        first = next(rest := iter(tables))
        with self._parquet.ParquetWriter(path, first.schema) as file:
            file.write_table(first)
            for table in rest:
                file.write_table(table)

    def _write_info(self) -> None:
        # The format's own splits are ranges. meta/episodes has those that are not, too.
        splits = {
            split: f"{members[0]}:{members[-1] + 1}"
            for split, members in self._splits.items()
            if members[-1] - members[0] < len(members)
        }
        info = {
            "codebase_version": "v3.0",
            "robot_type": self._robot,
            "fps": self._fps,
            "total_episodes": self.count,
            "total_frames": self._steps,
            "total_tasks": len(self._tasks),
            "splits": splits if self._splits else {"train": f"0:{self.count}"},
            "chunks_size": _CHUNK,
            "data_files_size_in_mb": 100,  # These two are for when LeRobot adds episodes.
            "video_files_size_in_mb": 200,
            "data_path": _DATA,
            "video_path": _VIDEO if self._videos else None,
            "features": self._features,
        }
        files.write_json(self._root / "meta" / "info.json", info)


def _feature_names(episode: Episode) -> dict[str, str]:
    """Our name for each of LeRobot's features."""
    names = {}
    for name, column in episode.columns.items():
        field = column.field
        if name in ("action", "reward"):
            key = "next.reward" if name == "reward" else name
        elif name in episode.extras or is_label(name):
            is_taken = name in _COUNTERS or name.startswith(lerobot.PREFIXES)
            key = lerobot.EXTRA * is_taken + name
        else:
            key = f"observation.{'images.' * _is_picture(field)}{name}"
        if key in names or re.search(r"[/\\{}\0]", name):
            raise fault(episode.source, episode.name, name, "needs another name in LeRobot")
        if len(field.shape) > _MOST_AXES or not field.bytes:
            problem = f"has the shape {field.shape}, which LeRobot cannot store"
            raise fault(episode.source, episode.name, name, problem)
        if isinstance(column, video.Frames) and not field.is_image:
            _log.warning("%r keeps its depth video's raw codes, without their scale.", name)
        names[key] = name
    return names


def _feature(key: str, field: Field, joints: tuple[str, ...] | None, fps: float) -> Record:
    if not _is_picture(field):
        # LeRobot stores a vector of one number as it does a scalar.
        mark = {lerobot.VECTOR: True} if field.shape == (1,) else {}
        return {"dtype": field.dtype, "shape": field.shape or (1,), "names": joints, **mark}
    height, width, channels = field.shape
    feature = {"dtype": "image", "shape": field.shape, "names": ["height", "width", "channels"]}
    if channels != 3 or _CODED.search(key):
        return feature | {"info": {"is_depth_map": not field.is_image}}
    pixels = "yuv444p" if height % 2 or width % 2 else "yuv420p"  # The latter needs even sizes.
    stream = {"height": height, "width": width, "channels": 3, "fps": fps, "codec": "h264"}
    stream |= {"pix_fmt": pixels, "is_depth_map": False}
    info = {f"video.{name}": value for name, value in stream.items()} | {"has_audio": False}
    return feature | {"dtype": "video", "info": info}


def _is_picture(field: Field) -> bool:
    """Whether it is a camera, or a depth map that an image file can hold exactly."""
    is_depth = field.dtype in ("uint16", "float32") and field.shape[2:] == (1,)
    return field.is_image or (is_depth and Field(field.shape, "uint8").is_image)


def _fits(field: Field, stored: Field) -> bool:
    """Whether its values can take the stored type, with no more loss than a float's rounding."""
    if _is_picture(stored):
        return field == stored
    return stored.dtype.startswith("float") or np.can_cast(field.dtype, stored.dtype)


def _image_file(picture: np.ndarray) -> bytes:
    image = PIL.Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
    image.save(content := io.BytesIO(), "TIFF" if image.mode == "F" else "PNG")
    return content.getvalue()


def _encode(path: Path, frames: Iterable[np.ndarray], info: Record) -> None:
    import av

    with files.replacing(path) as scratch, av.open(str(scratch), "w", format="mp4") as container:
        rate = Fraction(info["video.fps"]).limit_denominator(10_000)
        stream = container.add_stream("libx264", rate=rate, options=_H264)
        stream.height, stream.width = info["video.height"], info["video.width"]
        stream.pix_fmt = info["video.pix_fmt"]
        for frame in map(np.ascontiguousarray, frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
