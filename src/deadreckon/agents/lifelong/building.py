"""A new policy that fits the tasks: untrained, or continuing from a pretrained one."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import gymnasium as gym
import torch

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.imitators import ChunkImitator, new_policy
from deadreckon.agents.lifelong.policy import Imitator
from deadreckon.agents.lifelong.recipes import LIFELONG
from deadreckon.agents.lifelong.tasks import Task
from deadreckon.data import demos
from deadreckon.envs.episodes import Episodes
from deadreckon.errors import InputError
from deadreckon.imitation import datasets
from deadreckon.imitation.policy import describe, describe_live
from deadreckon.imitation.vision import shrunk
from deadreckon.nn import instructions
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
    # A pretrained policy keeps the cameras that its weights fit.
    squares = "square cameras" in config.kept or bool(earlier and earlier.spec["square_cameras"])
    spec = _describe_spaces(config, tasks, inputs, envs, squares)
    spec |= _describe_tasks(config, tasks, earlier) | {"square_cameras": squares}
    train = [episode for task in tasks for episode in task.train]
    # An environment that recorded its own demonstrations needs no comparing with them.
    foreign = envs.values() if config.data else ()
    starts = [Episodes(env, "validation", (config.seed,)) for env in foreign]
    spec |= describe_live(train, {name: train[0].fields[name] for name in inputs}, starts)
    policy = new_policy(config, spec).train()
    if isinstance(policy, ChunkImitator):
        policy.fit_chunks(train)
    if earlier:
        _continue_from(earlier, policy, config)
    else:
        policy.fit(train)
    return policy, spec


def _describe_spaces(
    config: LifelongConfig,
    tasks: Sequence[Task],
    inputs: list[str],
    envs: Mapping[str, gym.Env],
    squares: bool,
) -> Record:
    episodes = [episode for task in tasks for episode in task.episodes]
    recorded = {name: episodes[0].fields[name] for name in inputs}
    cameras = {name: field for name, field in recorded.items() if field.is_image}
    if squares:
        sized = _as_squares(episodes, cameras, config.camera_side)
    else:
        sized = shrunk(cameras, config.camera_side)
    needs_colour = config.vision.backbone or config.augment.jitter
    if needs_colour and any(field.shape[2] != 3 for field in sized.values()):
        raise InputError(
            "This run keeps its cameras' channels, and a backbone and jitter need RGB."
        )
    offsets = dict.fromkeys([*(name for name in inputs if name not in cameras), "action"], range(1))
    fields = demos.Windows(episodes, offsets, memory=0).fields | sized
    observations, actions = datasets.spaces_for(recorded, fields["action"], envs)
    actions = datasets.checked_actions(episodes, fields["action"], actions if envs else None)
    return describe(observations, actions, {name: fields[name] for name in inputs})


def without_folder_words(spec: Record) -> Record:
    """The spec to publish. A task may be named by its file's path, whose words are then tokens."""
    language = spec["instructions"]
    if not (paths := [text for text in language["known"] if Path(text).is_absolute()]):
        return spec
    home = os.path.commonpath([Path(path).parent for path in paths])
    texts = " ".join(text.removeprefix(home) for text in language["known"])
    private = {*instructions.words_of(home)} - {*instructions.words_of(texts)}
    tokens = [f"<{n}>" if word in private else word for n, word in enumerate(language["tokens"])]
    return spec | {"instructions": language | {"tokens": tokens}}


def _as_squares(
    episodes: Sequence[demos.Episode], cameras: dict[str, demos.Field], side: int
) -> dict[str, demos.Field]:
    """They keep their channels, and if one is too large, all are resized to a square."""
    sizes = {(name, each.columns[name].field.shape[:2]) for each in episodes for name in cameras}
    if len(sizes) == len(cameras) and all(max(size) <= side for _, size in sizes):
        return cameras
    return {name: f._replace(shape=(side, side, f.shape[2])) for name, f in cameras.items()}


def _describe_tasks(
    config: LifelongConfig, tasks: Sequence[Task], earlier: SavedPolicy | None
) -> Record:
    per_task = (itertools.chain(*map(task.instructions, task.episodes)) for task in tasks)
    texts = [list(dict.fromkeys(own)) for own in per_task]
    before = earlier.spec["instructions"] if earlier else {}
    language = instructions.describe(config.model.language, itertools.chain(*texts), before)
    numbers = {text: number for number, text in enumerate(language["known"])}
    listed = [
        {"name": task.name, "env": task.env, "instructions": [numbers[text] for text in own]}
        for task, own in zip(tasks, texts, strict=True)
    ]
    return {"instructions": language, "tasks": listed}


def _continue_from(earlier: SavedPolicy, policy: Imitator, config: LifelongConfig) -> None:
    old, what = earlier.module, f"The pretrained policy in {config.pretrained} does not fit"
    for aspect, theirs, ours in (
        ("inputs", list(old.inputs), list(policy.inputs)),
        ("model.language", old.instructions.encoder, policy.instructions.encoder),
        ("model.temporal", earlier.config.model.temporal, config.model.temporal),
        ("head.kind", earlier.config.head.kind, config.head.kind),
        ("vision.backbone", earlier.config.vision.backbone, config.vision.backbone),
    ):
        if theirs != ours:
            raise InputError(f"{what}: it has {aspect} {theirs!r}, and this run {ours!r}.")
    weights, wanted = old.state_dict(), policy.state_dict()
    # Words that are new in this run follow the old ones, and keep their fresh weights.
    for key in "network.language.weight", "network.gates.weight":
        if key in weights and len(weights[key]) == len(wanted[key]):
            weights[key] = torch.cat([weights[key], wanted[key][:, weights[key].shape[1] :]], dim=1)
    own = "instructions.", "packing."
    weights = {key: value for key, value in weights.items() if not key.startswith(own)}
    check_fit({k: v for k, v in wanted.items() if not k.startswith(own)}, weights, what)
    if isinstance(policy, ChunkImitator):  # Actions are clipped to the range of both runs' data.
        weights["chunks.low"] = weights["chunks.low"].minimum(policy.chunks.low)
        weights["chunks.high"] = weights["chunks.high"].maximum(policy.chunks.high)
    policy.load_state_dict(weights, strict=False)
    policy.instructions.fit(old.instructions)
