"""A new policy that fits the tasks: untrained, or continuing from a pretrained one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.policy import Imitator
from deadreckon.agents.lifelong.recipes import LIFELONG
from deadreckon.agents.lifelong.tasks import Task
from deadreckon.data import demos
from deadreckon.envs import spaces
from deadreckon.errors import InputError
from deadreckon.imitation import datasets
from deadreckon.models import instructions
from deadreckon.policy.saved import SavedPolicy, read_pretrained
from deadreckon.runtime.modules import check_fit


def build_policy(
    config: LifelongConfig, tasks: Sequence[Task], inputs: list[str], envs: Mapping[str, gym.Env]
) -> tuple[Imitator, dict[str, Any]]:
    """The policy, and the spec from which it can be built again."""
    earlier = None
    if config.pretrained:
        earlier = read_pretrained(Path(config.pretrained), "lifelong", LIFELONG)
    spec = _sensing(config, tasks, inputs, envs) | _telling(config, tasks, earlier)
    policy = Imitator(config, spec)
    if earlier:
        _continue_from(earlier, policy, config)
    else:
        policy.fit([episode for task in tasks for episode in task.train])
        policy.instructions.fit()
    return policy, spec


def _everything(task: Task) -> list[demos.Episode]:
    return [*task.train, *task.validation, *task.test]


def _sensing(
    config: LifelongConfig, tasks: Sequence[Task], inputs: list[str], envs: Mapping[str, gym.Env]
) -> dict[str, Any]:
    episodes = [episode for task in tasks for episode in _everything(task)]
    recorded = episodes[0].fields
    cameras = [name for name in inputs if recorded[name].is_image]
    sizes = {(name, each.columns[name].field.shape[:2]) for each in episodes for name in cameras}
    side = config.model.image_size
    resized = len(sizes) > len(cameras) or any(max(size) > side for _, size in sizes)
    image_size = (side, side) if resized else None
    offsets = dict.fromkeys([*inputs, "action"], range(1))
    fields = demos.Windows(episodes, offsets, image_size=image_size, memory=0).fields
    action = fields.pop("action")
    observations = datasets.space_of({name: recorded[name] for name in inputs})
    actions: gym.Space = datasets.box_of(action)
    if envs:
        first = next(iter(envs.values()))
        observations, actions = first.observation_space, first.action_space
    for name, env in envs.items():
        datasets.check_env(name, env, fields, action)
        if (space := env.action_space) != actions:
            raise InputError(
                f"{name} takes actions from {space}, and the first task from {actions}."
            )
    if isinstance(actions, gym.spaces.Discrete) or (not envs and _is_choice(action)):
        actions = _choices(episodes, actions)
    return {
        "observation_space": spaces.describe(observations),
        "action_space": spaces.describe(actions),
        "inputs": {name: [list(field.shape), field.dtype] for name, field in fields.items()},
        "image_size": image_size,
    }


def _telling(
    config: LifelongConfig, tasks: Sequence[Task], earlier: SavedPolicy | None
) -> dict[str, Any]:
    told = [list(dict.fromkeys(map(task.instruction, _everything(task)))) for task in tasks]
    before = earlier.spec["instructions"] if earlier else {}
    language = instructions.describe(config.model.language, (t for ts in told for t in ts), before)
    numbers = {text: number for number, text in enumerate(language["known"])}
    listed = [
        {"name": task.name, "env": task.env, "instructions": [numbers[text] for text in texts]}
        for task, texts in zip(tasks, told, strict=True)
    ]
    return {"instructions": language, "tasks": listed}


def _is_choice(action: demos.Field) -> bool:
    return np.dtype(action.dtype).kind in "biu" and action.shape in ((), (1,))


def _choices(episodes: list[demos.Episode], given: gym.Space) -> gym.spaces.Discrete:
    """The environment's actions if it gave any, and otherwise all up to the highest taken."""
    low, high = 0, 0
    for episode in episodes:
        taken = episode.read("action").astype(int)
        low, high = min(low, int(taken.min())), max(high, int(taken.max()))
        if isinstance(given, gym.spaces.Discrete) and not (
            given.contains(taken.min()) and given.contains(taken.max())
        ):
            raise InputError(f"{episode} has an 'action' outside the environment's {given}.")
    if isinstance(given, gym.spaces.Discrete):
        return given
    return gym.spaces.Discrete(high - low + 1, start=low)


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
