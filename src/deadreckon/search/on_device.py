"""The two searches from tensors to tensors. They never wait, so a CUDA graph can hold one."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deadreckon.errors import InputError
from deadreckon.runtime.draws import TensorGenerator
from deadreckon.search import rules
from deadreckon.search.base import Root, StepFunction
from deadreckon.search.device_tree import DeviceRule, DeviceTree, check_status, device_of
from deadreckon.search.tree import GUMBEL, ILLEGAL, OK


class FoundOnDevice(NamedTuple):
    """`Found` in tensors. Where the model's output was wrong, `value` is NaN."""

    action: Tensor
    policy: Tensor
    visits: Tensor
    value: Tensor
    q: Tensor
    status: Tensor  # [B]: 0 where all was well.

    def check(self) -> None:
        """Wait for the search, and raise what `puct` and `gumbel` would have."""
        check_status(self.status)


@torch.no_grad()
def puct_on_device(
    root: Root,
    step: StepFunction,
    *,
    simulations: int = 50,
    legal: Tensor | None = None,
    noise: float = 0.0,
    concentration: float = 0.3,
    temperature: float | Tensor = 0.0,
    scaling: Literal["siblings", "min-max"] = "siblings",
    exploration: float = 1.25,
) -> FoundOnDevice:
    """`puct` for CUDA tensors. Noise comes from torch's generator for the device.

    A `temperature` that changes between the replays of a graph must be a tensor.
    """
    rules.check_puct(scaling, noise, concentration, exploration)
    if not (isinstance(temperature, Tensor) or temperature >= 0):
        raise InputError(f"The temperature must be 0 or more, not {temperature}.")
    mask = _mask(root, legal, simulations)
    weight = _table(rules.prior_weights, simulations, exploration, mask.device)
    rule = DeviceRule(rules.SCALINGS[scaling], weight, *[weight] * 3)
    tree, rng = _plant(root, mask, simulations, rule), TensorGenerator(mask.device)
    if noise:
        prior, draws = tree.root_edges("prior"), rng.gamma(concentration, mask.shape) * mask
        mixed = (1 - noise) * prior + noise * draws / draws.sum(1, keepdim=True)
        prior.copy_(mixed.masked_fill(~mask, ILLEGAL))
    tree.grow(root, step)
    visits = score = tree.root_edges("visits")
    if isinstance(temperature, Tensor) or temperature:
        # The Gumbel-max trick draws in proportion to visits ** (1 / temperature).
        score = visits.log() + temperature * rng.gumbel(size=mask.shape)
    return _found(tree, root, score.argmax(1), visits / simulations)


@torch.no_grad()
def gumbel_on_device(
    root: Root,
    step: StepFunction,
    *,
    simulations: int = 50,
    legal: Tensor | None = None,
    considered: int = 16,
    noise: float = 0.0,
    value_scale: float = 0.1,
    least_spread: float = 1e-8,
) -> FoundOnDevice:
    """`gumbel` for CUDA tensors. Noise comes from torch's generator for the device."""
    rules.check_gumbel(considered, noise, value_scale, least_spread)
    mask = _mask(root, legal, simulations)
    device, most = mask.device, min(considered, mask.shape[1])
    draws = torch.zeros(mask.shape, dtype=torch.float32, device=device)
    if noise:
        draws += noise * TensorGenerator(device).gumbel(size=mask.shape)
    entrants = mask.sum(1).clamp(1, most)
    rule = DeviceRule(
        GUMBEL,
        weight=_table(rules.q_weights, simulations, value_scale, device),
        noise=draws,
        schedule=_table(rules.halving, simulations, most, device).index_select(0, entrants - 1),
        least_spread=draws.new_full((), least_spread),
    )
    tree = _plant(root, mask, simulations, rule)
    tree.grow(root, step)
    return _found(tree, root, *tree.finish_gumbel())


@functools.cache  # Without a limit: a graph goes on reading a table that it was captured with.
def _table(
    make: Callable[..., np.ndarray], simulations: int, setting: float, device: torch.device
) -> Tensor:
    return torch.tensor(make(simulations, setting), device=device)


def _mask(root: Root, legal: Tensor | None, simulations: int) -> Tensor:
    shape, device = rules.root_shape(root, simulations), device_of(root)
    if legal is None:
        return torch.ones(shape, dtype=torch.bool, device=device)
    if tuple(legal.shape) != shape:
        raise InputError(f"legal has shape {tuple(legal.shape)}, and must have shape {shape}.")
    return torch.as_tensor(legal, dtype=torch.bool, device=device)


def _plant(root: Root, legal: Tensor, simulations: int, rule: DeviceRule) -> DeviceTree:
    tree = DeviceTree(len(legal), simulations, legal.shape[1], rule)
    tree.plant(root, legal)
    return tree


def _found(tree: DeviceTree, root: Root, action: Tensor, policy: Tensor) -> FoundOnDevice:
    if isinstance(root.actions, Tensor):
        action = root.actions[torch.arange(len(action), device=action.device), action]
    value = tree.root("value").masked_fill(tree.status != OK, torch.nan)
    visits, q = tree.root_edges("visits").long(), tree.root_edges("q").clone()
    return FoundOnDevice(action, policy, visits, value, q, tree.status)
