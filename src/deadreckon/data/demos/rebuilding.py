"""Observations for raw robosuite recordings, which hold only the simulator's states."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from deadreckon.data.demos import hdf5
from deadreckon.data.demos.episodes import Column, Episode, Field, reading
from deadreckon.data.demos.recorded_env import described_by
from deadreckon.data.demos.robomimic import is_raw
from deadreckon.data.demos.views import in_memory
from deadreckon.envs.making import EnvMaker, make_env
from deadreckon.envs.robosuite_tasks import Robosuite
from deadreckon.errors import InputError

# The states do not say what has been wiped, or which object was drawn.
_HIDDEN_STATE = "robosuite/Wipe", "robosuite/PickPlaceSingle", "robosuite/NutAssemblySingle"


def rebuilt(episodes: Iterable[Episode], cameras: Mapping[str, Sequence[int]]) -> Iterator[Episode]:
    """The episodes, with observations in place of raw states. `cameras` has [height, width]s.

    Pictures are drawn as they are read, so finish with an episode before taking the next.
    """
    for path, group in itertools.groupby(episodes, lambda episode: episode.source):
        own = list(group)
        if is_raw(own[0]):
            with make_env(_maker(own[0], cameras)) as env:
                simulator = cast(Robosuite, env.unwrapped)
                yield from (_replayed(episode, simulator, cameras) for episode in own)
        elif cameras:
            raise InputError(f"Cameras are drawn only for raw robosuite files, and {path} is none.")
        else:
            yield from own


def _maker(episode: Episode, cameras: Mapping[str, Sequence[int]]) -> EnvMaker:
    cannot = f"The observations of {episode.source} cannot be rebuilt"
    if not (described := described_by(episode)):
        raise InputError(f"{cannot}: it names no environment in env_args or env_info.")
    name, arguments = described
    if name in _HIDDEN_STATE or arguments.get("single_object_mode") == 1:
        raise InputError(f"{cannot}: in {name} they depend on more than the recorded states.")
    return EnvMaker(name, arguments | {"cameras": dict(cameras)})


def _replayed(episode: Episode, env: Robosuite, cameras: Mapping[str, Sequence[int]]) -> Episode:
    path, states = episode.source, episode.read("states")
    with hdf5.File(path).indexing() as root:
        model = root["data"][episode.name].attrs.get("model_file")
    if model is not None:
        with reading(path, episode.name, "model_file"):
            env.arrange(hdf5.text(model))
    with reading(path, episode.name, "states"):
        steps = [env.restore(state) for state in states]
    # An acceleration depends on the motors' forces, which a state does not hold.
    sensed = {key: [step[key] for step in steps] for key in steps[0] if not key.endswith("_acc")}
    columns: dict[str, Column] = {
        **in_memory(str(path), episode.name, sensed, None).columns,
        **{
            f"{name}_image": _Drawn(path, Field((*size, 3), "uint8"), env, name, states)
            for name, size in cameras.items()
        },
        **{name: column for name, column in episode.columns.items() if name != "states"},
    }
    return dataclasses.replace(episode, columns=columns, fps=env.metadata["render_fps"])


@dataclasses.dataclass(frozen=True)
class _Drawn:
    file: Path
    field: Field
    env: Robosuite
    camera: str
    states: np.ndarray

    def read(self, steps: np.ndarray) -> np.ndarray:
        return np.stack([self.env.picture(self.camera, state) for state in self.states[steps]])
