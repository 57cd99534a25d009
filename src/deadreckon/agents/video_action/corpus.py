"""The episodes of a run: read, checked, brought to one form, and split."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Mapping, Sequence

from deadreckon.agents.video_action.config import VideoActionConfig
from deadreckon.data import demos
from deadreckon.data.demos import Episode, Field, views
from deadreckon.data.splitting import split
from deadreckon.errors import InputError
from deadreckon.runtime.seeds import generator
from deadreckon.train import imitation

_SHARES = 0.9, 0.05, 0.05
_RECORDED = 600
_DARK = Field((16, 16, 3), "uint8")
_log = logging.getLogger("deadreckon")


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Every episode has every input. One that plain video lacks is `Blank`."""

    inputs: dict[str, Field]  # As recorded.
    action: Field | None  # None if there is only video.
    train: list[Episode]
    validation: list[Episode]
    test: list[Episode]

    @property
    def everything(self) -> list[Episode]:
        return [*self.train, *self.validation, *self.test]

    @property
    def digest(self) -> str:
        return imitation.digest([self.train, self.validation, self.test])


def recorded(episode: Episode, field: str) -> bool:
    return field in episode.columns and not isinstance(episode.columns[field], views.Blank)


def load_corpus(config: VideoActionConfig) -> Corpus:
    """Episodes with actions are held out if there are any. Then all video goes to training."""
    shown = imitation.read_all(config.data)
    if not config.data:
        shown = [
            *imitation.expert_demonstrations(config.subject, config.demonstrations or _RECORDED)
        ]
    labelled = [episode for episode in shown if "action" in episode.columns]
    names = imitation.choose_inputs(labelled or shown, config.inputs)
    main = imitation.complete(labelled or shown, names)
    inputs = {name: main[0].columns[name].field for name in names}
    action = main[0].columns["action"].field if labelled else None
    _check_usable(config, main, inputs, action)

    extra = [episode for episode in shown if labelled and "action" not in episode.columns]
    extra += imitation.read_all(config.videos)
    rates = Counter(episode.fps for episode in main if episode.fps)
    fps = config.fps or max(rates, key=rates.__getitem__, default=None)
    order = generator(config.seed, "episodes").permutation(len(main))[: config.demonstrations]
    main = [main[n] for n in sorted(order)]
    extra = imitation.without(extra, main)  # Or held-out episodes could be watched in training.
    main = _at_rate([_conformed(episode, inputs, labelled=True) for episode in main], fps)
    extra = _at_rate([_conformed(episode, inputs, labelled=False) for episode in extra], fps)
    demos.Demonstrations("", main + extra).check()
    train, validation, test = (
        [main[n] for n in part] for part in split(main, _SHARES, seed=config.seed)
    )
    return Corpus(inputs, action, train + extra, validation, test)


def _check_usable(
    config: VideoActionConfig, main: list[Episode], inputs: dict[str, Field], action: Field | None
) -> None:
    source = main[0].source
    if not any(field.is_image for field in inputs.values()):
        advice = " Add -pixels to the task's name." if config.subject.startswith("MetaW") else ""
        raise InputError(
            f"video-action needs a camera, and the inputs from {source} are {list(inputs)}.{advice}"
        )
    if action and not action.dtype.startswith("float"):
        raise InputError(f"video-action needs continuous actions, and {source} has {action.dtype}.")
    if config.env and not action:
        raise InputError(f"{source} has no actions, so nothing could act in {config.env}.")
    if len(main) < len(_SHARES):
        raise InputError(
            f"{source} has {len(main)} usable episodes, and three are needed: to train on, to "
            "validate and to test."
        )


def _conformed(episode: Episode, inputs: Mapping[str, Field], labelled: bool) -> Episode:
    """A video's lone camera stands for the first, whatever its name."""
    cameras = [name for name, field in inputs.items() if field.is_image]
    own = [name for name, field in episode.fields.items() if field.is_image]
    given = dict(episode.columns)
    if not set(own) & set(cameras):
        if len(own) != 1:
            raise InputError(f"{episode} has the cameras {own}, and the model uses {cameras}.")
        given[cameras[0]] = given[own[0]]
    columns = {"action": given["action"]} if labelled and "action" in given else {}
    for name, field in inputs.items():
        column = given.get(name)
        # Another robot's state is no use, but in the demonstrations a misfit is a fault to report.
        if column is None or not (labelled or name in cameras or column.field.shape == field.shape):
            columns[name] = views.Blank(episode.source, _DARK if name in cameras else field)
        else:
            columns[name] = views.in_colour(column) if column.field.is_image else column
    return dataclasses.replace(episode, columns=columns)


def _at_rate(episodes: Sequence[Episode], fps: float | None) -> list[Episode]:
    changed = [views.at_rate(episode, fps) if fps else episode for episode in episodes]
    pairs = zip(episodes, changed, strict=True)
    for source in {
        old.source: 0 for old, new in pairs if old is not new and "action" in old.columns
    }:
        _log.warning(
            "Resampling %s to %g steps a second. That suits actions that are targets, and "
            "misstates those that are displacements.",
            source,
            fps,
        )
    return changed
