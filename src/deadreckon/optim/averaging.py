"""One model following another: exponential moving averages and target networks."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Generic, TypeVar, cast

import torch
from torch import nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from deadreckon.errors import InputError
from deadreckon.runtime.modules import (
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

# For each target of `soft_update`: the float32 averages behind its 16-bit tensors.
_WIDE: weakref.WeakKeyDictionary[nn.Module, dict[str, torch.Tensor]] = weakref.WeakKeyDictionary()


class EMA(Generic[M]):
    """An exponential moving average of a model's parameters and buffers.

    `model` is the averaged copy, in evaluation mode. 16-bit weights are averaged in float32,
    where small steps do not round to nothing. Integer buffers are copied. Spectral norm follows
    the averaged weight, with singular vectors of its own.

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
        if any(map(nn.parameter.is_lazy, inner.parameters())):
            raise InputError("The model has lazy layers. Call it once before making its EMA.")
        self.model = cast(M, duplicate(inner).requires_grad_(False).eval())
        _check_independent(self.model, inner)
        for name, layer in inner.named_modules(remove_duplicate=False):
            if name and isinstance(layer, share):
                self.model.set_submodule(uncompiled(name), layer)
        self.decay, self.start, self.every = decay, start, every
        self.calls = 0
        self._wide: dict[str, torch.Tensor] = {}
        self._pairing = _Pairing(self.model, inner)

    def update(self) -> None:
        """Move the average towards the source. Call it after each optimizer step."""
        self.calls += 1
        if self.calls % self.every == 0:
            self._pairing.blend(1.0 if self.calls <= self.start else 1 - self.decay, self._wide)

    def state_dict(self) -> StateDict:
        return {"model": weights_of(self.model), "wide": dict(self._wide), "calls": self.calls}

    def load_state_dict(self, state: StateDict) -> None:
        load_weights(self.model, state["model"], "The saved average is of another model")
        self._wide = {uncompiled(name): tensor for name, tensor in state["wide"].items()}
        self.calls = state["calls"]


def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Move `target`'s parameters and buffers a share `tau` of the way to `source`'s.

    A 16-bit target is averaged in float32 on the side, which no checkpoint sees. Use `EMA` for a
    16-bit target that must resume exactly.
    """
    if not 0 <= tau <= 1:
        raise InputError(f"tau runs from 0 to 1, not {tau}.")
    target = unwrap(target)
    _Pairing(target, unwrap(source)).blend(tau, _WIDE.setdefault(target, {}))


class _Pairing:
    """Where the matching tensors of two models live.

    Walking a module tree costs more than averaging a small model, so it is walked once. The
    slots are kept rather than the tensors, because modules may rebind their buffers.
    """

    def __init__(self, target: nn.Module, source: nn.Module) -> None:
        layers = list(target.named_modules())
        ours, theirs = dict(_slots(layers)), dict(_slots(source.named_modules()))
        tensors = [{name: home[key] for name, (home, key) in s.items()} for s in (ours, theirs)]
        check_fit(tensors[0], tensors[1], "The source differs in structure from the target")
        distinct = {id(tensor): name for name, tensor in tensors[0].items()}  # Tied ones move once.
        # Singular vectors may flip or turn, so their average says nothing about the average's.
        self._norms = [norm for _, layer in layers for norm in _spectral_norms(layer)]
        vectors = {id(vector) for _, both in self._norms for vector in both}
        self._vectors = [(ours[name], theirs[name]) for name in map(distinct.pop, vectors)]
        apart = [name for name in distinct.values() if ours[name][0] is not theirs[name][0]]
        self._pairs = [(name, *ours[name], *theirs[name]) for name in apart]
        self._fixed = {
            name
            for name, tensor in tensors[1].items()
            if not isinstance(tensor, nn.Parameter) and _cannot_be_averaged(tensor)
        }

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
                known = wide.setdefault(name, target).to(target.device, torch.float32)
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


def _slots(layers: Iterable[tuple[str, nn.Module]]) -> Iterator[tuple[str, _Slot]]:
    for prefix, module in layers:
        prefix = uncompiled(prefix)
        for home in (module._parameters, module._buffers):
            for key, tensor in home.items():
                if tensor is not None:
                    yield f"{prefix}.{key}" if prefix else key, (home, key)
