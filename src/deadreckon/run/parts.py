"""The objects that join a checkpoint by name, and how each kind gives and takes its state."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from deadreckon.errors import MALFORMED, InputError
from deadreckon.run import codec, gpus, manifests, shards, tensor_files
from deadreckon.run.containers import Entries
from deadreckon.run.inventory import Changes, Inventory
from deadreckon.run.reading import OWN, Checkpoint
from deadreckon.runtime import modules
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.seeds import AnyGenerator, DrawsData, GlobalStreams, generator_state
from deadreckon.types import Record

GRADIENTS = "(gradients)"  # Like `OWN`, a part of a checkpoint that no user has named.
Fingerprints = dict[tuple[str, str], str]


class _Access(NamedTuple):
    get: Callable[[], object]
    set: Callable[..., object]


class Parts:
    """What was named in `restore`.

    A state dict leaves out how its values got there. So each save also takes notes on what has
    become of the objects that the script built, and a resume does the same to its own.
    """

    def __init__(self, named: Mapping[str, object]) -> None:
        self.named = named
        self._entries = {n: Entries(p) for n, p in named.items() if _is_container(p)}
        # The tensors that a resume may read into, so that a model is never in memory twice.
        self._destinations: dict[str, dict[str, torch.Tensor]] = {}
        for name, part in named.items():
            encoded = self.encode(name)  # What cannot be saved should fail now, not in an hour.
            manifests.as_text(encoded.tree, name)
            # Any other `load_state_dict` may count on being given a copy.
            in_place = name in self._entries or isinstance(part, torch.Tensor)
            keys = encoded.tensors if in_place else encoded.weights
            self._destinations[name] = {key: encoded.tensors[key] for key in keys}
        self._moved: dict[str, set[str]] = {name: set() for name in named}
        self._changes = Changes(inventory := Inventory(named))
        self.gpus = gpus.devices_of(inventory.tensors.values())
        self.loaders = {name: part for name, part in named.items() if isinstance(part, DataLoader)}
        generators = [part for _, part in sorted(named.items()) if isinstance(part, AnyGenerator)]
        for part in named.values():
            if isinstance(part, DrawsData):
                part.also_seed(generators)

    def unrepeatable(self, notes: Record) -> list[str]:
        """What no checkpoint of these parts can hold."""
        reasons = [
            f"the workers of {name!r} have random streams that no checkpoint holds (use dr.Cycle)"
            for name, loader in self.loaders.items()
            if loader.num_workers
        ]
        then = notes.get("gpus")
        if then and self.gpus and then != self.gpus:
            reasons.append(gpus.OTHER_GPUS.format(", ".join(then), ", ".join(self.gpus)))
        inventory = Inventory(self.named)
        if notes.get("unordered") or _adds_in_any_order(inventory):
            reasons.append(
                "some GPU kernels add in no fixed order (give the Run a seed, and leave "
                "cudnn.benchmark off)"
            )
        recurrent = (each for each in inventory.layers.values() if isinstance(each, nn.RNNBase))
        if any(each.dropout and next(each.parameters()).is_cuda for each in recurrent):
            reasons.append("cuDNN keeps the state of a recurrent layer's dropout to itself")
        return reasons

    @property
    def streams(self) -> list[str]:
        """The parts that merely looking at advances: generators, and iterators like `Batches`."""
        return [n for n, part in self.named.items() if isinstance(part, Iterator | AnyGenerator)]

    def encode(self, name: str) -> codec.Encoded:
        return codec.encode(access(name, self.named[name]).get(), name)

    def check_storable(self) -> None:
        for name in self.named:
            self.encode(name)

    def fingerprints(self) -> Fingerprints:
        """For each part and key of its state, a text that changes when the value does."""
        found, streams = {}, self.streams
        for name in (name for name in self.named if name not in streams):
            state = access(name, self.named[name]).get()
            for key, entry in state.items() if isinstance(state, Mapping) else [(None, state)]:
                found[name, repr(key)] = fingerprint(codec.encode(entry, name))
        return found

    def set_streams(self, states: Mapping[str, object]) -> None:
        """Take some of the `states` of a `RandomStates`. None is for a device not yet in use."""
        everywhere = GlobalStreams().state_dict()
        for name, state in states.items():
            if name in self.named:
                access(name, self.named[name]).set(copy.deepcopy(state))
            elif state is not None:
                everywhere[name.strip("()")] = state
        GlobalStreams().load_state_dict(everywhere)

    def note_switches(self) -> None:
        self._changes.switches(Inventory(self.named))

    def capture(self) -> tuple[dict[str, codec.Encoded], Record]:
        """Each part taken apart, and the notes that `load` needs beside them."""
        encoded = {name: self.encode(name) for name in self.named}
        for name, destinations in self._destinations.items():
            now = encoded[name].tensors
            for key, tensor in list(destinations.items()):
                if key not in now or codec.address(now[key]) != codec.address(tensor):
                    self._moved[name].add(key)
                    del destinations[key]
        inventory = Inventory(self.named)  # Only now, because FSDP reshards in `state_dict`.
        if gradients := inventory.gradients():
            encoded[GRADIENTS] = codec.encode(gradients, GRADIENTS)
        return encoded, {
            **({"gpus": self.gpus} if self.gpus else {}),
            **({"unordered": True} if _adds_in_any_order(inventory) else {}),
            "moved": {name: sorted(keys) for name, keys in self._moved.items() if keys},
            "rebound": {name: entries.rebound() for name, entries in self._entries.items()},
            "switches": self._changes.switches(inventory),
            "resized": self._changes.resized(inventory),
            "groups": self._changes.added_groups(inventory),
            "wide": {
                n: w for n, layer in inventory.layers.items() if (w := modules.WIDE.get(layer))
            },
        }

    def check(self, checkpoint: Checkpoint, notes: Record) -> None:
        """Raise unless the names and shapes fit. Nothing is changed."""
        saved = [name for name in checkpoint.states if name not in (OWN, GRADIENTS)]
        problems = [f"it has no part {name!r}" for name in self.named if name not in saved]
        problems += [
            f"its part {name!r} was not passed" for name in saved if name not in self.named
        ]
        if problems:
            raise InputError(
                f"The checkpoint does not match restore(): {'; '.join(problems)}. "
                "Pass the same parts as before, or use a new folder."
            )
        for name, part in self.named.items():
            if isinstance(part, torch.Tensor):
                modules.check_fit({name: part}, {name: checkpoint.outline(name)}, _misfit(name))
            elif isinstance(part, nn.Module) and isinstance(got := checkpoint.outline(name), dict):
                got = {modules.uncompiled(key): value for key, value in got.items()}
                resized = set(_resized(notes, name))
                have = {k: v for k, v in modules.weights_of(part).items() if k not in resized}
                got = {key: value for key, value in got.items() if key not in resized}
                modules.check_fit(have, got, _misfit(name), modules.self_sizing(part))

    def load(self, checkpoint: Checkpoint, notes: Record, names: Iterable[str]) -> None:
        """Put these parts' states back, one at a time. Format 1 has empty `notes`."""
        meshes = (inventory := Inventory(self.named)).meshes()
        inventory.add_groups(notes.get("groups", {}))
        # Modules come first, since an optimizer casts its state to its parameters' types.
        for name in sorted(names, key=lambda name: not isinstance(self.named[name], nn.Module)):
            part, destinations = self.named[name], self._destinations[name]
            self._moved[name].update(notes.get("moved", {}).get(name, ()))
            for key in self._moved[name]:
                destinations.pop(key, None)
            trusted = notes or isinstance(part, nn.Module | torch.Tensor)
            state = checkpoint.read(name, destinations if trusted else None, meshes)
            with _fitting(name):
                get, put = access(name, part)
                if meshes:
                    state = _sharded_like(get(), state)
                if name in self._entries:
                    rebound = notes["rebound"].get(name, []) if notes else None
                    self._entries[name].refill(state, rebound, "gpus" not in notes)
                    continue
                if isinstance(part, nn.Module):
                    _resize(part, {key: state.get(key) for key in _resized(notes, name)})
                put(state)
        Inventory(self.named).lay_out_optimizers()

    def load_beside_states(self, checkpoint: Checkpoint, notes: Record) -> None:
        """Put back what no state dict has: gradients, switches, and a target's float32 copy."""
        if not notes:
            return
        inventory = Inventory(self.named)
        self._changes.set_switches(inventory, notes["switches"])
        for name, layer in inventory.layers.items():
            if layer in modules.WIDE or name in notes.get("wide", ()):
                modules.WIDE[layer] = dict(notes.get("wide", {}).get(name, {}))
        gradients = {}
        if GRADIENTS in checkpoint.states:
            gradients = checkpoint.read(GRADIENTS, inventory.dense_gradients(), inventory.meshes())
        inventory.set_gradients(gradients)


class RandomStates:
    """The global random streams and those among the parts, as they are at one moment."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.states = {f"({name})": s for name, s in GlobalStreams().state_dict().items()}
        self.states |= {n: copy.deepcopy(access(n, parts.named[n]).get()) for n in parts.streams}

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        return {name: fingerprint(codec.encode(s, name)) for name, s in self.states.items()}

    def drawn(self) -> set[str]:
        """The names of those that have moved since."""
        now = RandomStates(self._parts).fingerprints
        return {name for name in now if now[name] != self.fingerprints.get(name)}

    def put_back(self) -> None:
        self._parts.set_streams({name: self.states.get(name) for name in self.drawn()})


def differing(a: Fingerprints, b: Fingerprints) -> set[tuple[str, str]]:
    return {entry for entry, _ in a.items() ^ b.items()}


def access(name: str, part: Any) -> _Access:
    if isinstance(part, nn.Module):
        # Without wrappers, so that a checkpoint outlives a change of world size or compiler.
        return _Access(
            lambda: modules.weights_of(part),
            lambda state: modules.load_weights(part, state, _misfit(name)),
        )
    if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
        return _Access(part.state_dict, part.load_state_dict)
    if isinstance(part, AnyGenerator):
        return _Access(*generator_state(part))
    if isinstance(part, torch.Tensor):
        return _Access(part.detach, lambda state: _copy(name, part, state))
    if isinstance(part, dict | list):
        return _Access(part.copy, NotImplemented)
    advice = "Keep plain values, such as a best score, in a dict."
    if isinstance(part, DataLoader):
        advice = "Wrap a loader in dr.Cycle, and take its batches with next()."
    raise InputError(
        f"Cannot checkpoint {name!r}, of type {type(part).__qualname__}. A part has state_dict "
        f"and load_state_dict, or is a random generator, a tensor, a dict or a list. {advice}"
    )


def fingerprint(encoded: codec.Encoded) -> str:
    tensors = (shards.local(tensor) for tensor in encoded.tensors.values())
    ordered = (tensor_files.in_memory_order(tensor, tensor.stride()) for tensor in tensors)
    tree = repr(encoded.tree).encode(errors="replace")
    return tensor_files.checksum(itertools.chain([tree], *map(tensor_files.bytes_of, ordered)))


@torch.no_grad()
def _copy(name: str, tensor: torch.Tensor, saved: torch.Tensor) -> None:
    modules.check_fit({name: tensor}, {name: saved}, _misfit(name))
    tensor.copy_(saved)


def _adds_in_any_order(inventory: Inventory) -> bool:
    is_fixed = torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
    return not is_fixed and any(tensor.is_cuda for tensor in inventory.tensors.values())


def _is_container(part: object) -> TypeGuard[dict | list]:
    return isinstance(part, dict | list) and not hasattr(part, "load_state_dict")


def _misfit(name: str) -> str:
    return f"The checkpoint does not fit part {name!r}"


@contextlib.contextmanager
def _fitting(name: str) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        if str(error).startswith(_misfit(name)):
            raise
        raise InputError(f"{_misfit(name)}: {error}") from error


def _resized(notes: Record, part: str) -> list[str]:
    names = notes.get("resized", ())
    return [name.removeprefix(f"{part}.") for name in names if name.startswith(f"{part}.")]


def _resize(module: nn.Module, saved: Mapping[str, torch.Tensor | None]) -> None:
    """Give parameters and buffers the shapes and types that training had given them."""
    if not saved:
        return
    layers = {modules.uncompiled(n): m for n, m in modules.unwrap(module).named_modules()}
    device = next((tensor.device for tensor in module.parameters()), "cpu")
    for name, tensor in saved.items():
        prefix, _, key = name.rpartition(".")
        if (layer := layers.get(prefix)) is None:
            continue  # Which loading goes on to report, if the checkpoint has it.
        old = getattr(layer, key, None)
        if key in layer._non_persistent_buffers_set or (old is not None and is_lazy(old)):
            continue  # A non-persistent buffer is not saved, and a lazy tensor sizes itself.
        if tensor is not None:
            tensor = tensor.to(device if old is None else old.device)
        if not isinstance(old, nn.Parameter):
            layer._buffers[key] = tensor
        elif tensor is not None:
            old.grad, old.data = None, tensor  # An optimizer may already hold the parameter.


def _sharded_like(current: object, saved: Nested) -> Nested:
    """`saved`, with its whole tensors cut into shards wherever `current` has shards."""
    if isinstance(current, torch.Tensor) and isinstance(saved, torch.Tensor):
        return shards.laid_out_like(current, saved)
    if isinstance(current, dict) and isinstance(saved, dict):
        for key in saved.keys() & current.keys():
            saved[key] = _sharded_like(current[key], saved[key])
    if isinstance(current, list) and isinstance(saved, list):
        saved[: len(current)] = map(_sharded_like, current, saved[:])
    return saved
