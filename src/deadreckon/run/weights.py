"""A model on its own, in one file: saving it, loading it, and importing torch's `.pt` files."""

import hashlib
import json
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

from deadreckon import files
from deadreckon.errors import InputError
from deadreckon.run import codec, script, tensor_files
from deadreckon.run.checkpoints import read_part
from deadreckon.run.config import plain_config
from deadreckon.run.folder import read_config
from deadreckon.run.memory import naming_lack_of_memory
from deadreckon.runtime.modules import is_sharded, load_weights, uncompiled, weights_of
from deadreckon.types import Record, StateDict

FORMAT = 1


@dataclass(frozen=True)
class SavedModel:
    weights: StateDict  # A state dict, on the CPU.
    config: Record | None
    extras: Any


def save_model(
    path: files.PathLike, model: nn.Module, *, config: object = None, extras: object = None
) -> None:
    """Write a model to one safetensors file, with its config and any `extras`, such as masks.

    If anything fails, an earlier file at `path` is untouched. So it is while a resumed run repeats
    the code between its finished loops, since the model then has later weights.
    """
    if script.is_repeating() and Path(path).exists():
        return
    weights = codec.encode(weights_of(model), "model", values_only=True)
    more = codec.encode({"extras": extras}, "saved", values_only=True)
    tensors = weights.tensors | {f"/{key}": value for key, value in more.tensors.items()}
    if any(map(is_sharded, tensors.values())):
        raise InputError(
            "This rank has only a shard of the model. Name the model in run.restore(): "
            "load_model(run.folder) then reads it whole from the newest checkpoint."
        )
    body = {
        "format": FORMAT,
        "config": None if config is None else plain_config(config),
        "weights": weights.tree,
        "extras": more.tree,
    }
    header = json.dumps({"checksum": _digest(body, tensors), **body})
    with files.replacing(path) as scratch, scratch.open("wb") as file:
        file.writelines(tensor_files.content(tensors, {"deadreckon": header}))


def load_model(
    path: files.PathLike, model: nn.Module | None = None, *, part: str = "model"
) -> SavedModel:
    """Read what `save_model` wrote, and put the weights into `model` if one is given.

    `path` may also be a run's folder. Then the weights are that `part` of its newest checkpoint.
    """
    if Path(path).is_dir():
        saved = SavedModel(read_part(Path(path), part), read_config(path), None)
        _fill(model, saved.weights, path)
        return saved
    header, tensors = _read_safetensors(path)
    if header is None:
        raise InputError(f"{path} was not written by save_model. Try import_weights.")
    try:
        body = json.loads(header)
        files.check_format(body["format"], FORMAT, path)
        intact = body.pop("checksum") == _digest(body, tensors)
        trees, config = (body["weights"], body["extras"]), body["config"]
    except (json.JSONDecodeError, LookupError, TypeError, RecursionError):
        intact = False
    if not intact:
        raise InputError(f"{path} is damaged: it fails its checksum.")
    more = {key[1:]: value for key, value in tensors.items() if key.startswith("/")}
    match [codec.decode(codec.Encoded(*p), path) for p in zip(trees, (tensors, more), strict=True)]:
        case [dict(weights), {"extras": extras}]:
            _fill(model, weights, path)
            return SavedModel(weights, config, extras)
    raise InputError(f"{path} was not written by save_model.")


def import_weights(path: files.PathLike, model: nn.Module | None = None) -> StateDict:
    """Read a state dict from a `.pt` or `.safetensors` file, without running any code in it.

    It may be bare or under a key such as "state_dict". The prefixes that DistributedDataParallel
    and torch.compile add are removed. The weights go into `model` if one is given.
    """
    found: Mapping[str, object]
    if Path(path).suffix == ".safetensors":
        header, found = _read_safetensors(path)
        found = found if header is None else load_model(path).weights
    else:
        found = _read_torch(path)
    weights = {uncompiled(key): value for key, value in found.items()}
    wanted = weights_of(model).keys() if model is not None else ()
    while weights and weights.keys() != wanted and all(k.startswith("module.") for k in weights):
        weights = {key.removeprefix("module."): value for key, value in weights.items()}
    _fill(model, weights, path)
    return weights


def _fill(model: nn.Module | None, weights: StateDict, path: files.PathLike) -> None:
    if model is not None:
        load_weights(model, weights, f"{path} does not fit the model")


def _digest(body: Record, tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(body).encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode())
        for block in tensor_files.bytes_of(tensor):
            digest.update(block)
    return digest.hexdigest()


def _read_safetensors(path: files.PathLike) -> tuple[str | None, StateDict]:
    try:
        with naming_lack_of_memory(f"reading {path}"), safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
            return (file.metadata() or {}).get("deadreckon"), tensors
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path} as safetensors: {error}.") from error


def _read_torch(path: files.PathLike) -> Mapping[str, object]:
    try:
        with naming_lack_of_memory(f"reading {path}"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:
        needs = re.search(r"GLOBAL ([\w.]+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and needs:
            raise InputError(
                f"Refusing {path}: loading it would run code ({needs[1]}). If you trust it, "
                "open it with torch yourself and save only model.state_dict()."
            ) from None
        reason = error.strerror if isinstance(error, OSError) else "it is damaged, or not torch's"
        raise InputError(f"Cannot read {path}: {reason}.") from error
    if isinstance(content, Mapping):
        inner = (content.get(key) for key in ("state_dict", "model_state_dict", "model"))
        content = next((item for item in inner if isinstance(item, Mapping)), content)
        if content and all(isinstance(k, str) and torch.is_tensor(v) for k, v in content.items()):
            return content
    held = f"the keys {list(content)[:8]}" if isinstance(content, Mapping) else "no dict"
    raise InputError(f"{path} has no state dict, bare or under 'state_dict'. It holds {held}.")
