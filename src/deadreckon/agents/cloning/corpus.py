"""The episodes of a run: read, renamed, fitted to the environment, and split."""

import dataclasses
import logging
from collections.abc import Sequence

import gymnasium as gym
import numpy as np

from deadreckon.agents.cloning.config import FROM_DATA, CloningConfig
from deadreckon.data import demos
from deadreckon.data.demos import Episode, Field, views
from deadreckon.envs.experts import named_fields
from deadreckon.envs.making import EnvMaker
from deadreckon.envs.spaces import as_array_space
from deadreckon.errors import InputError
from deadreckon.imitation import datasets, renaming, splits
from deadreckon.imitation.inputs import choose_inputs
from deadreckon.runtime.seeds import generator

_SHARES = 0.9, 0.05, 0.05  # For training, validation and test, where there is no environment.
_RECORDED = 200
_log = logging.getLogger("deadreckon")


@dataclasses.dataclass(frozen=True)
class Corpus(datasets.Splits):
    inputs: dict[str, Field]
    action: Field
    renames: list[str]


def maker_for(config: CloningConfig) -> EnvMaker | None:
    """robosuite is set up as the data was recorded, since actions depend on its controller."""
    name, kwargs = config.task, {}
    if name is None:
        return None
    if config.data and (name == FROM_DATA or name.startswith("robosuite/")):
        from deadreckon.data.demos.recorded_env import recorded_env

        if recorded := recorded_env(config.data):
            name, kwargs = recorded[0] if name == FROM_DATA else name, recorded[1]
        elif name == FROM_DATA:
            raise InputError(f"{config.data[0]} names no environment. Give its id with --env.")
    return EnvMaker(name, {**kwargs, **config.env_kwargs}, config.wrappers)


def load_corpus(config: CloningConfig, env: gym.Env | None) -> Corpus:
    """With an environment to score in, no episode is held out but those that the data says."""
    episodes, renames = _read(config), [*config.rename]
    episodes = renaming.renamed(episodes, renames)
    offered = None
    if env is not None:
        offered = [*named_fields(as_array_space(env.observation_space).sample())]
        if usual := renaming.usual_renames(env, offered, episodes[0].fields):
            _log.warning("Renamed to fit the environment: %s.", ", ".join(usual))
            episodes, renames = renaming.renamed(episodes, usual), renames + usual
    episodes = datasets.complete(episodes, ["action"])
    names = choose_inputs(episodes, config.inputs, everything=not config.data, offered=offered)
    episodes = [_in_colour(each, names) for each in datasets.complete(episodes, names)]
    demos.Demonstrations("", episodes).check([*names, "action"])
    if len(rates := {round(episode.fps) for episode in episodes if episode.fps}) > 1:
        raise InputError(
            f"The demonstrations were recorded at {sorted(rates)} steps a second, and a chunk of "
            "actions can have only one rate."
        )

    if env is not None:
        train, validation, test = splits.by_own_splits(episodes)[0], [], []
    else:  # The split comes first, so that a run on fewer demonstrations has the same test.
        train, validation, test = splits.divide(episodes, _SHARES, config.seed)
    kept = generator(config.seed, "episodes").permutation(len(train))[: config.demonstrations]
    offsets = dict.fromkeys([*names, "action"], range(1))
    sizes = {name: episodes[0].fields[name].shape[:2] for name in names}
    fields = demos.Windows(episodes, offsets, image_size=sizes, memory=0).fields
    action = fields.pop("action")
    return Corpus([train[n] for n in np.sort(kept)], validation, test, fields, action, renames)


def _read(config: CloningConfig) -> list[Episode]:
    if config.data:
        return datasets.read_all(config.data)
    maker = maker_for(config)
    assert maker
    return [*datasets.expert_demonstrations(maker, config.demonstrations or _RECORDED)]


def _in_colour(episode: Episode, names: Sequence[str]) -> Episode:
    cameras = (name for name in names if episode.fields[name].is_image)
    colour = {name: views.in_colour(episode.columns[name]) for name in cameras}
    return dataclasses.replace(episode, columns={**episode.columns, **colour})
