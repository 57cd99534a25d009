"""Which fields of the demonstrations a policy observes, and under which names."""

import logging
from collections.abc import Collection, Mapping, Sequence

import gymnasium as gym
import numpy as np

from deadreckon.compat.demonstrations import is_unchecked, reads_as_stored
from deadreckon.config.imitation import ImitationConfig
from deadreckon.data.demos import Demonstrations, Episode
from deadreckon.data.demos.cameras import picture_shape, same_aspect
from deadreckon.data.demos.channels import is_pictorial
from deadreckon.data.demos.episodes import fields_of
from deadreckon.data.demos.labels import is_label
from deadreckon.data.demos.renaming import applicable, renamed
from deadreckon.envs.experts import named_fields
from deadreckon.envs.spaces import as_array_space
from deadreckon.errors import InputError, unknown
from deadreckon.imitation.flags import flag_names
from deadreckon.types import Spec
from deadreckon.wording import some

_log = logging.getLogger("deadreckon")


def choose_inputs(
    config: ImitationConfig,
    episodes: Sequence[Episode],
    env: gym.Env | None,
    earlier: Spec,
    for_earlier: bool,
) -> tuple[list[Episode], list[str], list[str]]:
    """The usable episodes, the inputs, and the renames that were applied. The choice is logged.

    A camera is never left out unasked. If some episodes have actions, the others are not usable.
    """
    offered: dict[str, tuple[int, ...]] = {}  # The shapes of what the policy will be given.
    usual, asked = [*earlier.get("renames", ())], [*dict.fromkeys(config.inputs)]
    if for_earlier:
        offered = {name: tuple(shape) for name, (shape, _) in earlier["inputs"].items()}
        asked = [*offered]
    elif env:
        sample = named_fields(as_array_space(env.observation_space).sample())
        offered = {name: np.shape(value) for name, value in sample.items()}
    aliases = env.metadata.get("recorded_as", {}) if env else {}
    usual += [f"{old}={new}" for new, olds in aliases.items() for old in olds if new in offered]
    episodes = _having([*renamed(episodes, config.rename)], "action", optional=True)
    fields = fields_of(episodes)
    first: dict[str, str] = {}  # For each new name, the first rename that gives it.
    for text in (text for text in applicable(usual, fields) if _new_name(text) not in fields):
        first.setdefault(_new_name(text), text)
    episodes = renamed(episodes, found := [*first.values()])
    if not is_unchecked(config) and (for_earlier or not asked):
        episodes = renamed(episodes, cameras := _one_name(episodes, offered))
        found += cameras
    if found:
        _log.warning("Renamed: %s.", ", ".join(found))

    if not asked and earlier.get("asked") and all(name in fields for name in earlier["inputs"]):
        asked = [*earlier["inputs"]]
    declared = [old for olds in aliases.values() for old in olds]
    flags = earlier.get("flags") or ()
    data = Demonstrations("", episodes)
    if for_earlier:
        _require(asked, data)
    names = _inputs(config, data, asked, offered, declared, flags)
    for name in names:
        episodes = _having(episodes, name)
    for name in filter(lambda name: _repeats_action(episodes[0], name), names):
        _log.warning("The input %r equals the action, which a policy will only copy.", name)
    return episodes, names, [*config.rename, *found]


def _require(inputs: Sequence[str], data: Demonstrations) -> None:
    fields = fields_of(data)
    if lacking := [name for name in inputs if name not in fields]:
        raise InputError(
            f"The policy observes {some(lacking)}, which {data[0].source} lacks. It has "
            f"{some(fields, 20)}. See --rename."
        )


def _inputs(
    config: ImitationConfig,
    found: Demonstrations,
    asked: Sequence[str],
    offered: Collection[str],
    declared: Collection[str],
    flags: Collection[str],
) -> list[str]:
    """Those `asked` for, or else the observations that half of the episodes and the robot have."""
    present = {name: f for name, f in found.fields.items() if name not in ("action", "reward")}
    for name in asked:
        if name not in present:
            raise unknown("input", name, list(present))
    labels = {*flag_names(config), *flags}.union(
        filter(is_label, present), *(episode.extras for episode in found)
    )
    if is_unchecked(config):
        labels |= {n for n, f in present.items() if is_pictorial(n, f) and f.dtype != "uint8"}
    everything = reads_as_stored(config) or not config.data
    observed = [name for name in present if everything or name not in labels]
    common = [name for name in observed if 2 * len(found.having(name)) >= len(found)]
    chosen = [*asked] or [name for name in common if name in offered] or common
    reasons = {
        **dict.fromkeys(present.keys() - observed, "it is a label"),
        **dict.fromkeys({*observed} - {*common}, "most episodes lack it"),
        **dict.fromkeys({*common} - {*chosen}, "the environment lacks it"),
    }
    unused = {} if asked else {name: reasons[name] for name in present if name in reasons}
    for name in (name for name in observed if name in unused and name not in declared):
        if is_pictorial(name, present[name]) and not is_unchecked(config):
            raise InputError(
                f"The camera {name!r} would not be used, as {unused[name]}. If it has another "
                f"name there, add --rename {name}=NAME. To do without it, name the fields to use: "
                f"--inputs {' '.join(chosen)}"
            )
    if not chosen:
        raise InputError(f"The episodes have no observation in common. They have {list(present)}.")
    _log.warning("Inputs: %s.", ", ".join(f"{n} {list(present[n].shape)}" for n in chosen))
    if unused:
        explained = [f"{name} ({why})" for name, why in unused.items()]
        _log.warning("Not used: %s. See --inputs.", some(explained, 20))
    return chosen


def _one_name(episodes: Sequence[Episode], offered: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Renames for one camera that the data sets and the robot each have their own name for."""
    cameras = (tuple((n, f.shape) for n, f in e.fields.items() if f.is_image) for e in episodes)
    wanted = {name: shape for name, each in offered.items() if (shape := picture_shape(each))}
    sources = [wanted] * bool(wanted) + [*map(dict, dict.fromkeys(cameras))]
    shared = set.intersection(*map(set, sources))
    odd = [[item for item in source.items() if item[0] not in shared] for source in sources]
    if any(len(each) != 1 or not same_aspect(each[0][1], odd[0][0][1]) for each in odd):
        return []
    new, *others = dict.fromkeys(name for ((name, _),) in odd)
    return [f"{old}={new}" for old in others]


def _having(episodes: list[Episode], field: str, optional: bool = False) -> list[Episode]:
    """The episodes that have `field`. The others are named in the log."""
    lacking = [f"{each.name} of {each.source}" for each in episodes if field not in each.columns]
    if len(lacking) == len(episodes):
        if optional:
            return episodes
        raise InputError(f"No usable episode of {episodes[0].source} has the field {field!r}.")
    if lacking:
        message = "Leaving out %d of %d episodes, which lack %r: %s."
        _log.warning(message, len(lacking), len(episodes), field, some(lacking))
    return [episode for episode in episodes if field in episode.columns]


def _new_name(rename: str) -> str:
    return rename.rpartition("=")[2].strip()


def _repeats_action(episode: Episode, name: str) -> bool:
    fields = episode.fields
    if "action" not in fields or fields[name].shape != fields["action"].shape:
        return False
    action = episode.read("action")
    return bool((action != action[0]).any()) and np.array_equal(episode.read(name), action)
