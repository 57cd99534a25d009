"""Features of video files from a pretrained encoder, cached one video at a time."""

import dataclasses
import functools
import hashlib
import itertools
import json
import sys
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from deadreckon import files
from deadreckon.agents.procedure.progress import reporting
from deadreckon.data.procedures import Procedures, footage
from deadreckon.errors import InputError
from deadreckon.nn.vision import VisionEncoder
from deadreckon.runtime.seeds import preserve_rng

_BATCH = 16
_SAMPLING = 1  # Part of every cache key. A change in how frames are chosen needs a new number.


def encode(encoder: VisionEncoder, frames: Iterable[np.ndarray]) -> np.ndarray:
    """[N, width], with only one batch of frames in memory."""
    remaining, rows = iter(frames), []
    while batch := list(itertools.islice(remaining, _BATCH)):
        with torch.no_grad(), preserve_rng():  # A run must not depend on what was cached.
            rows.append(encoder(batch).cpu().numpy())
    return np.concatenate(rows)


def with_features(data: Procedures, encoder: VisionEncoder, rate: float) -> Procedures:
    """`data` with `rate` rows a second from each video file. Every file is checked first."""
    videos, pending = [], []
    for video in data.videos:
        assert video.file
        entry = _entry(video.file, encoder, rate)
        if (seconds := _cached_duration(entry, encoder)) is None:
            with video.naming_its_row():
                seconds = footage.duration(video.file)
            pending.append((video, video.file, entry, seconds))
        video.check_length(seconds, rate)
        videos.append(dataclasses.replace(video, load=functools.partial(_cached_rows, entry)))

    total = sum(footage.row_count(seconds, rate) for *_, seconds in pending)
    if pending:
        print(
            f"Extracting features of {total:,} frames with {encoder.name}, from {len(pending):,} "
            f"of {len(videos):,} videos. Finished videos are kept in {entry.parent}.",
            file=sys.stderr,
        )
    ticks = reporting(range(total), total, "frame")
    for video, file, entry, seconds in pending:
        times = np.arange(footage.row_count(seconds, rate)) / rate
        counted = zip(footage.frames_at(file, times), ticks, strict=False)
        with video.naming_its_row():
            rows = encode(encoder, (frame for frame, _ in counted))
        try:
            with files.replacing(entry) as scratch, scratch.open("wb") as out:
                np.savez(out, rows=rows, seconds=seconds, fingerprint=encoder.fingerprint)
        except OSError as error:
            raise InputError(
                f"Cannot keep features in {entry.parent}: {error.strerror}. Set DEADRECKON_CACHE "
                "to another folder."
            ) from error
    return dataclasses.replace(data, videos=tuple(videos))


def _entry(file: Path, encoder: VisionEncoder, rate: float) -> Path:
    stat = file.stat()
    origin = str(file.resolve()), stat.st_size, stat.st_mtime_ns
    key = [_SAMPLING, encoder.name, float(rate), *origin]
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    return files.cache_folder("features") / f"{name}.npz"


def _cached_duration(entry: Path, encoder: VisionEncoder) -> float | None:
    """None if the entry is missing or damaged, or if the model behind the name has changed."""
    try:
        with entry.open("rb") as file, np.load(file) as cached:
            usable = cached["rows"].size and encoder.matches(cached["fingerprint"])
            return float(cached["seconds"]) if usable else None
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
        return None


def _cached_rows(entry: Path) -> np.ndarray:
    with np.load(entry) as cached:
        return cached["rows"]
