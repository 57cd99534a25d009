"""Live observations against the demonstrations: their layout, their way up, and their range."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from deadreckon.data.demos import Episode, Field, resize
from deadreckon.data.demos.cameras import as_pictures
from deadreckon.errors import InputError
from deadreckon.imitation.datasets import recorded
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
        if field.dtype == "uint8" and len(field.shape) == 3:
            continue
        axis = 0 if np.prod(field.shape) <= _MOST_NUMBERS else None
        blocks = (block for each in episodes if recorded(each, name) for block in each.blocks(name))
        ends = np.array([(block.min(axis), block.max(axis)) for block in blocks], float)
        if ends.size:
            ranges[name] = [ends.min((0, 1)).tolist(), ends.max((0, 1)).tolist()]
    return ranges


class Ranges:
    """Warns, once for each field, of a value far outside those in training."""

    def __init__(self, measured: Record, inputs: Mapping[str, Field]) -> None:
        self._unwarned = {}
        for name, ends in measured.items():
            low, high = (np.broadcast_to(np.array(end, float), inputs[name].shape) for end in ends)
            span = high - low
            # A number that barely moved in training is allowed what the others moved.
            widest = span.max(initial=0) or max(1, abs(high).max(initial=0))
            self._unwarned[name] = low, high, _SPANS * np.where(span > 1e-4, span, widest)

    def check(self, observation: Mapping[str, np.ndarray]) -> None:
        """`observation` is one, under the data's names."""
        for name, (low, high, margin) in list(self._unwarned.items()):
            value = np.reshape(observation[name], low.shape)
            if (far := np.flatnonzero((value < low - margin) | (value > high + margin))).size:
                del self._unwarned[name]
                _log.warning(
                    "The observation %r is far outside its range in training: number %d is %.4g, "
                    "and ran from %.4g to %.4g. Check its units, and the order of its numbers.",
                    *(name, far[0], value.flat[far[0]], low.flat[far[0]], high.flat[far[0]]),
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


def _errors_by_view(episodes: Sequence[Episode], name: str, frame: np.ndarray) -> np.ndarray:
    """How far `frame` is from the episodes' first ones, at [is turned over, is mirrored]."""
    live = _thumbnail(pictures(frame[None], name))
    usual = np.mean([_thumbnail(episode.read(name, [0])) for episode in episodes], axis=0)
    views = [[live[::down, ::across] for across in (1, -1)] for down in (1, -1)]
    return np.square(views - usual).mean((2, 3))


def _thumbnail(frames: np.ndarray) -> np.ndarray:
    grey = resize(frames, _THUMBNAIL)[0, ..., :3].mean(-1)
    return grey - grey.mean()
