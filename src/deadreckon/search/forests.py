"""A batch of trees behind one interface: in NumPy and numba, or in tensors and Triton."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from deadreckon.arrays import host
from deadreckon.errors import InputError
from deadreckon.ops import select_action
from deadreckon.runtime.draws import Rng, TensorGenerator
from deadreckon.search import solver
from deadreckon.search import tree as kernels
from deadreckon.search.base import Found, Root, StepFunction
from deadreckon.search.device_tree import DeviceTree, device_of
from deadreckon.search.mlp import CompiledMLP
from deadreckon.search.reuse import Subtrees
from deadreckon.search.simulation import Store, checked, raise_for, simulate, wrong_shape
from deadreckon.search.tree import Rule, Tree

Table = Callable[[int, Any], np.ndarray]
"""From a number of simulations and a setting, to a value for each count of visits."""

NEEDS_THE_HOST = "solve and reuse need a tree on the host, and actions that are not sampled."
_NO_NOISE, _NO_SCHEDULE = np.zeros((0, 0), np.float32), np.zeros((0, 0), np.int32)


class OnHost:
    def __init__(
        self,
        root: Root,
        legal: ArrayLike | None,
        simulations: int,
        rng: Rng | None,
        solve: bool,
        reuse: Subtrees | None,
    ) -> None:
        shape = _root_shape(root, simulations)
        self.legal = np.ones(shape, bool) if legal is None else checked("legal", legal, shape, bool)
        if legal is not None and not self.legal.any(1).all():
            raise InputError(f"Root {self.legal.any(1).argmin()} has no legal action.")
        self._root, self._simulations, self._rng = root, simulations, rng
        self._solve, self._reuse = solve, reuse
        self.earlier = reuse._visits(self.legal.shape) if reuse else 0
        """The most visits that a reused subtree has had."""

    def draw(self, distribution: str, *parameters: float) -> np.ndarray:
        """A number for each edge of each root."""
        if self._rng is None:
            raise InputError("A search with noise needs rng, a NumPy Generator.")
        return getattr(self._rng, distribution)(*parameters, size=self.legal.shape)

    def table(self, make: Table, simulations: int, setting: float) -> np.ndarray:
        return make(simulations, setting)

    def plant(self, kind: int, weight: np.ndarray, *halving: Any) -> None:
        """`halving` is Gumbel's noise, schedule and least spread."""
        rule = Rule(kind, weight, _NO_NOISE, _NO_SCHEDULE)
        if halving:
            noise, schedule, spread = halving
            rule = Rule(kind, weight, noise.astype(np.float32), schedule, np.float32(spread))
        (batch, width), simulations = self.legal.shape, self._simulations
        size = 1 + simulations + min(self.earlier, 2 * simulations)
        # Where subtrees are grafted, some nodes stay unused.
        nodes = (np.zeros if self.earlier else np.empty)((batch, size), kernels.NODE)
        self._tree = Tree(nodes, np.empty((*nodes.shape, width), kernels.EDGE), rule)
        logits = checked("Root.prior_logits", self._root.prior_logits, self.legal.shape)
        value = checked("Root.value", self._root.value, (batch,))
        raise_for(kernels.plant(self._tree, logits, self.legal, value), "a root")

    def root_edges(self, field: str) -> np.ndarray:
        return self._tree.edges[:, 0][field]

    def grow(self, step: StepFunction | CompiledMLP) -> None:
        tree, root, solve, reuse = self._tree, self._root, self._solve, self._reuse
        if (solve or reuse) and (isinstance(step, CompiledMLP) or root.actions is not None):
            raise InputError(NEEDS_THE_HOST)
        self._plies = plies = np.zeros(tree.nodes.shape, np.int32) if solve else None
        if isinstance(step, CompiledMLP):
            step.simulate(tree, root)
            return
        states = Store("state", root.state, *tree.nodes.shape[::-1])
        if reuse:
            reuse._graft(tree, plies, states, self._simulations + 1)
        simulate(tree, root, step, states, self._simulations, plies)

    def most_visited(self, temperature: Any) -> Found:
        weights = self.root_edges("visits")
        policy = weights / np.float32(self._simulations)
        if self._plies is not None:
            weights = policy = solver.narrowed(policy, self._plies, self._tree)
        if not temperature:
            return self._found(weights.argmax(1), policy)
        return self._found(select_action(weights, temperature, self._rng)[0], policy)

    def survivor_of_halving(self) -> Found:
        logits, action = np.empty(self.legal.shape, np.float32), np.empty(len(self.legal), np.int64)
        kernels.finish_gumbel(self._tree, logits, action)
        logits += self.root_edges("logit")
        weights = np.exp(logits - logits.max(1, keepdims=True))
        policy = weights / weights.sum(1, keepdims=True)
        if self._plies is not None:
            policy = solver.narrowed(policy, self._plies, self._tree)
            action = np.where(policy[np.arange(len(action)), action] > 0, action, policy.argmax(1))
        return self._found(action, policy)

    def _found(self, action: np.ndarray, policy: np.ndarray) -> Found:
        if self._root.actions is not None:
            action = host(self._root.actions)[np.arange(len(action)), action]
        tree, visits = self._tree, self.root_edges("visits").astype(np.int64)
        value, q = tree.nodes[:, 0]["value"].copy(), self.root_edges("q").copy()
        return Found(action, policy.astype(np.float32, copy=False), visits, value, q, tree)


class OnDevice:
    """It never waits for the device, unless a NumPy generator's draws have to be uploaded."""

    earlier = 0

    def __init__(
        self, root: Root, legal: ArrayLike | None, simulations: int, rng: Rng | None
    ) -> None:
        shape, self._device = _root_shape(root, simulations), device_of(root)
        self.legal = torch.ones(shape, dtype=torch.bool, device=self._device)
        if legal is not None:
            self.legal = torch.as_tensor(legal, dtype=torch.bool, device=self._device)
        if self.legal.shape != shape:
            raise wrong_shape("legal", self.legal.shape, shape)
        self._root, self._simulations = root, simulations
        self._rng = TensorGenerator(self._device) if rng is None else rng

    def draw(self, distribution: str, *parameters: float) -> Tensor:
        drawn = getattr(self._rng, distribution)(*parameters, size=self.legal.shape)
        return torch.as_tensor(drawn, dtype=torch.float32, device=self._device)

    def table(self, make: Table, simulations: int, setting: float) -> Tensor:
        return _table(make, simulations, setting, self._device)

    def plant(self, kind: int, weight: Tensor, *halving: Any) -> None:
        rule = Rule(kind, weight, *[weight] * 3)  # The kernel needs tensors that PUCT never reads.
        if halving:
            noise, schedule, spread = halving
            rule = Rule(kind, weight, noise.float(), schedule, weight.new_full((), spread))
        self._tree = DeviceTree(len(self.legal), self._simulations, self.legal.shape[1], rule)
        self._tree.plant(self._root, self.legal)

    def root_edges(self, field: str) -> Tensor:
        return self._tree.root_edges(field)

    def grow(self, step: StepFunction | CompiledMLP) -> None:
        assert not isinstance(step, CompiledMLP)
        self._tree.grow(self._root, step)

    def most_visited(self, temperature: float | Tensor) -> Found:
        visits = score = self.root_edges("visits")
        if isinstance(temperature, Tensor) or temperature:
            # The Gumbel-max trick draws in proportion to visits ** (1 / temperature).
            score = visits.log() + temperature * self.draw("gumbel")
        return self._found(score.argmax(1), visits / self._simulations)

    def survivor_of_halving(self) -> Found:
        return self._found(*self._tree.finish_gumbel())

    def _found(self, action: Tensor, policy: Tensor) -> Found:
        tree, sampled = self._tree, self._root.actions
        if isinstance(sampled, Tensor):
            action = sampled[torch.arange(len(action), device=action.device), action]
        value = tree.root("value").masked_fill(tree.status != kernels.OK, torch.nan)
        visits, q = self.root_edges("visits").long(), self.root_edges("q").clone()
        return Found(action, policy, visits, value, q, tree)


def _root_shape(root: Root, simulations: int) -> tuple[int, int]:
    """The numbers of roots and of actions."""
    if not isinstance(simulations, int | np.integer) or simulations < 1:
        raise InputError(f"A search needs at least one simulation, not {simulations!r}.")
    shape = tuple(np.shape(root.prior_logits))
    if len(shape) != 2 or 0 in shape:
        raise InputError(f"Root.prior_logits has shape {shape}, and must be [roots, actions].")
    if root.actions is not None and tuple(root.actions.shape[:2]) != shape:
        raise InputError(f"Root.actions has shape {root.actions.shape}, and must start {shape}.")
    return shape


@functools.cache  # Without a limit: a graph goes on reading a table that it was captured with.
def _table(make: Table, simulations: int, setting: float, device: torch.device) -> Tensor:
    return torch.tensor(make(simulations, setting), device=device)
