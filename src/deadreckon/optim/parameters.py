"""Which parameters train, and which of those decay."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from deadreckon.errors import InputError
from deadreckon.runtime.modules import FROZEN_FOR_NOW

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


class _Eager(torch.optim.Optimizer):
    """torch's own methods, without the wrappers that hide them from its compiler.

    Those import the compiler at their first call, which takes as long as importing torch.
    """

    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    zero_grad = inspect.unwrap(torch.optim.Optimizer.zero_grad)
    state_dict = inspect.unwrap(torch.optim.Optimizer.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Optimizer.load_state_dict)


class Adam(_Eager, torch.optim.Adam):
    step = torch.no_grad()(inspect.unwrap(torch.optim.Adam.step))


class AdamW(_Eager, torch.optim.AdamW):
    step = torch.no_grad()(inspect.unwrap(torch.optim.AdamW.step))


def adamw(
    model: nn.Module, lr: float = 3e-4, weight_decay: float = 0.01, **options: Any
) -> torch.optim.AdamW:
    """AdamW over a model's trainable parameters, decaying only its layers' matrices and kernels.

    Biases, norms, embeddings (also when tied to an output head) and bare parameters named like
    embeddings or tokens are not decayed. It is fused where the device allows. `options` go to
    `torch.optim.AdamW`.
    """
    if not isinstance(model, nn.Module):
        raise InputError("adamw takes the model, not its parameters, to see which are norms.")
    if not weight_decay >= 0:
        raise InputError(f"weight_decay must be 0 or more, not {weight_decay}.")
    spared = {
        id(parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        # A lazy layer's weight has no shape yet.
        if (parameter.ndim < 2 and not (nn.parameter.is_lazy(parameter) and name == "weight"))
        or isinstance(module, _EMBEDDINGS)
        or _is_norm(module)
        or any(word in name for word in ("bias", "emb", "token", "pos"))
    }
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise InputError(f"{type(model).__name__} has no trainable parameter to optimize.")
    groups = [
        {"params": [p for p in trainable if id(p) not in spared], "weight_decay": weight_decay},
        {"params": [p for p in trainable if id(p) in spared], "weight_decay": 0.0},
    ]
    if not options.keys() & {"fused", "foreach", "differentiable"}:
        options["fused"] = can_fuse(trainable)
    kind = torch.optim.AdamW if options.get("differentiable") else AdamW
    return kind([group for group in groups if group["params"]], lr=lr, **options)


def adam(parameters: Iterable[torch.Tensor], lr: float, **options: Any) -> torch.optim.Adam:
    """Fused where the device allows."""
    parameters = [*parameters]
    return Adam(parameters, lr, fused=can_fuse(parameters), **options)


def can_fuse(parameters: Iterable[torch.Tensor]) -> bool | None:
    """The `fused` of an optimizer: True where that works, and otherwise its default."""
    devices = "cpu", "cuda"
    return all(p.is_floating_point() and p.device.type in devices for p in parameters) or None


@contextlib.contextmanager
def frozen(
    *things: nn.Module | torch.Tensor | Iterable[nn.Module | torch.Tensor],
) -> Iterator[None]:
    """Give no gradient to these modules or parameters inside the block. Inputs still get one."""
    thawed = [parameter for parameter in _parameters(things) if parameter.requires_grad]
    try:
        FROZEN_FOR_NOW.update(map(id, thawed))
        for parameter in thawed:
            parameter.requires_grad = False
        yield
    finally:
        FROZEN_FOR_NOW.difference_update(map(id, thawed))
        for parameter in thawed:
            parameter.requires_grad = True


def _parameters(thing: object) -> Iterator[torch.Tensor]:
    if isinstance(thing, nn.Module):
        yield from thing.parameters()
    elif isinstance(thing, torch.Tensor):
        yield thing
    elif isinstance(thing, Iterable) and not isinstance(thing, str):
        for item in thing:
            yield from _parameters(item)
    else:
        raise InputError(f"Cannot freeze a {type(thing).__name__}: pass modules or parameters.")


def _is_norm(module: nn.Module) -> bool:
    """By name, which also finds the norms that other libraries define."""
    leaf = next(module.children(), None) is None
    return leaf and any("Norm" in kind.__name__ for kind in type(module).__mro__)
