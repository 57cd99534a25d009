"""The episodes that a run names: those of several data sets, or a scripted expert's."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import filelock

from deadreckon import files
from deadreckon.data.demos.cameras import standardised
from deadreckon.data.demos.episodes import Episode
from deadreckon.data.demos.formats import read
from deadreckon.data.demos.views import in_memory
from deadreckon.data.demos.writing import write
from deadreckon.envs.experts import expert_of, record
from deadreckon.envs.making import EnvMaker, make_env
from deadreckon.errors import InputError, require

_CACHED = "MetaWorld/", "BabyAI/", "robosuite/"  # Slow to record, and never edited by the user.
_log = logging.getLogger("deadreckon")


def read_all(paths: Iterable[str]) -> list[Episode]:
    """Each episode only once, however many paths lead to it."""
    episodes = [episode for path in paths for episode in read(path)]
    kept = without(episodes, ())
    if repeats := len(episodes) - len(kept):
        _log.warning("%d episodes are named more than once. Each is used once.", repeats)
    return kept


def without(episodes: Iterable[Episode], others: Iterable[Episode]) -> list[Episode]:
    """The distinct `episodes` that are not among `others`, going by their files and names."""
    resolved = functools.cache(Path.resolve)
    kept: dict[tuple[Path, str], Episode] = {}
    for episode in episodes:
        kept.setdefault((resolved(episode.source), episode.name), episode)
    for episode in others:
        kept.pop((resolved(episode.source), episode.name), None)
    return list(kept.values())


def expert_demonstrations(maker: EnvMaker, count: int) -> Sequence[Episode]:
    """What an environment's scripted expert does, from the same starts on every call."""
    name = str(maker.source)
    if maker.kwargs or maker.wrappers or not name.startswith(_CACHED):
        with make_env(maker) as env:
            episodes = record(env, expert_of(env, name), count, seed=0)
            fps = env.metadata.get("render_fps")
            held = [in_memory(name, f"demo_{n}", each, fps) for n, each in enumerate(episodes)]
            return standardised(held)
    require("h5py", "data")
    path = files.cache_folder("demonstrations") / f"{files.safe_name(name)}-{count}.hdf5"
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        with contextlib.suppress(InputError):  # It is absent or damaged, and can be made again.
            return read(path)
        with make_env(name) as env:
            _log.warning("Collecting %d demonstrations of %s into %s.", count, name, path.parent)
            episodes = record(env, expert_of(env, name), count, seed=0)
            write(path, episodes, env=name, overwrite=True)
        return read(path)
