"""State as a JSON tree and a table of tensors, with no pickle in either direction.

Plain JSON values stand for themselves. Everything else is an object whose "$" names its type.
"""

import base64
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from deadreckon import files
from deadreckon.errors import InputError, blaming
from deadreckon.types import Json, Record

_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_SEQUENCES["size"] = torch.Size
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}


class Sealed(dict[str, np.ndarray]):
    """Arrays that will never change again, so that a checkpoint writes them only once.

    Return the same object from every `state_dict`: it remembers its file, so that later
    checkpoints can link to it.
    """

    record: list[str | int] | None = None  # Its file's SHA-256, and the two sums that can mend it.


@dataclass
class Encoded:
    """A value taken apart. `tree` refers to `tensors` by name, and to `sealed` by position."""

    tree: Json = None
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    sealed: list[Sealed] = field(default_factory=list)


def encode(value: object, name: str) -> Encoded:
    """Take `value` apart, or raise an error with the path, from `name`, of what cannot be."""
    encoder = _Encoder()
    try:
        encoder.result.tree = encoder.visit(value, name)
    except RecursionError:
        raise InputError(f"Cannot save {name}: it contains itself.") from None
    files.check_depth(encoder.result.tree, name, files.DEPTH - 10)  # A manifest adds a few levels.
    return encoder.result


def decode(encoded: Encoded, source: object = "The state") -> Any:
    """Put a value back together. Tensors are on the CPU, and tied ones are one object."""

    def visit(node: Any) -> Any:
        if isinstance(node, list):
            return [visit(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$" not in node:
            return {key: visit(item) for key, item in node.items()}
        tag, body = node["$"], node["value"]
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](visit(body))
        if tag in _MAPPINGS:
            mapping = _MAPPINGS[tag](dict(visit(body)))
            if "metadata" in node:
                mapping._metadata = visit(node["metadata"])
            return mapping
        readers: dict[str, Callable[[], object]] = {
            "float": lambda: float(body),
            "complex": lambda: complex(body),
            "bytes": lambda: base64.b64decode(body),
            "path": lambda: Path(body),
            "device": lambda: torch.device(body),
            "dtype": lambda: _torch_dtype(body),
            "deque": lambda: deque(visit(body), node["limit"]),
            "tensor": lambda: encoded.tensors[body],
            "complex-tensor": lambda: torch.view_as_complex(encoded.tensors[body]),
            "array": lambda: encoded.tensors[body].numpy(),
            "raw-array": lambda: (
                np.frombuffer(visit(body), node["dtype"]).reshape(node["shape"]).copy()
            ),
            "scalar": lambda: np.frombuffer(visit(body), node["dtype"])[0],
            "sealed": lambda: encoded.sealed[body],
        }
        return readers[tag]()

    with blaming(source):
        return visit(encoded.tree)


def _torch_dtype(name: str) -> torch.dtype:
    return {str(v): v for v in vars(torch).values() if isinstance(v, torch.dtype)}[name]


def _tagged(tag: str, value: object, **more: object) -> Record:
    return {"$": tag, "value": value, **more}


class _Encoder:
    def __init__(self) -> None:
        self.result = Encoded()
        # Each view is kept beside its name, so that no later tensor can reuse its address.
        self._views: dict[tuple[object, ...], tuple[str, torch.Tensor]] = {}
        self._storages: set[int] = set()

    def visit(self, value: Any, path: str) -> Json:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else _tagged("float", repr(value))
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            if value.is_complex():
                pairs = torch.view_as_real(value.resolve_conj())
                return _tagged("complex-tensor", self._store(pairs, path))
            return _tagged("tensor", self._store(value, path))
        if isinstance(value, np.str_):
            return str(value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OVT":
            return self._numpy(value, path)
        if isinstance(value, Sealed):
            self.result.sealed.append(value)
            return _tagged("sealed", len(self.result.sealed) - 1)
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if kind in (list, deque) or kind in _TAGS:
            items = [self.visit(item, f"{path}[{index}]") for index, item in enumerate(value)]
            if kind is deque:
                return _tagged("deque", items, limit=value.maxlen)
            return items if kind is list else _tagged(_TAGS[kind], items)
        if kind is bytes:
            return _tagged("bytes", base64.b64encode(value).decode())
        if kind in (complex, torch.device, torch.dtype):
            return _tagged(kind.__name__, str(value))
        if isinstance(value, PurePath):
            return _tagged("path", str(value))
        raise InputError(
            f"Cannot save {path}, of type {kind.__qualname__}. State is made of numbers, text, "
            "dense tensors, NumPy arrays without objects, and lists, tuples, sets and dicts."
        )

    def _mapping(self, value: Mapping, path: str) -> Json:
        tag = _TAGS.get(type(value), "dict")
        if tag == "dict" and "$" not in value and all(type(key) is str for key in value):
            return {key: self.visit(item, f"{path}.{key}") for key, item in value.items()}
        pairs = [
            [self.visit(key, f"a key of {path}"), self.visit(item, f"{path}.{key}")]
            for key, item in value.items()
        ]
        # A module's state dict carries the version of each layer in an attribute.
        if tag == "ordered" and (metadata := getattr(value, "_metadata", None)) is not None:
            return _tagged(tag, pairs, metadata=self.visit(dict(metadata), path))
        return _tagged(tag, pairs)

    def _numpy(self, value: np.ndarray | np.generic, path: str) -> Json:
        dtype = value.dtype
        if isinstance(value, np.generic):
            return _tagged("scalar", self.visit(value.tobytes(), path), dtype=dtype.str)
        if dtype.kind in "biuf" and dtype.isnative and dtype.itemsize <= 8:
            return _tagged("array", self._store(torch.from_numpy(value.copy("C")), path))
        raw = self.visit(value.tobytes(), path)
        return _tagged("raw-array", raw, dtype=dtype.str, shape=list(value.shape))

    def _store(self, tensor: torch.Tensor, path: str) -> str:
        """Add a tensor to the table, once however many names it has, and return its key."""
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if view in self._views:
            return self._views[view][0]
        key = path.partition(".")[2] or path
        key = key.encode(errors="replace").decode()
        while key in self.result.tensors or key == "__metadata__":
            key += "'"
        stored = tensor.detach().cpu().resolve_neg().contiguous()
        storage = stored.untyped_storage()
        # safetensors refuses tensors that share memory.
        if storage.data_ptr() in self._storages or storage.nbytes() != stored.nbytes:
            stored = stored.clone()
        self._storages.add(stored.untyped_storage().data_ptr())
        self._views[view] = key, tensor
        self.result.tensors[key] = stored
        return key
