"""safetensors files, written and read a block at a time.

The safetensors library builds a whole file in memory to write it, and maps it to read it. Either
doubles the memory of a large model.
"""

import ctypes
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from deadreckon.errors import blaming

BLOCK_BYTES = 2**22

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
}
CODES = {getattr(torch, name): code for name, code in _CODES.items() if hasattr(torch, name)}
"""The types that a file can hold, and its names for them."""
_DTYPES = {code: dtype for dtype, code in CODES.items()}


def content(
    tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None
) -> Iterator[memoryview]:
    """The bytes of the file that holds `tensors`, in order."""
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    # The widest types come first, so that every tensor is aligned for readers that map the file.
    ordered, end = sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])), 0
    for key, tensor in ordered:
        span = end, (end := end + tensor.nbytes)
        header[key] = {"dtype": CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield memoryview(len(text).to_bytes(8, "little") + text)
    for _, tensor in ordered:
        yield from bytes_of(tensor)


def bytes_of(tensor: torch.Tensor) -> Iterator[memoryview]:
    """A tensor's elements in row-major order. Only a block is ever copied."""
    return (_memory(block.cpu().contiguous()) for block in _blocks(tensor))


def checksum(pieces: Iterable[bytes | memoryview]) -> str:
    """XXH3, which is several times as fast as a disk. SHA-256 is slower than one."""
    digest = xxhash.xxh3_128()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides that torch gives a new tensor."""
    return torch.empty(shape, device="meta").stride()


def in_memory_order(tensor: torch.Tensor, stride: Iterable[int]) -> torch.Tensor:
    """A view with the axes by falling `stride`, in which a dense tensor is contiguous."""
    return tensor.permute(_axes(stride))


class Stored(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int


class TensorFile:
    """A file's tensors, each read when it is asked for. Only the header is held.

    A tensor with an entry in `strides` was written `in_memory_order`.
    """

    def __init__(self, path: Path, strides: Mapping[str, list[int]] | None = None) -> None:
        self._path, self._strides = path, strides or {}
        self.stored: dict[str, Stored] = {}
        with path.open("rb") as file, blaming(path):
            size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, size)))
            header.pop("__metadata__", None)
            for key, entry in header.items():
                dtype, shape = _DTYPES[entry["dtype"]], tuple(entry["shape"])
                start = 8 + length + entry["data_offsets"][0]
                if not 0 < start <= size - math.prod(shape) * dtype.itemsize:
                    raise ValueError(f"{key} lies outside the file")
                if key in self._strides:
                    axes = _axes(self._strides[key])
                    shape = tuple(shape[axes.index(axis)] for axis in range(len(shape)))
                self.stored[key] = Stored(dtype, shape, start)

    def read(self, key: str, into: torch.Tensor | None = None) -> torch.Tensor:
        """The tensor, in the memory of `into` if that fits, or else with the strides it had."""
        dtype, shape, start = self.stored[key]
        stride = self._strides.get(key)
        if into is None or (into.dtype, into.shape) != (dtype, shape):
            # torch's own memory is aligned as it was before, and alignment can change rounding.
            steps = row_major(shape) if stride is None else stride
            into = torch.empty_strided(shape, steps, dtype=dtype, device="cpu")
        with self._path.open("rb") as file:
            file.seek(start)
            for block in _blocks(into if stride is None else in_memory_order(into, stride)):
                if block.is_cpu and block.is_contiguous():
                    file.readinto(_memory(block))
                else:
                    staged = torch.empty(block.shape, dtype=dtype, device="cpu")
                    file.readinto(_memory(staged))
                    block.copy_(staged)
        return into


class Staging:
    """Host memory for copies that a thread writes out while training changes the originals.

    It is kept from one save to the next, because faulting in new pages takes longer than the copy.
    """

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8)

    def copy(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Contiguous copies, which are valid until the next call."""
        sizes = [tensor.nbytes + -tensor.nbytes % 8 for tensor in tensors]
        if (needed := sum(sizes)) > len(self._memory):
            self._memory = torch.empty(0, dtype=torch.uint8)
            # NumPy asks for huge pages, which fault in faster. Spare pages are never touched.
            self._memory = torch.from_numpy(np.empty(needed + needed // 8, np.uint8))
        slots = self._memory[:needed].split(sizes)
        copies = []
        for slot, tensor in zip(slots, tensors, strict=True):
            copies.append(copy := slot[: tensor.nbytes].view(tensor.dtype).view(tensor.shape))
            if tensor.is_cpu and tensor.is_contiguous():
                ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)  # Twice as fast.
            else:
                copy.copy_(tensor)
        return copies


def _axes(stride: Iterable[int]) -> list[int]:
    return [axis for axis, _ in sorted(enumerate(stride), key=lambda pair: -pair[1])]


def _blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of at most `BLOCK_BYTES` that cover the tensor in row-major order."""
    if tensor.nbytes <= BLOCK_BYTES:
        if tensor.nbytes:
            yield tensor
    elif rows := BLOCK_BYTES * len(tensor) // tensor.nbytes:
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _blocks(row)


def _memory(contiguous: torch.Tensor) -> memoryview:
    # Not through `numpy()`, which would forbid the tensor's owner ever to resize it.
    memory = (ctypes.c_char * contiguous.nbytes).from_address(contiguous.data_ptr())
    vars(memory)["owner"] = contiguous  # Which keeps a temporary copy alive.
    return memoryview(memory)
