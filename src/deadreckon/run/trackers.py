"""W&B and TensorBoard, as mirrors of what the run folder already holds."""

import logging
import secrets
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import PIL.Image

from deadreckon import files, viz
from deadreckon.errors import require
from deadreckon.redaction import redact_message
from deadreckon.run.config import plain_config
from deadreckon.run.journal import Row
from deadreckon.run.media import Histogram, Video
from deadreckon.runtime.seeds import preserve_rng
from deadreckon.types import Record, Settings

_WANDB_BINS = 512  # It refuses a histogram with more.
# W&B would record the command line, the git remote and the diff. provenance.json has the rest.
_PRIVATE = {"x_disable_meta": True, "disable_git": True, "disable_code": True, "save_code": False}
_log = logging.getLogger("deadreckon")


class Tracker(Protocol):
    def open(self, folder: Path, config: Settings, step: int | None) -> None:
        """Start or continue. If the run went back to a `step`, those after it will come again."""

    def write(self, rows: Sequence[Row]) -> None:
        """Take rows of numbers and text, each with its "step"."""

    def write_media(self, step: int, name: str, media: object, path: Path) -> None:
        """Take an Image, Video, Histogram or figure, which has been written to `path`."""

    def close(self, failed: bool) -> None: ...


class WandB:
    """Weights & Biases. Keyword arguments go to `wandb.init`: project, entity, mode and so on.

    A run folder keeps one W&B run id for each `job_type`, so a resume continues the same run.
    """

    def __init__(self, project: str | None = None, *, job_type: str = "train", **options: object):
        self._wandb = require("wandb", "wandb")
        self._options: Record = {"project": project, "job_type": job_type, **options}

    def open(self, folder: Path, config: Settings, step: int | None) -> None:
        record = folder / "wandb.json"
        ids = files.read_json(record) if record.exists() else {}
        job_type = self._options["job_type"]
        if job_type not in ids:
            ids[job_type] = self._options.get("id") or secrets.token_hex(6)
            files.write_json(record, ids)
        ours = {"dir": folder, "id": ids[job_type], "resume": "allow", "reinit": "create_new"}
        if "config" in self._options:
            self._options["config"] = plain_config(self._options["config"] or {})
        given = self._options.get("settings") or {}
        if not isinstance(given, dict):  # A wandb.Settings.
            given = {name: getattr(given, name) for name in given.model_fields_set}
        self._run = self._wandb.init(**ours | self._options | {"settings": _PRIVATE | given})
        self._run.config.update(plain_config(config), allow_val_change=True)
        # W&B drops rows at a step that it has seen, so ours travels as an ordinary value.
        self._run.define_metric("*", step_metric="step")

    def write(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._run.log(dict(row))

    def write_media(self, step: int, name: str, media: object, path: Path) -> None:
        if isinstance(media, Video):
            value = self._wandb.Video(str(path), format="mp4")
        elif isinstance(media, Histogram):
            value = self._wandb.Histogram(np_histogram=_merged(media, _WANDB_BINS))
        else:
            value = self._wandb.Image(str(path))
        self._run.log({"step": step, name: value})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class TensorBoard:
    """TensorBoard event files, in the run's tensorboard/ folder."""

    def __init__(self) -> None:
        require("tensorboard", "tensorboard")

    def open(self, folder: Path, config: Settings, step: int | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        first_stale = step + 1 if step else step
        self._writer = SummaryWriter(folder / "tensorboard", purge_step=first_stale)

    def write(self, rows: Sequence[Row]) -> None:
        for row in rows:
            for name, value in row.items():
                if isinstance(value, str):
                    # Indented, because TensorBoard reads text as Markdown.
                    self._writer.add_text(name, "    " + value.replace("\n", "\n    "), row["step"])
                elif name != "step":
                    self._writer.add_scalar(name, value, row["step"])
        self._writer.flush()

    def write_media(self, step: int, name: str, media: object, path: Path) -> None:
        if isinstance(media, Video):
            self._write_gif(step, name, media, path.with_name(f".{path.stem}.gif"))
        elif not isinstance(media, Histogram):
            with PIL.Image.open(path) as image:
                pixels = np.asarray(image.convert("RGB"))
            self._writer.add_image(name, pixels, step, dataformats="HWC")
        elif media.values.size:
            self._writer.add_histogram(name, media.values, step, bins=media.edges)

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _write_gif(self, step: int, name: str, video: Video, scratch: Path) -> None:
        """TensorBoard plays only GIFs, and torch's own `add_video` needs moviepy."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        viz.write_video(scratch, video.frames, fps=video.fps)
        image = Summary.Image(encoded_image_string=scratch.read_bytes())
        scratch.unlink()
        summary = Summary(value=[Summary.Value(tag=name, image=image)])
        self._writer._get_file_writer().add_summary(summary, step)


class Trackers:
    """Any number of trackers, opened on first use. One that fails is dropped, with a warning."""

    def __init__(self, trackers: Iterable[Tracker], folder: Path, config: Settings):
        self._waiting, self._folder, self._config = list(trackers), folder, config
        self._open: list[Tracker] = []

    def open(self, step: int | None = None) -> None:
        waiting, self._waiting = self._waiting, []
        self._open += _survivors(waiting, lambda t: t.open(self._folder, self._config, step))

    def write(self, rows: Sequence[Row]) -> None:
        self.open()
        self._open = _survivors(self._open, lambda t: t.write(rows))

    def write_media(self, step: int, name: str, media: object, path: Path) -> None:
        self.open()
        self._open = _survivors(self._open, lambda t: t.write_media(step, name, media, path))

    def close(self, failed: bool) -> None:
        closing, self._open = self._open, []
        _survivors(closing, lambda t: t.close(failed))


def _merged(histogram: Histogram, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The counts and edges, with neighbouring bins joined until there are at most `most`."""
    bins = len(histogram.counts)
    starts = np.arange(0, bins, -(-bins // most))
    return np.add.reduceat(histogram.counts, starts), histogram.edges[[*starts, bins]]


def _survivors(trackers: list[Tracker], call: Callable[[Tracker], None]) -> list[Tracker]:
    survivors = []
    for tracker in trackers:
        try:
            with preserve_rng():  # When a tracker is called depends on the clock.
                call(tracker)
            survivors.append(tracker)
        except Exception as error:
            name = type(tracker).__name__
            _log.warning(
                "%s failed (%s). The run goes on without it.", name, redact_message(str(error))
            )
    return survivors
