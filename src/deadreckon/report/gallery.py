"""A page's pictures and videos: the newest of each, from each setting's median run."""

import base64
import io
import math
import re
from dataclasses import dataclass, field
from pathlib import Path

import av
import PIL.Image

from deadreckon.report.grouping import Group
from deadreckon.report.runs import StoredRun
from deadreckon.report.study import Section

PICTURE_BYTES, VIDEO_BYTES = 5_000_000, 50_000_000
"""What a page may spend on each, before they grow by a third as text."""

_NAME = re.compile(r"(.+)-([0-9]+)\.(png|mp4)", re.DOTALL)
_LONGEST_SIDE, _SMALL_ENOUGH = 1400, 150_000
_DAMAGE = (
    *(OSError, ValueError, LookupError, SyntaxError, StopIteration),
    *(av.FFmpegError, PIL.Image.DecompressionBombError),
)


@dataclass(frozen=True)
class Exhibit:
    name: str
    step: int
    setting: str
    run: StoredRun
    picture: str  # A data: URI. Of a video, its first frame.
    video: str | None


@dataclass
class Gallery:
    """Hands out exhibits until the page's allowance is spent."""

    videos: bool = True
    picture_bytes: int = PICTURE_BYTES
    video_bytes: int = VIDEO_BYTES
    left_out: list[str] = field(default_factory=list)

    def exhibits(self, section: Section) -> list[Exhibit]:
        wanted = []
        for group in section.groups:
            run, newest = _median_run(section, group)
            for (is_video, name), file in newest.items():
                if self.videos or not is_video:
                    wanted.append(((is_video, name), group.label, run, *file))
        found = []
        for (is_video, name), setting, run, step, path in sorted(wanted, key=lambda one: one[0]):
            try:
                addresses = self._take(path, is_video)
            except _DAMAGE:
                self.left_out.append(f"{run.name}/media/{path.name} (damaged)")
                continue
            if addresses:
                found.append(Exhibit(name, step, setting, run, *addresses))
            else:
                self.left_out.append(f"{run.name}/media/{path.name} (no room)")
        return found

    def _take(self, path: Path, is_video: bool) -> tuple[str, str | None] | None:
        if self.picture_bytes <= 0 or (is_video and path.stat().st_size > self.video_bytes):
            return None
        content = path.read_bytes()
        kind, picture = _first_frame(content) if is_video else _picture(content)
        self.picture_bytes -= len(picture)
        if self.picture_bytes < 0:
            return None
        self.video_bytes -= len(content) * is_video
        return _address(kind, picture), _address("video/mp4", content) if is_video else None


def _picture(content: bytes) -> tuple[str, bytes]:
    with PIL.Image.open(io.BytesIO(content), formats=["PNG"]) as image:
        image.load()
        return ("image/png", content) if len(content) <= _SMALL_ENOUGH else _shrunk(image)


def _first_frame(content: bytes) -> tuple[str, bytes]:
    with av.open(io.BytesIO(content), "r", format="mp4") as video:
        return _shrunk(next(video.decode(video=0)).to_image())


def _shrunk(image: PIL.Image.Image) -> tuple[str, bytes]:
    smaller, buffer = image.convert("RGBA"), io.BytesIO()
    smaller.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    smaller.save(buffer, "WEBP", quality=85, method=0)
    return "image/webp", buffer.getvalue()


_Newest = dict[tuple[bool, str], tuple[int, Path]]  # (is a video, name): (step, file)


def _median_run(section: Section, group: Group) -> tuple[StoredRun, _Newest]:
    """A typical run rather than the best, from those that have something to show."""
    showing = {run: newest for run in group.runs if (newest := _newest(run.folder / "media"))}
    scored = [run for run in showing if math.isfinite(section.scores.get(run, math.nan))]
    ranked = sorted(scored, key=section.scores.__getitem__) or list(showing) or group.runs
    median = ranked[(len(ranked) - 1) // 2]
    return median, showing.get(median, {})


def _newest(folder: Path) -> _Newest:
    """Links are not followed: someone else's run could use one to put your files in the page."""
    newest: _Newest = {}
    for path in [] if folder.is_symlink() else folder.glob("*"):
        if (found := _NAME.fullmatch(path.name)) and path.is_file() and not path.is_symlink():
            key, file = (found[3] == "mp4", found[1]), (int(found[2]), path)
            newest[key] = max(file, newest.get(key, file))
    return newest


def _address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
