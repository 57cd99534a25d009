"""Live observations against the demonstrations: their layout, their way up, and their range."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from deadreckon.data.demos import Episode, Field, resize
from deadreckon.data.demos.cameras import as_pictures
from deadreckon.data.demos.channels import is_pictorial
from deadreckon.data.demos.cleaning import LONGEST_GLITCH
from deadreckon.data.demos.joints import ends_of
from deadreckon.data.demos.views import recorded
from deadreckon.errors import InputError
from deadreckon.types import Record

_SPANS = 3  # How many times its span a number may lie outside its range in training.
_MOST_NUMBERS = 256  # A larger field has one range for all its numbers.
_STARTS, _THUMBNAIL = 8, (16, 16)
_ERROR_RATIO = 2  # How many times nearer the demonstrations one view must be than another.
_log = logging.getLogger("deadreckon")


def pictures(frames: np.ndarray, name: str) -> np.ndarray:
    """A batch from the camera `name`, as the readers would give it."""
    try:
        return as_pictures(frames)
    except ValueError as error:
        advice = "Give bytes, or floats from 0 to 1 or to 255"
        raise InputError(f"The image {name!r} cannot be used: {error}. {advice}.") from error


def measure_ranges(episodes: Sequence[Episode], inputs: Mapping[str, Field]) -> Record:
    """For a spec, the [lowest, highest] values of each input that is not a picture."""
    ranges = {}
    for name, field in inputs.items():
        is_picture = is_pictorial(name, field) or (field.dtype == "uint8" and len(field.shape) == 3)
        if not is_picture and any(recorded(episode, name) for episode in episodes):
            low, high = ends = ends_of(episodes, name)
            overall = [low.min().item(), high.max().item()]
            ranges[name] = ends.tolist() if low.size <= _MOST_NUMBERS else overall
    return ranges


class Ranges:
    """Warns, once for each field, of a value far outside those in training."""

    def __init__(self, measured: Record, inputs: Mapping[str, Field]) -> None:
        self._limits = {}
        for name in measured.keys() & inputs.keys():
            ends = measured[name]
            low, high = (np.broadcast_to(np.array(end, float), inputs[name].shape) for end in ends)
            span = high - low
            # A number that barely moved in training is allowed what the others moved.
            widest = span.max(initial=0) or max(1, abs(high).max(initial=0))
            self._limits[name] = low, high, _SPANS * np.where(span > 1e-4, span, widest)
        self._unwarned = dict(sorted(self._limits.items()))

    def _impossible(self, observation: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Flags for the readings that dwarf every number of their field in training."""
        flags = {}
        for name, (low, high, _) in self._limits.items():
            margin = _SPANS * max(1, np.ptp([0, low.min(initial=0), high.max(initial=0)]))
            flags[name] = (observation[name] < low - margin) | (observation[name] > high + margin)
        return flags

    def without_glitches(
        self, newest: Mapping[str, np.ndarray], recent: Mapping[str, np.ndarray], lasted: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """A batch in which a sentinel gives way to the last `recent` reading [B, H, ...].

        `lasted` [B] counts the steps in a row that had one, and is returned with this step. A
        reading that stays is left as it is.
        """
        mended, has_one = dict(newest), np.zeros(len(lasted), bool)
        for name, flags in self._impossible(newest).items():
            if flags.any():
                has_one |= flags.reshape(len(flags), -1).any(1)
                is_brief = (flags.T & (lasted < LONGEST_GLITCH)).T
                mended[name] = np.where(is_brief, recent[name][:, -1], newest[name])
        return mended, (lasted + 1) * has_one

    def check(self, observation: Mapping[str, np.ndarray]) -> None:
        """`observation` is one or a batch, under the data's names."""
        for name, (low, high, margin) in list(self._unwarned.items()):
            value = np.reshape(observation[name], (-1, *low.shape))
            if (far := np.flatnonzero((value < low - margin) | (value > high + margin))).size:
                del self._unwarned[name]
                at = far[0] % low.size
                numbers = at, value.flat[far[0]], low.flat[at], high.flat[at]
                _log.warning(
                    "The observation %r is far outside its range in training: number %d is %.4g, "
                    "and ran from %.4g to %.4g. Check its units, and the order of its numbers.",
                    name,
                    *numbers,
                )


def upside_down(
    episodes: Sequence[Episode],
    inputs: Mapping[str, Field],
    start: Mapping[str, np.ndarray] | None,
    upright: bool,
) -> list[str]:
    """The cameras whose live frames must be turned over to look like those of `episodes`.

    Those are the ones that the reader turned, as LIBERO's, unless the environment says that its
    frames are `upright`, or its first observation `start` shows it. A camera that still looks
    flipped, either way, gets a warning.
    """
    turned = []
    for name in (name for name, field in inputs.items() if field.is_image):
        shown = [episode for episode in episodes if recorded(episode, name)][:_STARTS]
        errors = _errors_by_view(shown, name, start[name]) if start and shown else np.zeros((2, 2))
        flip = 0
        if not upright and any(name in episode.turned for episode in shown):
            flip = int(not errors[1, 0] > _ERROR_RATIO * errors[0, 0])
            turned += [name] * flip
        if errors[flip, 0] > _ERROR_RATIO * errors.min():
            how = "upside down" if errors[flip].min() > _ERROR_RATIO * errors.min() else "mirrored"
            _log.warning("The environment's %r looks %s against the demonstrations.", name, how)
    if turned:
        _log.warning("The policy turns %s upright, as was done to the data.", ", ".join(turned))
    return turned


def profiles(episodes: Sequence[Episode], cameras: Sequence[str]) -> Record:
    """For a spec: the brightness of each row at the episodes' starts, in the turned cameras."""
    turned = {name: [e for e in episodes if name in e.turned][:_STARTS] for name in cameras}
    return {n: _usual(shown, n).mean(1).round(1).tolist() for n, shown in turned.items() if shown}


def looks_upside_down(measured: Record, observation: Mapping[str, np.ndarray]) -> bool | None:
    """By the `profiles`, for a batch of first observations. None if the frames do not show it."""
    errors = np.zeros(2)
    for name, usual in measured.items():
        rows = _thumbnail(pictures(observation[name][:1], name)).mean(1)
        errors += np.square([rows - usual, rows[::-1] - usual]).mean(1)
    return bool(errors.argmin()) if errors.max() > _ERROR_RATIO * errors.min() + 1 else None


def _usual(episodes: Sequence[Episode], name: str) -> np.ndarray:
    return np.mean([_thumbnail(episode.read(name, [0])) for episode in episodes], axis=0)


def _errors_by_view(episodes: Sequence[Episode], name: str, frame: np.ndarray) -> np.ndarray:
    """How far `frame` is from the episodes' first ones, at [is turned over, is mirrored]."""
    live = _thumbnail(pictures(frame[None], name))
    views = [[live[::down, ::across] for across in (1, -1)] for down in (1, -1)]
    return np.square(views - _usual(episodes, name)).mean((2, 3))


def _thumbnail(frames: np.ndarray) -> np.ndarray:
    grey = resize(frames, _THUMBNAIL)[0, ..., :3].mean(-1)
    return grey - grey.mean()
