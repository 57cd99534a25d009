"""Which fields of the demonstrations a policy observes."""

import itertools
import logging
from collections.abc import Collection, Sequence

import numpy as np

from deadreckon.data.demos import Demonstrations, Episode, Field
from deadreckon.data.demos.cameras import picture_shape
from deadreckon.data.demos.episodes import listing
from deadreckon.data.demos.labels import is_label
from deadreckon.errors import InputError, unknown

_log = logging.getLogger("deadreckon")


def choose_inputs(
    episodes: Sequence[Episode],
    asked: Sequence[str],
    everything: bool = False,
    offered: Collection[str] | None = None,
) -> list[str]:
    """The fields asked for, or else the observations that at least half of the episodes have.

    `everything` counts labels and depth maps as observations too. Where an environment has
    `offered` some of them, the rest are left out. The choice is logged.
    """
    found = Demonstrations("", episodes)
    present = {name: f for name, f in found.fields.items() if name not in ("action", "reward")}
    for name in asked:
        if name not in present:
            raise unknown("input", name, list(present))
    extras = frozenset().union(*(episode.extras for episode in episodes))
    observed = [n for n, f in present.items() if everything or _is_observation(n, f, extras)]
    common = [name for name in observed if 2 * len(found.having(name)) >= len(episodes)]
    if not (asked or common):
        raise InputError(
            f"The episodes have no observation in common. They have {list(present)}. See --inputs."
        )
    shared = [name for name in common if name in (offered or ())]
    chosen = list(dict.fromkeys(asked)) or shared or common
    _log.warning("Inputs: %s.", ", ".join(f"{n} {list(present[n].shape)}" for n in chosen))
    if not asked and (others := [name for name in present if name not in observed]):
        _log.warning("Not used, as labels or depth maps: %s. See --inputs.", listing(others, 20))
    if not asked and (unseen := [name for name in common if name not in chosen]):
        _log.warning("Not used, as the environment lacks them: %s. See --rename.", listing(unseen))
    if not asked and (rare := [name for name in observed if name not in common]):
        _log.warning("Most episodes lack %s, so that is not used. See --inputs.", listing(rare))
    for episode in found.having("action", *chosen)[:1]:
        for name in filter(lambda name: _repeats_action(episode, name), chosen):
            _log.warning("The input %r equals the action, which a policy will only copy.", name)
    for name in *chosen, "action":
        _warn_of_joint_order(episodes, name)
    return chosen


def _warn_of_joint_order(episodes: Sequence[Episode], name: str) -> None:
    sources = {each.names[name]: each.source for each in episodes if each.names.get(name)}
    for (one, here), (other, there) in itertools.combinations(sources.items(), 2):
        if sorted(one) == sorted(other):
            message = "%s and %s list the joints of %r in different orders, which get mixed up."
            _log.warning(message, here, there, name)
            return


def _is_observation(name: str, field: Field, extras: frozenset[str]) -> bool:
    # No encoder takes a depth map, and as state it would be a weight for every pixel.
    is_map = "depth" in name.lower() or field.dtype == "uint16"
    is_depth = is_map and not field.is_image and picture_shape(field.shape) is not None
    return not (name in extras or is_label(name) or is_depth)


def _repeats_action(episode: Episode, name: str) -> bool:
    if episode.columns[name].field.shape != episode.columns["action"].field.shape:
        return False
    action = episode.read("action")
    return bool((action != action[0]).any()) and np.array_equal(episode.read(name), action)
