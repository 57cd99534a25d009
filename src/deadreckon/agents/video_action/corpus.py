"""The episodes of a run: read, checked, brought to one form, and split."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from deadreckon.agents.video_action.config import VideoActionConfig
from deadreckon.compat.demonstrations import as_known, reads_as_stored
from deadreckon.data import demos
from deadreckon.data.demos import Episode, Field, views
from deadreckon.errors import InputError
from deadreckon.imitation import datasets, renaming, splits
from deadreckon.imitation.inputs import choose_inputs
from deadreckon.runtime.seeds import generator

_SHARES = 0.9, 0.05, 0.05
_DARK = Field((16, 16, 3), "uint8")
_log = logging.getLogger("deadreckon")


@dataclasses.dataclass(frozen=True)
class Corpus(datasets.Splits):
    """Every episode has every input. One that plain video lacks is `Blank`."""

    inputs: dict[str, Field]  # As recorded.
    action: Field | None  # None if there is only video.


def load_corpus(config: VideoActionConfig) -> Corpus:
    """Episodes with actions are held out if there are any. Then all video goes to training."""
    episodes = datasets.read_all(config.data)
    if not config.data:
        usual = 80 if config.subject.startswith("MetaWorld/") else 600
        episodes = [*datasets.expert_demonstrations(config.subject, config.demonstrations or usual)]
    videos = datasets.read_all(config.videos)
    episodes, videos = as_known(config, episodes), as_known(config, videos)
    renamed = renaming.renamed(episodes + videos, config.rename)
    episodes, videos = renamed[: len(episodes)], renamed[len(episodes) :]
    labelled = [episode for episode in episodes if "action" in episode.columns]
    names = choose_inputs(
        labelled or episodes, config.inputs, reads_as_stored(config) or not config.data
    )
    main = datasets.complete(labelled or episodes, names)
    inputs = {name: main[0].columns[name].field for name in names}
    action = main[0].columns["action"].field if labelled else None
    _check_usable(config, main, inputs, action)

    # The split comes first, so that a run on fewer demonstrations has the same test.
    train, *held_out = splits.divide(main, _SHARES, config.seed)
    kept = generator(config.seed, "episodes").permutation(len(train))[: config.demonstrations]
    parts = [[train[n] for n in np.sort(kept)], *held_out]
    unlabelled = [episode for episode in episodes if labelled and "action" not in episode.columns]
    videos = _without_overlap(unlabelled + videos, [episode for part in parts for episode in part])

    fps = config.fps or _usual_rate(main) or _usual_rate(videos)
    if config.fps and not _usual_rate(main):
        _log.warning("%s does not give its frame rate, and is left as it is.", main[0].source)
    parts = [_at_rate([_conformed(e, inputs, labelled=True) for e in part], fps) for part in parts]
    parts[0] += _at_rate([_conformed(e, inputs, labelled=False) for e in videos], fps)
    corpus = Corpus(parts[0], parts[1], parts[2], inputs, action)
    demos.Demonstrations("", corpus.episodes).check()
    offsets = {name: [0] for name in [*names, *["action"] * bool(action)]}
    demos.Windows(corpus.episodes, offsets, image_size=(16, 16), memory=0)  # Compares shapes.
    return corpus


def _without_overlap(videos: list[Episode], used: list[Episode]) -> list[Episode]:
    """The videos that show none of the episodes in use, some of which are held out."""
    files = {column.file for episode in used for column in episode.columns.values()}
    theirs = {file.resolve() for file in files}

    def is_their_file(video: Episode) -> bool:
        (name, column), *others = video.columns.items()
        is_plain = not others and (name == "video" or column.file.name == video.name)  # If renamed.
        return is_plain and column.file.resolve() in theirs

    return [video for video in datasets.without(videos, used) if not is_their_file(video)]


def _usual_rate(episodes: list[Episode]) -> float | None:
    rates = Counter(episode.fps for episode in episodes if episode.fps)
    return max(rates, key=rates.__getitem__, default=None)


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
    resampled = (old for old, new in zip(episodes, changed, strict=True) if old is not new)
    for source in dict.fromkeys(old.source for old in resampled if "action" in old.columns):
        risk = "That suits actions that are targets, and misstates those that are displacements."
        _log.warning("Resampling %s to %g steps a second. %s", source, fps, risk)
    return changed
