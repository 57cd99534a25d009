"""What bc, diffusion-policy, act, lifelong and video-action stored while they were three stacks."""

import math
import re

import torch

from deadreckon.types import Record, Settings, StateDict

_VIDEO_HEAD = "cameras$|places|times|register_tokens|summarise|levels|present_in|frame_in|action_in"
_VIDEO_HEAD += "|blocks|norm|frame_out|action_out"
_RENAMED = {  # For each family, patterns for the start of a name within its network.
    "cloning": {
        r"encoder\.(?=cameras)": "",
        r"encoder\.(?=own)": "own.",
        r"head\.mixture\.": "head.",
    },
    "lifelong": {r"head\.mixture\.": "head."},
    "video-action": {
        f"(?={_VIDEO_HEAD})": "head.",
        r"encoder\.(?=cameras)": "",
        r"encoder\.(?=own)": "own.",
    },
}
_MOST_DRAWS = 2**40


def upgrade_spec(record: Record) -> Record:
    spec, config = dict(record["spec"]), record["config"]
    is_video, inputs = "videos" in config, dict(spec["inputs"])
    taught = spec.pop("tasks") if is_video else spec["instructions"]["known"]
    is_square = "method" in config and spec.get("square_cameras", spec.get("legacy_cameras", True))
    views = {
        name: [name, None] if is_square else [name]
        for name, (shape, dtype) in inputs.items()
        if dtype == "uint8" and len(shape) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) >= 16
    }
    added = {"acts": True, "names": {}, "renames": config["rename"], "fps": config.get("fps")}
    return added | spec | {"views": views, "angles": {}, "taught": taught}


def upgrade_weights(config: Settings, weights: StateDict) -> StateDict:
    """Those of a whole policy."""
    network = {key: value for key, value in weights.items() if key.startswith("network.")}
    gone = "network.", "action_normaliser.", "follows_state"
    kept = {key: value for key, value in weights.items() if not key.startswith(gone)}
    if "chunks.centre" in weights:
        steps, width = weights["chunks.centre"].shape
    elif "videos" in config:
        steps, width = config["chunk"], weights["action_normaliser.centre"].numel()
    else:  # One action, or with no shape, the logits of a choice.
        centre, logits = weights["action_normaliser.centre"], weights["network.head.layer.bias"]
        is_choice = not centre.ndim and centre == 0 and weights["action_normaliser.scale"] == 1
        steps, width = 1, len(logits) if is_choice else centre.numel()
    chunks = {f"chunks.{key}": value for key, value in chunks_of(weights, steps, width).items()}
    return chunks | kept | _renamed(config, network, "network.")


def chunks_of(weights: StateDict, steps: int, width: int) -> StateDict:
    """The buffers with which `Chunks` does what a policy's `action_normaliser` did."""
    centre, scale = (weights[f"action_normaliser.{name}"] for name in ("centre", "scale"))
    count = sum(key.startswith("normalisers.") for key in weights) // 2
    state = [weights[f"normalisers.{number}.centre"] for number in range(count)]
    follows = torch.zeros(sum(each.numel() for each in state), width)
    if (flags := weights.get("follows_state")) is not None and flags.any():
        anchor = [each.shape for each in state].index(centre.shape)
        start = sum(each.numel() for each in state[:anchor])
        follows[start : start + width], centre = flags.ravel().diag(), centre * (1 - flags)
    everywhere = torch.ones(steps, width)
    return {
        "follows": follows,
        "targets": torch.zeros_like(follows),
        "centre": centre.ravel() * everywhere,
        "scale": scale.ravel() * everywhere,
        "low": -math.inf * everywhere[0],
        "high": math.inf * everywhere[0],
        "reach": math.inf * everywhere,
    }


def upgrade_checkpoint(config: Settings, parts: StateDict) -> StateDict:
    if "method" in config:
        parts["policy"] = upgrade_weights(config, parts["policy"])
        parts["record"] = parts["record"] | {
            "best": _renamed(config, parts["record"]["best"] or {}) or None
        }
    else:
        if "videos" in config:
            parts["updater"] = _with_the_head_last(parts["updater"], parts["network"])
            parts["trained"] = {
                f"network.{key}": value for key, value in parts.pop("network").items()
            }
        parts["trained"] = _renamed(config, parts["trained"], "network.")
        parts["ema"] = parts["ema"] | {"model": _renamed(config, parts["ema"]["model"])}
    epoch, start = parts["batches"]["place"]
    place = 0, epoch * parts["batches"]["items"] + start
    return parts | {"batches": {"place": place, "items": _MOST_DRAWS}}


def _renamed(config: Settings, weights: StateDict, prefix: str = "") -> StateDict:
    family = (
        "lifelong" if "method" in config else "video-action" if "videos" in config else "cloning"
    )

    def renamed(key: str) -> str:
        for pattern, start in _RENAMED[family].items():
            if found := re.match(re.escape(prefix) + pattern, key):
                return prefix + start + key[found.end() :]
        return key

    return {renamed(key): value for key, value in weights.items()}


def _with_the_head_last(updater: StateDict, network: StateDict) -> StateDict:
    """An optimizer knows weights by their order. The head's bare ones came before the encoder."""
    head = {key: value for key, value in network.items() if re.match(_VIDEO_HEAD, key)}
    optimizer, state = updater["optimizer"], dict(updater["optimizer"]["state"])
    for decays, group in zip((True, False), optimizer["param_groups"], strict=False):
        keys = [
            key for key, each in head.items() if (each.ndim > 1 and "token" not in key) == decays
        ]
        numbers, bare = group["params"], sum("." not in key for key in keys)
        layers = len(numbers) - (len(keys) - bare)
        order = [*numbers[bare:layers], *numbers[:bare], *numbers[layers:]]
        for new, old in zip(numbers, order, strict=True):
            state.pop(new, None)
            state |= {new: optimizer["state"][old]} if old in optimizer["state"] else {}
    return updater | {"optimizer": optimizer | {"state": state}}
