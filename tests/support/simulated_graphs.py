"""A CUDA graph's behaviour on a CPU: the same operations on the same memory, and no Python."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from deadreckon.runtime import graphs, nested


def alias(leaf):
    return leaf.detach() if torch.is_tensor(leaf) else leaf


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.replays = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = nested.apply(alias, (args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if not (
            func.is_view or torch.Tag.inplace_view in func.tags or func.namespace == "profiler"
        ):
            self.kernels.append((func, *given, nested.leaves(nested.apply(alias, result))))
        return result

    def replay(self):
        self.replays += 1
        if self.replays == 1:  # Unlike a capture, recording has run everything once already.
            return
        for func, args, kwargs, outputs in self.kernels:
            if kwargs.get("device"):  # A dispatch does not see the stand-in's devices.
                kwargs["device"] = outputs[0].device
            for output, fresh in zip(outputs, nested.leaves(func(*args, **kwargs)), strict=True):
                if torch.is_tensor(output) and output.data_ptr() != fresh.data_ptr():
                    output.copy_(fresh)


def in_place_of_cuda(recordings):
    """Functions for `runtime.graphs`. The list gains each recording."""

    def record(work, device):
        with Recording() as recording:
            work()
        recordings.append(recording)
        return recording.replay

    return {"_record": record, "_on_side_stream": lambda device: contextlib.nullcontext()}


def simulate_graphs(monkeypatch):
    """Make `CUDAGraph` capture on any device. Returns a list that gains each recording."""
    monkeypatch.setattr(graphs, "_has_graphs", lambda device: True)
    for name, function in in_place_of_cuda(recordings := []).items():
        monkeypatch.setattr(graphs, name, function)
    return recordings
