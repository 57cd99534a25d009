"""State as a JSON tree and a table of tensors, with no pickle in either direction.

Plain JSON values stand for themselves. Everything else is an object whose "$" names its type.
Nothing is copied: the table holds views of the live tensors.
"""

import base64
import json
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import nn

from deadreckon import files
from deadreckon.errors import InputError, blaming
from deadreckon.run import shards
from deadreckon.run.tensor_files import CODES, TensorFile
from deadreckon.runtime.modules import is_sharded
from deadreckon.types import Json, Record

Home = Callable[[str], torch.device]
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_SEQUENCES["size"] = torch.Size
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_PLAIN = {type(None), bool, int, str}
_SPARSE = {  # For each layout, the methods that give the dense tensors behind it.
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys(
        [torch.sparse_csr, torch.sparse_bsr], ("crow_indices", "col_indices", "values")
    ),
    **dict.fromkeys(
        [torch.sparse_csc, torch.sparse_bsc], ("ccol_indices", "row_indices", "values")
    ),
}


class Sealed(dict[str, np.ndarray]):
    """Arrays that will never change again, so that a checkpoint writes them only once.

    Return the same object from every `state_dict`: it remembers its file, so that later
    checkpoints can link to it.
    """

    record: list | None = None  # Its entry in a manifest, which starts with its file's checksum.

    def tensors(self) -> dict[str, torch.Tensor]:
        return {key: torch.from_numpy(np.require(a, None, ["C", "W"])) for key, a in self.items()}


class SealedFile(Mapping[str, np.ndarray]):
    """How a `Sealed` comes back. Each array is read when it is asked for, and is not kept.

    It is empty if its file was damaged.
    """

    def __init__(self, file: TensorFile | None, record: list) -> None:
        self._file, self.record = file, record

    def __getitem__(self, key: str) -> np.ndarray:
        if self._file is None:
            raise KeyError(key)
        return self._file.read(key).numpy()

    def read_into(self, arrays: Mapping[str, np.ndarray]) -> None:
        for key, array in arrays.items():
            assert self._file is not None
            destination = torch.from_numpy(array)
            if self._file.read(key, destination) is not destination:
                raise ValueError(f"{key} is not {array.dtype} {array.shape}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.stored if self._file else ())

    def __len__(self) -> int:
        return len(self._file.stored) if self._file else 0


@dataclass
class Encoded:
    """A value taken apart. `tree` refers to `tensors` by name, and to `sealed` by position."""

    tree: Json = None
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    sealed: list[Sealed | SealedFile] = field(default_factory=list)
    weights: set[str] = field(default_factory=set)  # The tensors from some module's state dict.


def encode(value: object, name: str, values_only: bool = False) -> Encoded:
    """Take `value` apart, or raise an error with the path, from `name`, of what cannot be.

    With `values_only`, tensors are stored as any reader of safetensors expects them: expanded ones
    in full, and none with its `requires_grad`.
    """
    encoder = _Encoder(values_only)
    try:
        encoder.result.tree = encoder.visit(value, name)
    except RecursionError:
        raise InputError(f"Cannot save {name}: it contains itself.") from None
    # A manifest adds a few levels. Measuring is slow, and each container makes at most three.
    if 3 * encoder.deepest > files.DEPTH - 20:
        files.check_depth(encoder.result.tree, name, files.DEPTH - 10)
    return encoder.result


def decode(encoded: Encoded, source: object = "The state", home: Home | None = None) -> Any:
    """Put a value back together, around the table's own tensors. Tied ones are one object.

    With `home`, a tensor that was not on the CPU goes to the device that it names.
    """

    def tensor(node: Record) -> torch.Tensor:
        found = encoded.tensors[node["value"]]
        if home and "device" in node and found.device.type == "cpu" and not is_sharded(found):
            found = encoded.tensors[node["value"]] = found.to(home(node["device"]))
        return found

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
            "dtype": lambda: _named(torch.dtype, body),
            "deque": lambda: deque(visit(body), node["limit"]),
            "tensor": lambda: tensor(node),
            "complex-tensor": lambda: torch.view_as_complex(tensor(node)),
            "requires-grad": lambda: visit(body).requires_grad_(),
            "expanded": lambda: visit(body).expand(node["shape"]),
            "sparse": lambda: _sparse(visit(body), node),
            "uninitialized": nn.UninitializedParameter,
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


def address(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for two living tensors if they are the same view of the same memory."""
    tensor = shards.local(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _named(kind: type, name: str) -> Any:
    return {str(value): value for value in vars(torch).values() if isinstance(value, kind)}[name]


def _sparse(dense: list[torch.Tensor], node: Record) -> torch.Tensor:
    # Unchecked, an index from a damaged file could be written through, far out of bounds.
    options: Record = {"size": node["shape"], "check_invariants": True}
    if (layout := _named(torch.layout, node["layout"])) == torch.sparse_coo:
        return torch.sparse_coo_tensor(dense[0], dense[1], is_coalesced=node["merged"], **options)
    return torch.sparse_compressed_tensor(dense[0], dense[1], dense[2], layout=layout, **options)


def _tagged(tag: str, value: object, **more: object) -> Record:
    return {"$": tag, "value": value, **more}


def _refusal(path: str, what: str) -> InputError:
    return InputError(
        f"Cannot save {path}, {what}. State is made of numbers, text, tensors, NumPy arrays "
        "without objects, and lists, tuples, sets and dicts."
    )


class _Encoder:
    def __init__(self, values_only: bool) -> None:
        self.result, self._values_only = Encoded(), values_only
        self._keys: dict[tuple[object, ...], str] = {}  # By address.
        self._depth = self.deepest = 0

    def visit(self, value: Any, path: str) -> Json:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is float:
            return value if math.isfinite(value) else _tagged("float", repr(value))
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, np.str_):
            return str(value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OVT":
            return self._numpy(value, path)
        if isinstance(value, Sealed):
            self.result.sealed.append(value)
            return _tagged("sealed", len(self.result.sealed) - 1)
        if kind in (list, deque) or kind in _TAGS or isinstance(value, Mapping):
            self._depth += 1
            self.deepest = max(self.deepest, self._depth)
            node = (self._mapping if isinstance(value, Mapping) else self._sequence)(value, path)
            self._depth -= 1
            return node
        if kind is bytes:
            return _tagged("bytes", base64.b64encode(value).decode())
        if kind in (complex, torch.device, torch.dtype):
            return _tagged(kind.__name__, str(value))
        if isinstance(value, PurePath):
            return _tagged("path", str(value))
        raise _refusal(path, f"of type {kind.__qualname__}")

    def _sequence(self, value: list | tuple | deque | set | frozenset, path: str) -> Json:
        items = [
            item if type(item) in _PLAIN else self.visit(item, f"{path}[{index}]")
            for index, item in enumerate(value)
        ]
        if isinstance(value, deque):
            return _tagged("deque", items, limit=value.maxlen)
        if isinstance(value, set | frozenset):
            items.sort(key=json.dumps)  # A set of strings has another order in each process.
        return items if type(value) is list else _tagged(_TAGS[type(value)], items)

    def _mapping(self, value: Mapping, path: str) -> Json:
        tag = _TAGS.get(type(value), "dict")
        if tag == "dict" and "$" not in value and all(type(key) is str for key in value):
            return {key: self.visit(item, f"{path}.{key}") for key, item in value.items()}
        pairs: list[Any] = [
            [self.visit(key, f"a key of {path}"), self.visit(item, f"{path}.{key}")]
            for key, item in value.items()
        ]
        # A module's state dict carries the version of each layer in an attribute.
        if tag == "ordered" and (metadata := getattr(value, "_metadata", None)) is not None:
            nodes = (node for _, node in pairs if isinstance(node, dict))
            self.result.weights.update(n["value"] for n in nodes if n.get("$") == "tensor")
            return _tagged(tag, pairs, metadata=self.visit(dict(metadata), path))
        return _tagged(tag, pairs)

    def _tensor(self, tensor: torch.Tensor, path: str) -> Json:
        if nn.parameter.is_lazy(tensor):
            return _tagged("uninitialized", None)
        if tensor.requires_grad:
            node = self._tensor(tensor.detach(), path)
            return (
                _tagged("requires-grad", node) if tensor.is_leaf and not self._values_only else node
            )
        if tensor.is_meta:
            raise _refusal(path, "which is on the meta device and has no values")
        if tensor.layout in _SPARSE:
            dense = [getattr(tensor, method)() for method in _SPARSE[tensor.layout]]
            merged = tensor.is_sparse and tensor.is_coalesced()
            layout, shape = str(tensor.layout), list(tensor.shape)
            return _tagged(
                "sparse", self.visit(dense, path), layout=layout, shape=shape, merged=merged
            )
        wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if (
            tensor.layout != torch.strided
            or tensor.is_nested
            or (wrapper and not is_sharded(tensor))
        ):
            raise _refusal(path, f"a {type(tensor).__qualname__} with no plain array behind it")
        if not (self._values_only or tensor.is_contiguous()) and 0 in tensor.stride():
            once = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
            if once.shape != tensor.shape:
                return _tagged("expanded", self._tensor(once, path), shape=list(tensor.shape))
        is_away = tensor.device.type != "cpu" and not self._values_only
        place = {"device": str(tensor.device)} if is_away else {}
        if tensor.is_complex():
            pairs = torch.view_as_real(tensor.resolve_conj())
            return _tagged("complex-tensor", self._store(pairs, path), **place)
        return _tagged("tensor", self._store(tensor, path), **place)

    def _numpy(self, value: np.ndarray | np.generic, path: str) -> Json:
        dtype = value.dtype
        if isinstance(value, np.generic):
            return _tagged("scalar", self.visit(value.tobytes(), path), dtype=dtype.str)
        if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
            raise _refusal(path, "a masked array, whose mask would be lost")
        if dtype.kind in "biuf" and dtype.isnative and dtype.itemsize <= 8:
            viewable = all(step > 0 and step % dtype.itemsize == 0 for step in value.strides)
            viewable = viewable and value.flags.writeable and value.flags.aligned
            array = np.asarray(value) if viewable else np.array(value, order="C")
            return _tagged("array", self._store(torch.from_numpy(array), path))
        raw = self.visit(value.tobytes(), path)
        return _tagged("raw-array", raw, dtype=dtype.str, shape=list(value.shape))

    def _store(self, tensor: torch.Tensor, path: str) -> str:
        """Add a tensor to the table, once however many names it has, and return its key."""
        if tensor.dtype not in CODES:
            raise _refusal(path, f"whose type {tensor.dtype} has no place in a safetensors file")
        # A view of our own, which stays as it is if the owner's is given other memory.
        tensor = tensor.resolve_neg().detach()
        # A shard may be empty on this rank alone, and all ranks must choose the same keys.
        if (place := address(tensor)) in self._keys and tensor.numel() and not is_sharded(tensor):
            return self._keys[place]
        key = path.partition(".")[2] or path
        key = key.encode(errors="replace").decode()
        while key in self.result.tensors or key == "__metadata__":
            key += "'"
        self._keys[place], self.result.tensors[key] = key, tensor
        return key
