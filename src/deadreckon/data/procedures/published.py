"""CrossTask, COIN and NIV, laid out as the users of PDPP have them.

Features have one row a second. Steps stay in the order of their files, as in published windows.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import TypeVar

import numpy as np

from deadreckon import files
from deadreckon.data.procedures.arrays import read_array, read_features
from deadreckon.data.procedures.videos import LabelledVideo, Procedures, Segment
from deadreckon.errors import InputError

Id = TypeVar("Id", int, str)  # What a data set calls a task or an action.


def read_crosstask(root: Path) -> Procedures:
    """`root` holds crosstask_release/. PDPP's three files may be in either."""
    release = root / "crosstask_release"

    def find(*names: str) -> Path:
        places = [folder / name for name in names for folder in (release, root)]
        return next((place for place in places if place.exists()), places[0])

    table_file = find("actions_one_hot.npy", "actions_one_hot.json")
    table = (read_array if table_file.suffix == ".npy" else files.read_json)(table_file)
    text = files.read_text(release / "tasks_primary.txt")
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    tasks, actions = {}, {}
    with _laid_out(f"{release / 'tasks_primary.txt'}, with {table_file.name},"):
        for task, title, _, _, names in zip(*[iter(lines)] * 5, strict=True):
            tasks[task] = title
            for number, name in enumerate(names.split(","), 1):
                actions[int(table[f"{task}_{number}"])] = name.strip()
    action_index, task_index = _index(actions), _index(tasks)

    # One kind for all videos, since the two differ in width.
    processed = any(root.glob("processed_data/*.npy"))
    videos = []
    for split, listing in (("train", find("train_list.json")), ("test", find("test_list.json"))):
        with _laid_out(listing):
            entries = [(str(item["task"]), item["vid"]) for item in files.read_json(listing)]
            numbered = [(task_index[task], task, vid) for task, vid in entries]
        for index, task, vid in numbered:
            name, steps = _file_name(f"{task}_{vid}", listing), []
            annotation = release / "annotations" / f"{name}.csv"
            for number, line in enumerate(files.read_text(annotation).split("\n"), 1):
                if line.strip():
                    with _laid_out(where := f"{annotation}, row {number}"):
                        step, start, end = line.split(",")
                        action = action_index[int(table[f"{task}_{int(step)}"])]
                        steps.append(Segment(action, float(start), float(end), where))
            stem = f"processed_data/{name}" if processed else f"crosstask_features/{vid}"
            load = _loader(root / f"{stem}.npy")
            videos.append(LabelledVideo(name, index, split, tuple(steps), load))
    data = _assemble("CrossTask", actions, tasks, videos)
    return dataclasses.replace(data, home=root / "processed_data", overruns=_a_step_starts_late)


def read_coin(root: Path) -> Procedures:
    found, tasks, actions = [], {}, {}
    for split, listing in (("train", "coin_train_70.json"), ("test", "coin_test_30.json")):
        with _laid_out(root / listing):
            items = files.read_json(root / listing)
            for name, about in (pair for item in items for pair in item.items()):
                task, steps = int(about["recipe_type"]), []
                tasks[task] = str(about["class"])
                for number, note in enumerate(about["annotation"], 1):
                    actions[int(note["id"])] = str(note["label"])
                    start, end = map(float, note["segment"])
                    where = f"{root / listing}, video {name}, step {number}"
                    steps.append(Segment(int(note["id"]), start, end, where))
                file = root / "full_npy" / _file_name(f"{tasks[task]}_{task}_{name}.npy", listing)
                found.append(LabelledVideo(name, task, split, tuple(steps), _loader(file)))
    data = _renumbered("COIN", actions, tasks, found)
    return dataclasses.replace(data, home=root / "full_npy", overruns=_the_last_step_ends_late)


def read_niv(root: Path) -> Procedures:
    """Its steps are in the feature files, and have numbers but no names."""
    found, tasks, actions = [], {}, {}
    for split, listing in (("train", "train70.json"), ("test", "test30.json")):
        with _laid_out(root / listing):
            items = files.read_json(root / listing)
            # The lists hold paths of their author's machine.
            entries = [(PureWindowsPath(it["feature"]).stem, int(it["task_id"])) for it in items]
        for name, task in entries:
            file, steps = root / "processed_data" / _file_name(f"{name}.npy", listing), []
            tasks[task] = name.rpartition("_")[0] or f"task {task}"
            if file.exists():
                with _laid_out(file):
                    content = read_array(file)
                    columns = (np.ravel(content[f"steps_{k}"]) for k in ("ids", "starts", "ends"))
                    for number, (action, start, end) in enumerate(zip(*columns, strict=True), 1):
                        where = f"{file}, step {number}"
                        actions[int(action)] = f"step {int(action)}"
                        steps.append(Segment(int(action), float(start), float(end), where))
            found.append(LabelledVideo(name, task, split, tuple(steps), _loader(file)))
    if not any(video.load for video in found):
        raise InputError(f"NIV's features and steps belong in {root / 'processed_data'}.")
    return _renumbered("NIV", actions, tasks, found)


def _a_step_starts_late(video: LabelledVideo, rows: int) -> bool:
    """PDPP's reason to drop a video of CrossTask."""
    return any(step.start >= rows for step in video.steps)


def _the_last_step_ends_late(video: LabelledVideo, rows: int) -> bool:
    """PDPP's reason to drop a video of COIN."""
    return video.steps[-1].end > rows


def _renumbered(
    layout: str, actions: Mapping[int, str], tasks: Mapping[int, str], found: list[LabelledVideo]
) -> Procedures:
    """For steps and tasks that still carry the data set's own ids."""
    action_index, task_index = _index(actions), _index(tasks)
    videos = []
    for video in found:
        steps = tuple(step._replace(action=action_index[step.action]) for step in video.steps)
        videos.append(dataclasses.replace(video, task=task_index[video.task], steps=steps))
    return _assemble(layout, actions, tasks, videos)


def _assemble(
    layout: str, actions: Mapping[int, str], tasks: Mapping[Id, str], videos: list[LabelledVideo]
) -> Procedures:
    """Downloads of these data sets lack a few videos, which published results leave out too."""
    if twice := [name for name, n in Counter(video.name for video in videos).items() if n > 1]:
        raise InputError(f"{layout}'s lists name the video {twice[0]!r} more than once.")
    labels_only = not any(video.load for video in videos)
    kept = {video.name: video for video in videos if video.steps and (video.load or labels_only)}
    if not kept:
        raise InputError(f"None of {layout}'s listed videos was found with its steps.")
    if lacking := [video.name for video in videos if video.name not in kept]:
        warnings.warn(
            f"Left out {len(lacking)} of {layout}'s {len(videos)} videos, which have no features "
            f"or no steps: {', '.join(lacking[:8])}{' and more' if lacking[8:] else ''}.",
            stacklevel=2,
        )
    return Procedures(layout, _distinct(actions), _distinct(tasks), tuple(kept.values()))


def _index(names: Mapping[Id, str]) -> dict[Id, int]:
    return {key: index for index, key in enumerate(sorted(names))}


def _distinct(names: Mapping[Id, str]) -> tuple[str, ...]:
    """The names in order of id, with the id added where two share a name."""
    uses = Counter(names.values())
    return tuple(name if uses[name] == 1 else f"{name} ({k})" for k, name in sorted(names.items()))


def _file_name(name: str, listing: object) -> str:
    """A name from an annotation file, which may not lead to another folder."""
    if {*name} & {*"/\\\0"} or len(name.encode(errors="replace")) > 240 or not name.isprintable():
        raise InputError(f"{listing} has the name {name[:80]!r}, which no file can have.")
    return name


def _loader(file: Path) -> Callable[[], np.ndarray] | None:
    return functools.partial(read_features, file) if file.exists() else None


@contextlib.contextmanager
def _laid_out(source: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{source} is not laid out as published: {detail}.") from error
