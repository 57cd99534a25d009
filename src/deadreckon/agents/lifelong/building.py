"""A new policy that fits the tasks: untrained, or continuing from a pretrained one."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.policy import Imitator
from deadreckon.agents.lifelong.recipes import LIFELONG
from deadreckon.agents.lifelong.tasks import Task
from deadreckon.data import demos
from deadreckon.envs.episodes import Episodes
from deadreckon.errors import InputError
from deadreckon.imitation import datasets
from deadreckon.imitation.policy import describe, describe_live
from deadreckon.models import instructions
from deadreckon.policy.saved import SavedPolicy, read_pretrained
from deadreckon.runtime.modules import check_fit
from deadreckon.types import Record


def build_policy(
    config: LifelongConfig, tasks: Sequence[Task], inputs: list[str], envs: Mapping[str, gym.Env]
) -> tuple[Imitator, Record]:
    """The policy, and the spec from which it can be built again."""
    earlier = None
    if config.pretrained:
        earlier = read_pretrained(Path(config.pretrained), "lifelong", LIFELONG)
    spec = _describe_spaces(config, tasks, inputs, envs) | _describe_tasks(config, tasks, earlier)
    train = [episode for task in tasks for episode in task.train]
    # An environment that recorded its own demonstrations needs no comparing with them.
    foreign = envs.values() if config.data else ()
    starts = [Episodes(env, "validation", (config.seed,)).observation for env in foreign]
    spec |= describe_live(train, {name: train[0].fields[name] for name in inputs}, starts)
    policy = Imitator(config, spec)
    if earlier:
        _continue_from(earlier, policy, config)
    else:
        policy.fit(train)
    return policy, spec


def _describe_spaces(
    config: LifelongConfig, tasks: Sequence[Task], inputs: list[str], envs: Mapping[str, gym.Env]
) -> Record:
    episodes = [episode for task in tasks for episode in task.episodes]
    recorded = episodes[0].fields
    cameras = [name for name in inputs if recorded[name].is_image]
    sizes = {(name, each.columns[name].field.shape[:2]) for each in episodes for name in cameras}
    side = config.model.image_size
    resized = len(sizes) > len(cameras) or any(max(size) > side for _, size in sizes)
    image_size = (side, side) if resized else None
    offsets = dict.fromkeys([*inputs, "action"], range(1))
    fields = demos.Windows(episodes, offsets, image_size=image_size, memory=0).fields
    action = fields.pop("action")
    observations, actions = datasets.spaces_for({n: recorded[n] for n in inputs}, action, envs)
    if isinstance(actions, gym.spaces.Discrete):
        _check_actions(episodes, actions)
    elif not envs and np.dtype(action.dtype).kind in "biu" and action.shape in ((), (1,)):
        taken = np.concatenate([each.read("action").astype(int).ravel() for each in episodes])
        low, high = taken.min(initial=0), taken.max(initial=0)
        actions = gym.spaces.Discrete(high - low + 1, start=low)  # Whole numbers are choices.
    return describe(observations, actions, fields) | {"image_size": image_size}


def _describe_tasks(
    config: LifelongConfig, tasks: Sequence[Task], earlier: SavedPolicy | None
) -> Record:
    said = (itertools.chain(*map(task.instructions, task.episodes)) for task in tasks)
    texts = [list(dict.fromkeys(own)) for own in said]
    before = earlier.spec["instructions"] if earlier else {}
    language = instructions.describe(config.model.language, itertools.chain(*texts), before)
    numbers = {text: number for number, text in enumerate(language["known"])}
    listed = [
        {"name": task.name, "env": task.env, "instructions": [numbers[text] for text in own]}
        for task, own in zip(tasks, texts, strict=True)
    ]
    return {"instructions": language, "tasks": listed}


def _check_actions(episodes: list[demos.Episode], space: gym.spaces.Discrete) -> None:
    for episode in episodes:
        taken = episode.read("action").astype(int)
        if taken.min() not in space or taken.max() not in space:
            raise InputError(f"{episode} has an 'action' outside the environment's {space}.")


def _continue_from(earlier: SavedPolicy, policy: Imitator, config: LifelongConfig) -> None:
    old, what = earlier.module, f"The pretrained policy in {config.pretrained} does not fit"
    for aspect, theirs, ours in (
        ("inputs", list(old.inputs), list(policy.inputs)),
        ("model.language", old.instructions.encoder, policy.instructions.encoder),
        ("model.temporal", earlier.config.model.temporal, config.model.temporal),
    ):
        if theirs != ours:
            raise InputError(f"{what}: it has {aspect} {theirs!r}, and this run {ours!r}.")
    weights, wanted = old.state_dict(), policy.state_dict()
    # Words that are new in this run follow the old ones, and keep their fresh weights.
    for key in "network.language.weight", "network.gates.weight":
        if len(weights[key]) == len(wanted[key]):
            weights[key] = torch.cat([weights[key], wanted[key][:, weights[key].shape[1] :]], dim=1)
    own = "instructions.", "packing."
    weights = {key: value for key, value in weights.items() if not key.startswith(own)}
    check_fit({k: v for k, v in wanted.items() if not k.startswith(own)}, weights, what)
    policy.load_state_dict(weights, strict=False)
    policy.instructions.fit(old.instructions)
