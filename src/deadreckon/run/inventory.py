"""The layers, tensors and optimizers inside a run's parts, for what state dicts leave out."""

import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.optim import Optimizer

from deadreckon.errors import InexactResumeWarning
from deadreckon.run import shards
from deadreckon.runtime.modules import FROZEN_FOR_NOW, is_sharded, uncompiled, unwrap

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_PLAIN = int, float, str, type(None)
_MOST_ITEMS = 100  # An attribute with more items than this is data, and not a list of networks.


class Inventory:
    """Each object is listed under the first name that leads to it, such as "model.0.weight"."""

    def __init__(self, parts: Mapping[str, object]) -> None:
        self.layers: dict[str, nn.Module] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.buffers: dict[str, torch.Tensor | None] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self._seen: set[int] = set()
        self._saved_by_updater: set[int] = set()  # The parameters whose gradients it saves.
        for name in sorted(parts, key=lambda name: (not isinstance(parts[name], nn.Module), name)):
            self._visit(name, parts[name], whole=True)

    def gradients(self) -> dict[str, torch.Tensor]:
        return {name: t.grad for name, t in self._with_gradients().items() if t.grad is not None}

    def dense_gradients(self) -> dict[str, torch.Tensor]:
        return {name: each for name, each in self.gradients().items() if _is_dense(each)}

    def set_gradients(self, gradients: Mapping[str, torch.Tensor]) -> None:
        """In place where there is one already, since it may be a view of a flat buffer."""
        lost = dict(gradients)
        for name, tensor in self._with_gradients().items():
            if name not in lost:
                tensor.grad = None
            elif _form(lost[name]) == _form(tensor):
                saved, now = shards.laid_out_like(tensor, lost.pop(name)), tensor.grad
                if now is not None and _is_dense(now) and _is_dense(saved):
                    now.detach().copy_(saved)
                else:
                    tensor.grad = _strided_like(tensor, saved.to(tensor.device))
        if lost := {
            name: each for name, each in lost.items() if not self._is_saved_by_updater(name)
        }:
            message = f"the gradient of {min(lost)} has no tensor to go back to"
            warnings.warn(InexactResumeWarning(message), stacklevel=2)

    def meshes(self) -> list["DeviceMesh"]:
        return list({t.device_mesh: None for t in self.tensors.values() if is_sharded(t)})

    def add_groups(self, groups: Mapping[str, list[list[str]]]) -> None:
        """Give optimizers the groups that they lack. Their states bring the groups' settings."""
        for name in groups.keys() & self.optimizers.keys():
            optimizer = self.optimizers[name]
            for group in groups[name][len(optimizer.param_groups) :]:
                if self.tensors.keys() >= set(group):
                    optimizer.add_param_group({"params": [self.tensors[each] for each in group]})

    def lay_out_optimizers(self) -> None:
        """Fit the moments to parameters that were sharded or ordered otherwise when saved."""
        for optimizer in self.optimizers.values():
            # Fused kernels walk a parameter and its moments in step, whatever their strides say.
            fused = any(group.get("fused") for group in optimizer.param_groups)
            for parameter in _parameters(optimizer):
                for key, value in (state := optimizer.state.get(parameter, {})).items():
                    if isinstance(value, torch.Tensor) and value.ndim:
                        value = shards.laid_out_like(parameter, value)
                        state[key] = _strided_like(parameter, value) if fused else value

    def _is_saved_by_updater(self, name: str) -> bool:
        return id(self.tensors.get(name)) in self._saved_by_updater

    def _with_gradients(self) -> dict[str, torch.Tensor]:
        return {name: t for name, t in self.tensors.items() if id(t) not in self._saved_by_updater}

    def _visit(self, name: str, thing: object, whole: bool = False) -> None:
        if isinstance(thing, _PLAIN) or id(thing) in self._seen:
            return
        self._seen.add(id(thing))
        if isinstance(thing, torch.Tensor):
            if thing.is_leaf:
                self.tensors[name] = thing
        elif isinstance(thing, nn.Module):
            self._visit_module(name, unwrap(thing))
        elif isinstance(thing, Optimizer):
            self.optimizers[name] = thing
            for index, parameter in enumerate(_parameters(thing)):
                self._visit(f"{name}[{index}]", parameter)
        elif hasattr(type(thing), "load_state_dict"):
            if own := getattr(type(thing), "_parameters_with_gradients", None):
                self._saved_by_updater.update(map(id, own(thing)))
            for key, value in getattr(thing, "__dict__", {}).items():
                self._visit(f"{name}.{key}", value)
        elif isinstance(thing, dict | list | tuple) and (whole or len(thing) <= _MOST_ITEMS):
            for key, value in thing.items() if isinstance(thing, dict) else enumerate(thing):
                if isinstance(key, int | str) and not isinstance(value, _PLAIN):
                    self._visit(f"{name}[{key!r}]", value, whole)

    def _visit_module(self, name: str, module: nn.Module) -> None:
        for prefix, layer in module.named_modules(prefix=name):
            if "_orig_mod" not in layer._modules:
                self.layers[prefix := uncompiled(prefix)] = layer
                for key, parameter in layer._parameters.items():
                    self._visit(f"{prefix}.{key}", parameter)
                self.buffers |= {f"{prefix}.{key}": b for key, b in layer._buffers.items()}


class Changes:
    """How training has changed an inventory: its switches, shapes and parameter groups.

    The switches say which tensors train, and which layers are in training mode.

    Only what the run has changed is restored. So an edit to how the script builds them counts.
    """

    def __init__(self, inventory: Inventory) -> None:
        self._first, self._first_forms = _switches(inventory), _forms(inventory)
        self._touched: set[str] = set()
        self._first_groups = {n: len(each.param_groups) for n, each in inventory.optimizers.items()}

    def switches(self, inventory: Inventory) -> dict[str, bool]:
        """The present position of each switch that has ever been seen to move."""
        now = _switches(inventory)
        self._touched.update(name for name, on in now.items() if on != self._first.get(name, on))
        return {name: on for name, on in now.items() if name in self._touched}

    def set_switches(self, inventory: Inventory, switches: Mapping[str, bool]) -> None:
        # A later checkpoint may have been loaded first, and have moved others.
        later = {name: on for name, on in self._first.items() if name in self._touched}
        self._touched.update(switches)
        for name, on in {**later, **switches}.items():
            if name in inventory.layers:
                inventory.layers[name].training = on
            elif name in inventory.tensors and id(inventory.tensors[name]) not in FROZEN_FOR_NOW:
                inventory.tensors[name].requires_grad = on

    def added_groups(self, inventory: Inventory) -> dict[str, list[list[str]]]:
        """For each optimizer that has gained parameter groups, the names in each of its groups."""
        names = {id(tensor): name for name, tensor in inventory.tensors.items()}
        return {
            name: [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]
            for name, optimizer in inventory.optimizers.items()
            if len(optimizer.param_groups) > self._first_groups.get(name, math.inf)
        }

    def resized(self, inventory: Inventory) -> list[str]:
        """The tensors of another shape or type than at first, and the buffers that are new."""
        first, now = self._first_forms, _forms(inventory)
        known = (name for name in now if name in first or name in inventory.buffers)
        return [name for name in known if now[name] != first.get(name)]


def _switches(inventory: Inventory) -> dict[str, bool]:
    switches = {name: layer.training for name, layer in inventory.layers.items()}
    for name, tensor in inventory.tensors.items():
        switches[name] = tensor.requires_grad or id(tensor) in FROZEN_FOR_NOW
    return switches


def _form(tensor: torch.Tensor | None) -> tuple | None:
    return None if tensor is None or nn.parameter.is_lazy(tensor) else (tensor.shape, tensor.dtype)


def _forms(inventory: Inventory) -> dict[str, tuple | None]:
    return {name: _form(each) for name, each in (inventory.tensors | inventory.buffers).items()}


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided


def _strided_like(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """A gradient or a moment, ordered in memory as its parameter now is."""
    comparable = _is_dense(parameter) and _is_dense(tensor) and tensor.shape == parameter.shape
    if comparable and tensor.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)
    return tensor
