"""Whether a data set's actions are worth planning ahead."""

import contextlib

import numpy as np

from deadreckon.config.imitation import CloningConfig
from deadreckon.data import demos
from deadreckon.errors import InputError
from deadreckon.imitation.corpus import is_choice
from deadreckon.types import Settings

_LAG, _SMOOTH = 4, 0.5  # Steps, and the least correlation of actions that are so far apart.
_EPISODES = 50


def for_data(config: CloningConfig, typed: Settings) -> Settings:
    """A chunk of 1 for choices, and for a controller that corrects itself at every step."""
    if typed.keys() & {"chunk", "execute", "ensembling"} or config.head.kind == "video":
        return {}
    with contextlib.suppress(InputError):  # The trainer will report it.
        found = [e for path in config.data for e in demos.read(path, warn=False).having("action")]
        if found and not _is_smooth(found[:: 1 + len(found) // _EPISODES]):
            return {"chunk": 1}
    return {}


def _is_smooth(episodes: list[demos.Episode]) -> bool:
    field = episodes[0].fields["action"]
    if is_choice(field):
        return False
    alike = (each for each in episodes if each.fields["action"] == field)
    actions = [each.read("action").reshape(len(each), -1).astype(float) for each in alike]
    changes = np.concatenate([each[_LAG:] - each[:-_LAG] for each in actions])
    variance = np.concatenate(actions).var(0)
    if not (len(changes) and (moves := variance > 0).any()):
        return True
    return np.mean(1 - np.square(changes).mean(0)[moves] / (2 * variance[moves])) >= _SMOOTH
