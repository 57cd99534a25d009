"""DTensors in a checkpoint. Each rank writes its own shard, and reads back the pieces it needs.

`torch.distributed.checkpoint` says where a shard lies, and plans which saved shards overlap a new
one. Its own files are not used, because they are pickled.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from deadreckon.errors import InputError
from deadreckon.run.tensor_files import TensorFile
from deadreckon.runtime.modules import is_sharded
from deadreckon.types import Record

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement

Saved = tuple[Record, TensorFile]  # What `describe` said of one rank's shard, and its file.


def describe(tensor: "DTensor") -> Record:
    """Where this rank's shard lies in the whole tensor."""
    [chunk] = tensor.__create_chunk_list__()
    return {
        "shape": list(tensor.shape),
        "stride": list(tensor.stride()),
        "offset": list(chunk.offsets),
        "mesh": _describe_mesh(tensor.device_mesh),
        "placements": [_describe_placement(each) for each in tensor.placements],
    }


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor. Any other tensor is all there."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def laid_out_like(like: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, as a shard if `like` is one. It may have been saved before the model was split."""
    if not is_sharded(like) or is_sharded(tensor) or like.shape != tensor.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def read(
    key: str,
    ours: Saved,
    everyones: Callable[[], Sequence[Saved]],
    meshes: Iterable["DeviceMesh"],
    into: torch.Tensor | None,
) -> torch.Tensor:
    """A saved DTensor on the matching one of `meshes`. With no such mesh it comes back whole."""
    layout, file = ours
    shape, dtype = torch.Size(layout["shape"]), file.stored[key].dtype
    if (mesh := _matching(layout["mesh"], meshes)) is None:
        return _assemble(key, everyones(), torch.empty(shape, dtype=dtype), [0] * len(shape))
    from torch.distributed import tensor as dtensor

    placements = [_placement(*each) for each in layout["placements"]]
    if _describe_mesh(mesh) == layout["mesh"]:
        shard = file.read(key, None if into is None else local(into))
        stride = tuple(layout["stride"])
        return dtensor.DTensor.from_local(shard, mesh, placements, shape=shape, stride=stride)
    if into is None or not is_sharded(into) or (into.shape, into.dtype) != (shape, dtype):
        into = dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)
    _assemble(key, everyones(), local(into), describe(into)["offset"])
    return into


def _assemble(
    key: str, saved: Sequence[Saved], piece: torch.Tensor, offset: list[int]
) -> torch.Tensor:
    """Fill the `piece` of the whole tensor that starts at `offset`, one saved shard at a time."""
    from torch.distributed.checkpoint import metadata, planner_helpers

    if any(kind == "partial" for kind, *_ in saved[0][0]["placements"]):
        raise InputError(f"{key} holds sums that its ranks have yet to add. Use as many as before.")
    # Replicas hold the same shard, so one of them will do.
    files = {
        torch.Size(layout["offset"]): file for layout, file in saved if all(file.stored[key].shape)
    }
    chunks = [
        metadata.ChunkStorageMetadata(start, torch.Size(file.stored[key].shape))
        for start, file in files.items()
    ]
    whole = metadata.TensorStorageMetadata(
        metadata.TensorProperties(piece.dtype), torch.Size(saved[0][0]["shape"]), chunks
    )
    wanted = metadata.ChunkStorageMetadata(torch.Size(offset), piece.shape)
    filled = 0
    for item in planner_helpers.create_read_items_for_chunk_list(key, whole, [wanted]):
        source = files[torch.Size(item.storage_index.offset or ())].read(key)
        target = piece[_box(item.dest_offsets, item.lengths)]
        filled += target.copy_(source[_box(item.storage_offsets, item.lengths)]).numel()
    if filled != piece.numel():
        raise InputError(f"The saved shards of {key} do not cover it. Use as many ranks as before.")
    return piece


def _box(starts: Sequence[int], lengths: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + length) for at, length in zip(starts, lengths, strict=True))


def _describe_mesh(mesh: "DeviceMesh") -> Record:
    return {"names": list(mesh.mesh_dim_names or [None] * mesh.ndim), "ranks": mesh.mesh.tolist()}


def _matching(saved: Record, meshes: Iterable["DeviceMesh"]) -> "DeviceMesh | None":
    """The very same mesh, or else one with the same axes over another number of ranks."""
    alike = [mesh for mesh in meshes if _describe_mesh(mesh)["names"] == saved["names"]]
    return max(alike, key=lambda mesh: _describe_mesh(mesh) == saved, default=None)


def _describe_placement(placement: "Placement") -> list[object]:
    from torch.distributed.tensor import placement_types as types

    if isinstance(placement, types._StridedShard):  # FSDP over an axis that is already split.
        return ["strided", placement.dim, placement.split_factor]
    if isinstance(placement, types.Shard):
        return ["shard", placement.dim]
    if isinstance(placement, types.Partial):
        return ["partial", placement.reduce_op]
    return ["replicate"]


def _placement(kind: str, *details: object) -> "Placement":
    from torch.distributed.tensor import placement_types as types

    makers: dict[str, Callable[..., Placement]] = {
        "shard": types.Shard,
        "strided": lambda dim, factor: types._StridedShard(dim, split_factor=factor),
        "partial": types.Partial,
        "replicate": types.Replicate,
    }
    return makers[kind](*details)
