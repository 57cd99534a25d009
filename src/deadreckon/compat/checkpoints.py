"""The parts of a stored checkpoint, under today's names and in today's layout."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from deadreckon.compat.configs import ACTING, MUZERO
from deadreckon.runtime import nested
from deadreckon.types import Settings, StateDict

# For each agent: the part that had its weights, and how their names began there and begin now.
_WEIGHTS = {
    "sac": ("model", {"critics.": "policy.critics."}),
    "dqn": ("policy", {"values.": "policy.values."}),
    **dict.fromkeys(
        MUZERO,
        (
            "networks",
            {
                "model.": "policy.model.",
                "averaged.": "policy.averaged.",
                "project.": "projector.",
                "anticipate.": "predictor.",
                "encode.": "chance_encoder.",
            },
        ),
    ),
}


def to_schema_1(config: Settings, parts: StateDict) -> StateDict:
    agent = config["agent"]
    parts.pop("data", None)  # A digest, which the policy's spec has too.
    if agent in _WEIGHTS:
        name, starts = _WEIGHTS[agent]
        parts["model"] = {_renamed(key, starts): value for key, value in parts.pop(name).items()}
    if "carried" in parts:
        carry = parts.pop("carried")["memory"]
        is_one_frame = agent in ACTING and config["frame_stack"] == 1
        rng, carry = parts.pop("explore"), None if is_one_frame else carry
        parts["collector"] = {"carry": carry, "rng": rng, "sums": {}}
    if agent in ACTING:  # These draws are now torch's.
        parts.pop("learn" if agent in MUZERO else "symmetries", None)
        parts.get("priorities", {}).pop("rng", None)
    if agent == "dqn":
        _move_masks(parts["replay"]["ring"])
        if not config["prioritised"]:
            del parts["priorities"]
    if agent in ("dqn", *MUZERO) and not config["priority_exponent"]:
        parts.pop("priorities", None)
    if agent == "sac" and (ring := parts["replay"]["ring"]):  # It is worked out from the action.
        ring["chunks"] = [_Without(chunk, "notes/squashed") for chunk in ring["chunks"]]
    if agent == "ppo" and (rollout := parts["rollout"]):
        rollout["extras"] = rollout.pop("notes")
        rollout["observation"] = nested.take(rollout["extras"]["frames"], np.s_[:, :, -1])
        rollout["first"] = np.zeros_like(rollout["terminated"])
        rollout["first"][1:] = (rollout["terminated"] | rollout["truncated"])[:-1]
    return parts | {"driver": {"schema": 1, "metrics": {}}}


def _renamed(key: str, starts: Mapping[str, str]) -> str:
    start = next((start for start in starts if key.startswith(start)), None)
    return key if start is None else starts[start] + key.removeprefix(start)


def _move_masks(ring: StateDict | None) -> None:
    """A state's mask was stored with the step out of it, and is now with the step into it."""
    if ring is None:
        return
    chunks, old = ring["chunks"], "notes/illegal"
    lengths = ring.get("lengths") or [len(chunk["previous"]) for chunk in chunks]
    masks = np.zeros((sum(lengths), chunks[-1][old].shape[1]), bool)
    for chunk in filter(None, chunks):  # One that was damaged is empty.
        previous = chunk["previous"] - ring["first"]
        masks[previous[previous >= 0]] = chunk[old][previous >= 0]
    moved = np.split(masks, np.cumsum(lengths)[:-1])
    ring["chunks"] = [
        chunk and ChainMap({"notes/next_illegal": new}, _Without(chunk, old))  # type: ignore[arg-type]
        for chunk, new in zip(chunks, moved, strict=True)
    ]


class _Without(Mapping[str, np.ndarray]):
    """A chunk of replay less one column. The others are still read only when they are asked for."""

    def __init__(self, chunk: Mapping[str, Any], name: str) -> None:
        self._chunk, self._names = chunk, [each for each in chunk if each != name]

    def __getitem__(self, name: str) -> np.ndarray:
        return self._chunk[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
