"""A search that never returns to Python: MuZero's MLP model, run inside the compiled loop."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from deadreckon.arrays import host
from deadreckon.errors import InputError
from deadreckon.ops.support import EPSILON
from deadreckon.search import dense
from deadreckon.search.base import Root
from deadreckon.search.dense import LANES, ROWS, layer_norm, linear, softmax_mean
from deadreckon.search.simulation import checked, raise_for
from deadreckon.search.tree import (
    NOT_FINITE,
    OK,
    Tree,
    back_up,
    descend,
    entry,
    f32,
    inlined,
    kernel,
    open_node,
)

_BLOCK = 16  # Roots searched together: enough to reuse the weights, few enough to stay in cache.
_ROOTS_PER_THREAD = 32
_NO_LAYER = np.zeros((0, 0, LANES), np.float32)


@dataclass(frozen=True)
class CompiledMLP:
    """Stands in for a step function. Each search reads the layers' weights as they are then.

        next = norm(state + dynamics_out(relu(dynamics_in(state) + action(a))))
        reward, value, policy = each head on its third of relu(trunk(next))

    Rewards and values are logits over the `centres` of an `ops.Support`, `unbiased` or not.
    The last `outcomes` actions are chance's: it moves after each of the others, which pay, and only
    its move discounts. With a `prefix`, the reward head reads that LSTM and gives the sum of the
    rewards so far, which starts over every `horizon` steps.

    With a `baseline`, chance's move pays the afterstate's value less the discounted value of where
    it leads. That is 0 on average, and takes out the luck of which outcomes the search has seen.
    """

    action: nn.Embedding
    dynamics_in: nn.Linear
    dynamics_out: nn.Linear
    norm: nn.LayerNorm
    trunk: nn.Linear
    reward: nn.Linear
    value: nn.Linear
    policy: nn.Linear
    centres: torch.Tensor
    discount: float
    outcomes: int = 0
    prefix: nn.LSTMCell | None = None
    horizon: int = 1
    unbiased: bool = False
    baseline: bool = False

    def simulate(self, tree: Tree, root: Root) -> None:
        """Run every simulation, on as many threads as torch may use and the batch can feed."""
        batch, _, actions = tree.edges.shape
        self._check(actions)
        states = checked("Root.state", root.state, (batch, self.trunk.in_features))
        layers = (
            self.dynamics_in,
            self.dynamics_out,
            self.trunk,
            self.reward,
            self.value,
            self.policy,
        )
        arrays = [dense.pack(host(layer.weight), host(layer.bias)) for layer in layers]
        arrays.append(_NO_LAYER if self.prefix is None else _pack_gates(self.prefix))
        arrays += map(host, (self.action.weight, self.norm.weight, self.norm.bias, self.centres))
        variants = actions - self.outcomes, self.horizon, self.unbiased, self.baseline
        network = _Network._make([*arrays, f32(self.discount), *variants])

        def grow(thread: int) -> int:
            first, last = thread * batch // threads, (thread + 1) * batch // threads
            return _grow(tree, network, _Scratch.of(tree, network), states, first, last)

        threads = max(1, min(torch.get_num_threads(), batch // _ROOTS_PER_THREAD))
        if threads == 1:
            raise_for(grow(0), "a state below the root")
            return
        with ThreadPoolExecutor(threads) as pool:
            raise_for(max(pool.map(grow, range(threads))), "a state below the root")

    def _check(self, actions: int) -> None:
        """The kernel trusts these shapes."""
        (hidden, latent), head = self.dynamics_in.weight.shape, self.trunk.out_features // 3
        wanted = {
            "action": (actions, hidden),
            "dynamics_out": (latent, hidden),
            "norm": (latent,),
            "trunk": (3 * head, latent),
            "reward": (len(self.centres), head),
            "value": (len(self.centres), head),
            "policy": (actions, head),
        }
        if self.prefix and not self.prefix.input_size == self.prefix.hidden_size == head:
            raise InputError(f"The prefix must take and give {head} numbers, as the heads do.")
        for name, shape in wanted.items():
            weight = getattr(self, name).weight
            if weight.shape != shape or weight.dtype != torch.float32:
                found = f"{weight.dtype} {tuple(weight.shape)}"
                raise InputError(f"The {name} layer is {found}, and must be float32 {shape}.")


def _pack_gates(cell: nn.LSTMCell) -> np.ndarray:
    """An LSTM's gates as one layer, on its input and its last output side by side."""
    weight = np.hstack([host(cell.weight_ih), host(cell.weight_hh)])
    return dense.pack(weight, host(cell.bias_ih) + host(cell.bias_hh))


class _Network(NamedTuple):
    dynamics_in: np.ndarray  # The seven layers as `dense.pack` leaves them.
    dynamics_out: np.ndarray
    trunk: np.ndarray
    reward: np.ndarray
    value: np.ndarray
    policy: np.ndarray
    gates: np.ndarray  # Empty without a value prefix.
    action: np.ndarray  # [A, hidden]
    scale: np.ndarray
    shift: np.ndarray
    centres: np.ndarray
    discount: float
    decisions: int  # The actions from here on are chance's.
    horizon: int
    unbiased: bool
    baseline: bool


class _Scratch(NamedTuple):
    """What one thread writes to while it searches a block of roots."""

    layers: np.ndarray  # [3, rows, widest]: the outputs of layers.
    states: np.ndarray  # [nodes, roots, latent]
    carried: np.ndarray  # For a value prefix: each node's LSTM output and cell, rewards and steps.
    legal: np.ndarray  # [2, A]: for the agent, and for chance.

    @classmethod
    def of(cls, tree: Tree, net: _Network) -> "_Scratch":
        (_, nodes, actions), widest = tree.edges.shape, LANES * max(map(len, net[:7]))
        decides = np.arange(actions) < net.decisions
        return cls(
            np.zeros((3, _BLOCK + ROWS, widest), np.float32),
            np.empty((nodes, _BLOCK, len(net.scale)), np.float32),
            np.zeros((nodes, _BLOCK, net.gates.shape[1] + 1), np.float32),
            np.array([decides, ~decides]),
        )


@entry
def _grow(
    tree: Tree, net: _Network, scratch: _Scratch, roots: np.ndarray, first: int, last: int
) -> int:
    for start in range(first, last, _BLOCK):
        rows = min(_BLOCK, last - start)
        for r in range(rows):
            _copy(roots[start + r], scratch.states[0, r])
        for new in range(1, len(scratch.states)):
            if _simulate(tree, net, scratch, start, rows, new) != OK:
                return NOT_FINITE
    return OK


@inlined(inline="always")  # Before LLVM sees it, which would otherwise optimise it twice.
def _simulate(tree: Tree, net: _Network, scratch: _Scratch, start: int, rows: int, new: int) -> int:
    """Add node `new` to the trees of `rows` roots from `start`."""
    layers, states, carried, legal = scratch
    state, hidden, out = layers[0], layers[1], layers[2]
    for r in range(rows):
        descend(tree, start + r, new, out[0])
        _copy(states[tree.nodes[start + r, new].parent, r], state[r])

    linear(state, net.dynamics_in, hidden, rows)
    for r in range(rows):
        _add(net.action[tree.nodes[start + r, new].action], hidden[r])
        _relu(hidden[r], net.action.shape[1])
    linear(hidden, net.dynamics_out, out, rows)
    for r in range(rows):
        _add(states[tree.nodes[start + r, new].parent, r], out[r])
        layer_norm(out[r], net.scale, net.shift, state[r])
        _copy(state[r, : states.shape[2]], states[new, r])

    head = net.policy.shape[1] - 1
    linear(state, net.trunk, hidden, rows)
    for r in range(rows):
        _relu(hidden[r], 3 * head)
    if len(net.gates):
        for r in range(rows):
            _copy(hidden[r, :head], state[r])
            _copy(carried[tree.nodes[start + r, new].parent, r, :head], state[r, head:])
        linear(state, net.gates, out, rows)
        for r in range(rows):
            _lstm(out[r], carried[tree.nodes[start + r, new].parent, r], carried[new, r], head)
            _copy(carried[new, r, :head], hidden[r])
    linear(hidden, net.reward, out, rows)
    for r in range(rows):
        node = tree.nodes[start + r, new]
        node.reward = _scalar(out[r], net.centres, net.unbiased)
        if len(net.gates):
            node.reward = _carry(node.reward, carried[node.parent, r], carried[new, r], net.horizon)
    linear(hidden[:, head:], net.value, out, rows)
    linear(hidden[:, 2 * head :], net.policy, state, rows)

    for r in range(rows):
        node, value = tree.nodes[start + r, new], _scalar(out[r], net.centres, net.unbiased)
        chance = node.action < net.decisions < legal.shape[1]
        if node.action >= net.decisions:
            luck = net.discount * value - tree.nodes[start + r, node.parent].raw_value
            node.reward = -luck if net.baseline else f32(0)
        node.discount = f32(1) if chance else net.discount
        edges = tree.edges[start + r, new]
        if open_node(node, edges, state[r], legal[int(chance)], value, chance) != OK:
            return NOT_FINITE
        back_up(tree, start + r, new)
    return OK


@kernel
def _lstm(gates: np.ndarray, before: np.ndarray, after: np.ndarray, width: int) -> None:
    for i in range(width):
        keep, write = _sigmoid(gates[width + i]), _sigmoid(gates[i])
        cell = keep * before[width + i] + write * _tanh(gates[2 * width + i])
        after[i], after[width + i] = _sigmoid(gates[3 * width + i]) * _tanh(cell), cell


@kernel
def _carry(total: float, before: np.ndarray, after: np.ndarray, horizon: int) -> float:
    """The reward by which the sum has grown."""
    after[-2], after[-1] = total, before[-1] + 1
    if after[-1] >= horizon:
        after[:] = 0
    return total - before[-2]


@kernel
def _sigmoid(x: float) -> float:
    return f32(1) / (f32(1) + math.exp(-x))


@kernel
def _tanh(x: float) -> float:
    return f32(2) * _sigmoid(f32(2) * x) - f32(1)


@kernel
def _scalar(logits: np.ndarray, centres: np.ndarray, unbiased: bool) -> float:
    """`ops.Support.decode` of the softmax. NaN if any logit is not finite."""
    if not _finite(logits, len(centres)):
        return f32(np.nan)
    mean, slope = softmax_mean(logits, centres), 1 + 2 * EPSILON
    root = 2 * mean / (slope + math.sqrt(slope**2 + 4 * EPSILON * abs(mean)))
    return mean if unbiased else f32(root * (abs(root) + 2))


@kernel
def _finite(x: np.ndarray, count: int) -> bool:
    finite = True
    for i in range(count):
        finite &= abs(x[i]) < f32(np.inf)
    return finite


@kernel
def _relu(x: np.ndarray, count: int) -> None:
    for i in range(count):
        x[i] = f32(0) if x[i] < 0 else x[i]


@kernel
def _add(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(source)):
        target[i] += source[i]


@kernel
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(source)):
        target[i] = source[i]
