"""Two CUDA devices that compute on the CPU, and refuse what a GPU refuses.

A storage carries the number of its GPU. Its tensors say that they are there, do not become NumPy
arrays, and do not meet tensors or generators of another device. Each GPU has its own random stream,
and lacks the deterministic kernels that CUDA lacks. Graphs are those of `simulated_graphs`.

It cannot show a race, a fault in a kernel, or a wait for the device.
"""

import contextlib
import warnings
from unittest import mock

import torch
import torch._dynamo  # It must see the real torch.cuda when it is imported.
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from deadreckon.runtime import determinism, graphs, operations

from support import simulated_graphs

VARIABLE = "DEADRECKON_TEST_STAND_IN"
HOST, GPUS = -1, 2

# From the documentation of torch.use_deterministic_algorithms, by their names in ATen.
_UNORDERED = {
    *(f"{pool}_backward" for pool in ("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")),
    *(f"{pool}_backward" for pool in ("adaptive_max_pool2d", "avg_pool3d")),
    *(f"upsample_{mode}_backward" for mode in ("linear1d", "bicubic2d")),
    *(f"_upsample_{mode}_aa_backward" for mode in ("bilinear2d", "bicubic2d")),
    *("grid_sampler_2d_backward", "grid_sampler_3d_backward"),
    *("reflection_pad1d_backward", "reflection_pad3d_backward", "_ctc_loss_backward"),
    *("nll_loss2d_forward", "histc", "put_"),
}
_COPIES = {"copy_", "_foreach_copy_", "_to_copy", "set_", "lift_fresh", "is_same_size"}
_COPIES |= {"_has_compatible_shallow_copy_type"}
_INDEXED = {"index", "index_put", "index_put_", "_index_put_impl_"}
_FROM_DATA = {"tensor": 0, "as_tensor": 0, "asarray": 0, "new_tensor": 1}
_GENERATOR, _AUTOCAST = torch.Generator, torch.autocast
_GROUP = torch._C._group_tensors_by_device_and_dtype


def place_of(tensor):
    with torch._C.DisableTorchFunction():
        has_storage = tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor)
        return getattr(tensor.untyped_storage(), "gpu", HOST) if has_storage else HOST


def _put(tensor, place):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().gpu = place
    return tensor


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _named(device):
    """The place that a device stands for, or None for one such as meta."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return {"cpu": HOST, "cuda": device.index or 0}.get(device.type)


def _misplaced(operation, places):
    names = sorted({"cpu" if place == HOST else f"cuda:{place}" for place in places})
    return RuntimeError(f"Expected all tensors to be on the same device: {operation} has {names}")


class _Kernels(TorchDispatchMode):
    """Decides where each result lies. `target` is where the running call was told to put it."""

    def __init__(self):
        super().__init__()
        self._latest = HOST  # Of the last operation on more than single numbers.
        self.target, self.streams = None, [_GENERATOR() for _ in range(GPUS)]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            given = _tensors(args, kwargs)
            place = self._meeting_place(func, name, args, given)
            place = place if self.target is None else self.target
            self._latest = place if any(each.ndim for each in given) else self._latest
            if place == HOST:
                return func(*args, **kwargs)
            if name in _UNORDERED and (mode := torch.get_deterministic_debug_mode()):
                complaint = f"{name}_cuda does not have a deterministic implementation"
                if mode == 2:
                    raise RuntimeError(complaint)
                warnings.warn(complaint, stacklevel=1)
            draws = torch.Tag.nondeterministic_seeded in func.tags and not kwargs.get("generator")
            with self._drawing(place) if draws else contextlib.nullcontext():
                result = func(*args, **kwargs)
            old = {each.untyped_storage()._cdata for each in given}
            for each in _tensors(result):
                if each.untyped_storage()._cdata not in old:
                    _put(each, place)
            return result

    def _meeting_place(self, func, name, args, given):
        places = [*map(place_of, given)]
        if name in _INDEXED:  # Indices may be on the host, and so may one number to put.
            written = [place_of(value) for value in _tensors(args[2:]) if value.ndim]
            if {*places} - {HOST, places[0]} or {*written} - {places[0]}:
                raise _misplaced(func, places)
            return places[0]
        place = max(places, default=HOST)
        if torch._C._current_graph_task_id() >= 0:  # Autograd makes its own zeros on the host.
            if func._schema.is_mutable and place != HOST:
                _put(given[0], place)
            place = place if given else self._latest
        elif name not in _COPIES:
            shaped = {at for each, at in zip(given, places, strict=True) if each.ndim or at != HOST}
            if len(shaped) > 1:
                raise _misplaced(func, shaped)
        return place

    @contextlib.contextmanager
    def _drawing(self, place):
        self._exchange(place)
        try:
            yield
        finally:
            self._exchange(place)

    def _exchange(self, place):
        with torch._C._DisableTorchDispatch():
            pair = torch.default_generator, self.streams[place]
            for stream, state in zip(pair, [each.get_state() for each in pair][::-1], strict=True):
                stream.set_state(state)


class _Calls(TorchFunctionMode):
    """Answers where a tensor is, and turns each device that a call names into the CPU."""

    def __init__(self, kernels):
        super().__init__()
        self._kernels = kernels

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        first = place_of(args[0]) if args and isinstance(args[0], Tensor) else HOST
        if name == "__get__":
            if first == HOST:
                return func(*args)
            facts = {"device": torch.device("cuda", first), "is_cuda": True, "is_cpu": False}
            asked = getattr(func.__self__, "__name__", None)
            return facts[asked] if asked in facts else func(*args)
        if name in ("numpy", "__array__") and first != HOST:
            if not kwargs.get("force"):
                raise TypeError(f"can't convert cuda:{first} device type tensor to numpy")
            return func(*args, **kwargs).copy()
        if name in ("cpu", "cuda", "to") and isinstance(args[0], Tensor):
            return self._to(func, name, args, kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if name == "__deepcopy__":
            return _put(self._making(first, func, *args, **kwargs), first)

        place = first if name == "new_tensor" else None
        is_told = kwargs.get("device") is not None and name not in ("device", "_parse_to")
        if is_told and (place := _named(kwargs["device"])) is not None:
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        if stream := kwargs.get("generator"):
            wanted = max(map(place_of, _tensors(args)), default=HOST) if place is None else place
            if getattr(stream, "gpu", HOST) != wanted:
                raise RuntimeError(f"{name} was given a generator of another device")
        if place is not None and name in _FROM_DATA:
            if name == "as_tensor" and isinstance(args[0], Tensor):
                return self._moved(args[0], place, kwargs.get("dtype"))
            made = self._making(HOST, func, *args, **kwargs)
            return self._moved(made, place) if place != HOST or place_of(made) != HOST else made
        if place is not None:
            return _put(self._making(place, func, *args, **kwargs), place)
        # What a composite operation makes for itself lies with its inputs.
        places = {place_of(each) for each in _tensors(args, kwargs) if each.ndim}
        if len(places) == 1 and HOST not in places and name not in ("__getitem__", "__setitem__"):
            return self._making(*places, func, *args, **kwargs)
        return func(*args, **kwargs)

    def _to(self, func, name, args, kwargs):
        tensor, *rest = args
        if name != "to":
            return self._moved(tensor, HOST if name == "cpu" else _named([*rest, 0][0] or 0))
        copy = kwargs.pop("copy", False)
        if rest and isinstance(rest[0], Tensor):
            return self._moved(tensor, place_of(rest[0]), rest[0].dtype, copy)
        device, dtype, *_ = torch._C._nn._parse_to(*rest, **kwargs)
        if device is None or (place := _named(device)) is None:
            return func(*args, **kwargs, copy=copy)
        return self._moved(tensor, place, dtype, copy)

    def _moved(self, tensor, place, dtype=None, copy=False):
        copy = copy or place_of(tensor) != place
        return _put(self._making(place, tensor.to, dtype or tensor.dtype, copy=copy), place)

    def _making(self, place, func, /, *args, **kwargs):
        before, self._kernels.target = self._kernels.target, place
        try:
            return func(*args, **kwargs)
        finally:
            self._kernels.target = before


class _OnGpu(_GENERATOR):
    gpu = 0


class _Generators(type):
    def __call__(cls, device="cpu"):
        stream = _GENERATOR() if (place := _named(device)) == HOST else _OnGpu()
        if place != HOST:
            stream.gpu = place
        return stream

    def __instancecheck__(cls, instance):
        return isinstance(instance, _GENERATOR)


class _Autocast(_AUTOCAST):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__(device_type.replace("cuda", "cpu"), *args, **kwargs)


def _grouped(*arguments):
    """What torch's optimizers sort their tensors with. It asks C++ for the devices."""
    groups = _GROUP(*arguments)
    return {(_tensors(each)[0].device, dtype): each for (_, dtype), each in groups.items()}


@contextlib.contextmanager
def installed():
    kernels = _Kernels()
    streams, present = kernels.streams, {"is_available": lambda: True, "device_count": lambda: GPUS}
    cuda = {
        **dict.fromkeys(["init", "synchronize"], lambda *_: None),
        **dict.fromkeys(["is_initialized", "is_bf16_supported"], lambda **_: True),
        "current_device": lambda: 0,
        "device_of": lambda _: contextlib.nullcontext(),
        "is_current_stream_capturing": lambda: False,
        "get_device_name": lambda *_: "a stand-in",
        "get_device_properties": lambda *_: mock.Mock(total_memory=2**34, major=9),
        "default_generators": tuple(streams),
        "manual_seed_all": lambda seed: [each.manual_seed(seed) for each in streams],
        "get_rng_state_all": lambda: [each.get_state() for each in streams],
        "set_rng_state_all": lambda states: [*map(_GENERATOR.set_state, streams, states)],
    }
    accelerator = {
        "current_accelerator": lambda *_, **__: torch.device("cuda"),
        "current_stream": lambda *_: mock.Mock(is_capturing=lambda: False),
    }

    def seeing(method):  # Inside a dispatch, tensors have stopped saying where they are.
        def wrapped(*arguments):
            with _Calls(kernels), torch._C._EnableTorchFunction():
                return method(*arguments)

        return wrapped

    watching = {n: seeing(vars(operations.Operations)[n]) for n in ("_describe", "_obstacle_in")}
    with (
        mock.patch.multiple(operations.Operations, **watching),
        mock.patch.object(operations, "_INTERNAL_FILES", (*operations._INTERNAL_FILES, __file__)),
        mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", _grouped),
        determinism.keeping_kernels(),
        mock.patch.multiple(torch.cuda, **present, **cuda),
        mock.patch.multiple(torch.accelerator, **present, **accelerator),
        mock.patch.multiple(torch, Generator=_Generators("Generator", (), {}), autocast=_Autocast),
        mock.patch.multiple(graphs, **simulated_graphs.in_place_of_cuda([])),
        mock.patch("torch.utils.data._utils.pin_memory.pin_memory", lambda batch, *_: batch),
        kernels,
        _Calls(kernels),
    ):
        yield
