"""One model following another: exponential moving averages and target networks."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Generic, TypeVar, cast

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from deadreckon.errors import InputError
from deadreckon.runtime.modules import (
    WIDE,
    check_fit,
    duplicate,
    load_weights,
    uncompiled,
    unwrap,
    weights_of,
)
from deadreckon.types import StateDict

M = TypeVar("M", bound=nn.Module)

_HALF = (torch.bfloat16, torch.float16)
_Slot = tuple[dict, str]


class EMA(Generic[M]):
    """An exponential moving average of a model's parameters and buffers.

    `model` is the averaged copy, in evaluation mode. 16-bit weights are averaged in float32,
    where small steps do not round to nothing. Integer buffers are copied. Spectral norm follows
    the averaged weight, with singular vectors of its own. A lazy layer's average starts when the
    layer first runs, and a buffer's starts again when it is resized.

    Args:
        source: The model being trained, already on its device.
        decay: The share of the average that each update keeps.
        start: Until this many calls of `update`, copy instead of averaging.
        every: Update the average once in this many calls.
        share: Types of layer that the copy uses in common with the source, such as normalisers.
    """

    def __init__(
        self,
        source: M,
        decay: float = 0.995,
        *,
        start: int = 0,
        every: int = 1,
        share: tuple[type[nn.Module], ...] = (),
    ) -> None:
        if not 0 <= decay <= 1 or start < 0 or every < 1:
            raise InputError("An EMA needs a decay from 0 to 1, start >= 0 and every >= 1.")
        inner = unwrap(source)
        self.model = cast(M, _frozen_copy(inner))
        _check_independent(self.model, inner)
        for name, layer in inner.named_modules(remove_duplicate=False):
            if name and isinstance(layer, share):
                self.model.set_submodule(uncompiled(name), layer)
        self.decay, self.start, self.every = decay, start, every
        self.calls = 0
        self._wide: dict[str, torch.Tensor] = {}
        self._source, self._pairing = inner, _Pairing(self.model, inner)
        self._lazy = [name for name, pair in self._pairing.layers.items() if _is_lazy(pair[1])]

    def update(self) -> None:
        """Move the average towards the source. Call it after each optimizer step."""
        self.calls += 1
        if self._lazy:
            self._copy_lazy_layers()
        if self.calls % self.every == 0:
            if self._pairing.is_stale or self._pairing.has_resized():
                self._pairing = _Pairing(self.model, self._source)
            self._pairing.blend(1.0 if self.calls <= self.start else 1 - self.decay, self._wide)

    def state_dict(self) -> StateDict:
        state = {"model": weights_of(self.model), "wide": dict(self._wide), "calls": self.calls}
        return state | {"lazy": list(self._lazy)} if self._lazy else state

    def load_state_dict(self, state: StateDict) -> None:
        for name, saved in state["model"].items():  # Training may have resized a buffer.
            prefix, _, key = uncompiled(name).rpartition(".")
            ours, theirs = self._pairing.layers.get(prefix, (None, None))
            if ours is not None and theirs is not None and key in ours._buffers | theirs._buffers:
                old = ours._buffers.get(key)
                if not _is_lazy(ours) and _shape(old) != _shape(saved):
                    ours._buffers[key] = saved.to(getattr(old, "device", None), copy=True)
        load_weights(self.model, state["model"], "The saved average is of another model")
        self._lazy, self._pairing.is_stale = list(state.get("lazy", ())), True
        self._wide = {uncompiled(name): tensor for name, tensor in state["wide"].items()}
        self.calls = state["calls"]

    def _copy_lazy_layers(self) -> None:
        """The average of a lazy layer starts when the source's has first run."""
        layers = self._pairing.layers
        if ready := [name for name in self._lazy if not _is_lazy(layers[name][1])]:
            for ours, theirs in map(layers.__getitem__, ready):
                built = _frozen_copy(theirs)
                ours.__class__, ours.__dict__ = type(built), vars(built)
            self._lazy = [name for name in self._lazy if name not in ready]
            self._pairing = _Pairing(self.model, self._source)


def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Move `target`'s parameters and buffers a share `tau` of the way to `source`'s.

    A 16-bit target is averaged in float32 on the side, which a `Run` saves with the target.
    """
    if not 0 <= tau <= 1:
        raise InputError(f"tau runs from 0 to 1, not {tau}.")
    target = unwrap(target)
    _Pairing(target, unwrap(source)).blend(tau, WIDE.setdefault(target, {}))


class _Pairing:
    """Where the matching tensors of two models live.

    Walking a module tree costs more than averaging a small model, so it is walked once. The
    slots are kept rather than the tensors, because modules may rebind their buffers.
    """

    def __init__(self, target: nn.Module, source: nn.Module) -> None:
        layers, others = _layers(target), _layers(source)
        both = ((name, layer, others.get(name, layer)) for name, layer in layers.items())
        self.layers = {name: (a, b) for name, a, b in both if a is not b}
        self._buffers = [(a._buffers, b._buffers) for a, b in self.layers.values()]
        self.is_stale = False
        what = "The source differs in structure from the target"
        if self.has_resized():
            mine, other = (_tensors(_slots(each, "_parameters")) for each in (layers, others))
            check_fit(mine, other, what)
            for pair in self.layers.values():
                _copy_resized(*pair)
        ours, theirs = (_slots(each, "_parameters", "_buffers") for each in (layers, others))
        tensors = _tensors(ours), _tensors(theirs)
        check_fit(*tensors, what)
        distinct = {id(tensor): name for name, tensor in tensors[0].items()}  # Tied ones move once.
        # Singular vectors may flip or turn, so their average says nothing about the average's.
        self._norms = [norm for layer in layers.values() for norm in _spectral_norms(layer)]
        vectors = {id(vector) for _, both in self._norms for vector in both}
        self._vectors = [(ours[name], theirs[name]) for name in map(distinct.pop, vectors)]
        apart = [name for name in distinct.values() if ours[name][0] is not theirs[name][0]]
        built = [name for name in apart if not is_lazy(tensors[1][name])]
        self._pairs = [(name, *ours[name], *theirs[name]) for name in built]
        self._fixed = {
            name
            for name, tensor in tensors[1].items()
            if not (isinstance(tensor, nn.Parameter) or is_lazy(tensor))
            and _cannot_be_averaged(tensor)
        }

    def has_resized(self) -> bool:
        return any(theirs and _resized(ours, theirs) for ours, theirs in self._buffers)

    @torch.no_grad()
    def blend(self, tau: float, wide: dict[str, torch.Tensor]) -> None:
        targets, sources, narrow = [], [], []
        for name, our_home, our_key, their_home, their_key in self._pairs:
            target, source = our_home[our_key], their_home[their_key]
            dtype = target.dtype
            if tau == 1 or not (dtype.is_floating_point or dtype.is_complex) or name in self._fixed:
                target.copy_(source)
                wide.pop(name, None)
                continue
            if dtype in _HALF:
                # Where the target no longer rounds from its average, someone has set it.
                known = wide.get(name, target).to(target.device, torch.float32)
                known = known if known.shape == target.shape else target.float()
                wide[name] = torch.where(known.to(dtype) == target, known, target)
                narrow.append((target, wide[name]))
                target, dtype = wide[name], torch.float32
            if source.dtype is not dtype or source.device != target.device:
                source = source.to(target)
            targets.append(target)
            sources.append(source)
        if targets:
            torch._foreach_lerp_(targets, sources, tau)
        for target, average in narrow:
            target.copy_(average)
        if tau == 1:
            for (our_home, our_key), (their_home, their_key) in self._vectors:
                our_home[our_key].copy_(their_home[their_key])
        elif tau:
            for iterate, _ in self._norms:
                iterate()


def _frozen_copy(module: nn.Module) -> nn.Module:
    twin = duplicate(module).eval()
    for parameter in twin.parameters():
        parameter.requires_grad = False  # A lazy one refuses `requires_grad_`.
    return twin


def _shape(buffer: torch.Tensor | None) -> torch.Size | None:
    return None if buffer is None or is_lazy(buffer) else buffer.shape


def _resized(ours: dict, theirs: dict) -> list[str]:
    """The buffers whose shapes differ, or that only one layer has set."""
    try:
        return [key for key, buffer in theirs.items() if buffer.shape != ours[key].shape]
    except (AttributeError, KeyError, RuntimeError):  # One is None, missing or lazy.
        return [key for key, buffer in theirs.items() if _shape(buffer) != _shape(ours.get(key))]


def _copy_resized(ours: nn.Module, theirs: nn.Module) -> None:
    if _is_lazy(theirs) or not (keys := _resized(ours._buffers, theirs._buffers)):
        return
    for key in keys:
        buffer, saved = theirs._buffers[key], key not in theirs._non_persistent_buffers_set
        ours.register_buffer(key, None if buffer is None else buffer.detach().clone(), saved)
    # A layer may keep the size of such a table in an attribute.
    vars(ours).update((key, value) for key, value in vars(theirs).items() if type(value) is int)


def _is_lazy(layer: nn.Module) -> bool:
    tensors = *layer._parameters.values(), *layer._buffers.values()
    return any(tensor is not None and is_lazy(tensor) for tensor in tensors)


def _cannot_be_averaged(buffer: torch.Tensor) -> bool:
    """An average of -inf with -inf is NaN, as in an attention mask, and sparse ones have none."""
    return buffer.layout != torch.strided or (not buffer.is_meta and bool(buffer.isinf().any()))


def _spectral_norms(layer: nn.Module) -> Iterator[tuple[Callable[[], object], list[object]]]:
    """For each of torch's two kinds: a call that does its power iteration, and its two vectors."""
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm):
            vectors: list[object] = [getattr(layer, f"{hook.name}_{side}") for side in "uv"]
            yield partial(hook.compute_weight, layer, do_power_iteration=True), vectors
    if type(layer) is ParametrizationList:
        for step in layer:
            if isinstance(step, _SpectralNorm):
                yield partial(_while_training, step, layer), list(step.buffers())


def _while_training(step: nn.Module, chain: nn.Module) -> None:
    was, step.training = step.training, True
    chain()
    step.training = was


def _check_independent(average: nn.Module, source: nn.Module) -> None:
    """A function is not copied, so a `forward` that closes over a layer still calls the source."""
    theirs = set(map(id, source.modules()))
    for name, layer in average.named_modules():
        if inspect.isfunction(forward := vars(layer).get("forward")):
            used = [*inspect.getclosurevars(forward).nonlocals.values(), inspect.unwrap(forward)]
            if any(id(getattr(value, "__self__", value)) in theirs for value in used):
                raise InputError(
                    f"The forward of {name or 'the model'} was replaced by a function that calls "
                    "the live weights, so its average would too. Make the EMA before replacing it."
                )


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    """A compiled layer's name leads to the layer inside, which comes later."""
    return {uncompiled(name): layer for name, layer in model.named_modules()}


def _slots(layers: dict[str, nn.Module], *kinds: str) -> dict[str, _Slot]:
    return {
        f"{prefix}.{key}" if prefix else key: (home, key)
        for prefix, layer in layers.items()
        for home in map(vars(layer).__getitem__, kinds)
        for key, tensor in home.items()
        if tensor is not None
    }


def _tensors(slots: dict[str, _Slot]) -> dict[str, torch.Tensor]:
    return {name: home[key] for name, (home, key) in slots.items()}
