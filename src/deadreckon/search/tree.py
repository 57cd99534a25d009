"""The tree as arrays of records, and the compiled steps of one simulation.

Root b owns nodes[b] and edges[b]. Node 0 is the root, and simulation n adds node n. Nodes that
are reused from an earlier search come after those. Sizes are data, not types, so nothing compiles
again for a new batch size or number of actions.
"""

import contextlib
import functools
import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np

NODE = np.dtype(
    [
        ("value", "f4"),  # The mean of `raw_value` and the returns that passed through.
        ("raw_value", "f4"),
        ("reward", "f4"),  # Of the edge that leads here.
        ("discount", "f4"),
        ("visits", "i4"),
        ("parent", "u4"),  # Indices are unsigned, which spares a check for negative ones.
        ("action", "u4"),
        ("chance", "i4"),
        ("low", "f4"),  # At the root alone: the range of Q in the whole tree.
        ("high", "f4"),
    ],
    align=True,
)
EDGE = np.dtype(
    [
        ("prior", "f4"),  # ILLEGAL where the action may not be taken.
        ("logit", "f4"),  # Less the largest of its siblings.
        ("q", "f4"),
        ("visits", "i4"),
        ("child", "u4"),
    ],
    align=True,
)
ILLEGAL = -1.0
PUCT_SIBLINGS, PUCT_MIN_MAX, GUMBEL = range(3)
OK, NOT_FINITE, NO_LEGAL_ACTION, OUT_OF_RANGE = range(4)

f32: Any = np.float32
_INF, _TINY, LOWEST_LOGIT = f32(np.inf), f32(1e-8), f32(-1e30)
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def compiled(*, cache: bool = False, **options: Any) -> Any:
    """`numba.njit`. With `cache`, the machine code is kept on disk wherever numba may write."""
    options |= {"error_model": "numpy", "no_cfunc_wrapper": True}

    def compile_lazily(function: Any) -> Any:
        dispatcher = numba.njit(**options)(function)
        if cache:
            # numba watches the function's own file alone, and kernels call those of other files.
            function.__qualname__ += f"_{zlib.crc32(_SOURCES):08x}"
            with contextlib.suppress(RuntimeError):  # No folder can be written to.
                dispatcher.enable_caching()
        return dispatcher

    return compile_lazily


# Nothing here allocates, so reference counting, which would cost more than the search, is off.
# Python calls an `entry`, and only compiled code calls a `kernel`.
entry = compiled(cache=True, nogil=True, _nrt=False)
inlined = functools.partial(compiled, no_cpython_wrapper=True, forceinline=True, _nrt=False)
kernel = inlined()


class Rule(NamedTuple):
    """How to choose among a node's actions: in NumPy on the host, and in tensors on a device."""

    kind: int
    # By visit count. PUCT: of the prior. Gumbel: of Q, by the most visited edge.
    weight: Any
    noise: Any  # [B, A]: Gumbel noise at the root.
    schedule: Any  # [B, simulations]: Gumbel's root takes an action with this many visits.
    least_spread: Any = _TINY  # Gumbel scales Q as if siblings differed by at least this.


class Tree(NamedTuple):
    nodes: np.ndarray  # [B, simulations + 1] of NODE
    edges: np.ndarray  # [B, simulations + 1, A] of EDGE
    rule: Rule


@kernel
def open_node(
    node: Any, edges: Any, logits: np.ndarray, legal: np.ndarray, value: float, chance: bool
) -> int:
    """Fill in a new node and its edges, from the model's output."""
    largest, finite = -_INF, math.isfinite(value)
    for a in range(len(edges)):
        if legal[a]:
            finite &= logits[a] < _INF
            largest = max(largest, max(logits[a], LOWEST_LOGIT))
    total = f32(0)
    for a in range(len(edges)):
        edge = edges[a]
        edge.q, edge.visits, edge.child = 0, 0, 0
        if legal[a]:
            edge.logit = max(logits[a], LOWEST_LOGIT) - largest
            edge.prior = math.exp(edge.logit)
            total += edge.prior
        else:
            edge.logit, edge.prior = -_INF, ILLEGAL
    for a in range(len(edges)):
        if legal[a]:
            edges[a].prior /= total
    node.value, node.raw_value, node.visits, node.chance = value, value, 1, chance
    if not (finite and math.isfinite(node.reward) and math.isfinite(node.discount)):
        return NOT_FINITE
    return OK if total > 0 or node.discount == 0 else NO_LEGAL_ACTION


@kernel
def _choose_puct(node: Any, edges: Any, weight: float, low: float, high: float) -> int:
    """The largest Q, scaled from [low, high] to [0, 1], plus a bonus that visits wear down."""
    scale = f32(1) / max(high - low, _TINY)
    best, best_score = 0, -_INF
    for a in range(len(edges)):
        edge = edges[a]
        # Arithmetic in place of branches, which no processor could predict here.
        known = f32(edge.visits > 0)
        score = weight * edge.prior / f32(edge.visits + 1) + known * (edge.q - low) * scale
        score = score if edge.prior >= 0 else -_INF
        best += (a - best) * (score > best_score)
        best_score = max(best_score, score)
    return best


@kernel
def _choose_chance(edges: Any) -> int:
    """The outcome that is furthest behind its share of the visits."""
    best, best_score = 0, -_INF
    for a in range(len(edges)):
        score = edges[a].prior / f32(2 * edges[a].visits + 1)
        if score > best_score:
            best, best_score = a, score
    return best


@kernel
def completed_q(node: Any, edges: Any, rule: Rule, out: np.ndarray) -> None:
    """What Gumbel adds to the logits: scaled Q, with a mixed value for unvisited actions."""
    mass, weighted, most = f32(0), f32(0), 0
    for a in range(len(edges)):
        if edges[a].visits:
            prior = max(edges[a].prior, f32(1.2e-38))
            mass, weighted = mass + prior, weighted + prior * edges[a].q
            most = max(most, edges[a].visits)
    mixed = node.raw_value
    if most:
        mixed = (mixed + f32(node.visits - 1) * (weighted / mass)) / f32(node.visits)
    low, high = _INF, -_INF
    for a in range(len(edges)):
        out[a] = edges[a].q if edges[a].visits else mixed
        low, high = min(low, out[a]), max(high, out[a])
    scale = rule.weight[most] / max(high - low, rule.least_spread)
    for a in range(len(edges)):
        out[a] = (out[a] - low) * scale


@kernel
def best_considered(edges: Any, noise: np.ndarray, bonus: np.ndarray, visits: int) -> int:
    """Among the legal root actions with that many visits, the best by logit, noise and Q."""
    best, best_score = 0, -_INF
    for a in range(len(edges)):
        score = max(noise[a] + edges[a].logit + bonus[a], f32(-1e9))
        if score > best_score and edges[a].visits == visits and edges[a].prior >= 0:
            best, best_score = a, score
    return best


@kernel
def _choose_improved(node: Any, edges: Any, bonus: np.ndarray) -> int:
    """The action whose share of the visits lags most behind the improved policy."""
    largest, total = -_INF, f32(0)
    for a in range(len(edges)):
        bonus[a] += edges[a].logit
        largest = max(largest, bonus[a])
    for a in range(len(edges)):
        bonus[a] = math.exp(bonus[a] - largest)
        total += bonus[a]
    best, best_score = 0, -_INF
    for a in range(len(edges)):
        score = bonus[a] / total - f32(edges[a].visits) / f32(node.visits)
        if score > best_score and edges[a].prior >= 0:
            best, best_score = a, score
    return best


@kernel
def descend(tree: Tree, b: int, new: int, scratch: np.ndarray) -> None:
    """Walk down from root `b`, and record in node `new` which edge is to be evaluated."""
    nodes, rule, index = tree.nodes[b], tree.rule, 0
    while True:
        node, edges = nodes[index], tree.edges[b, index]
        if node.chance:
            action = _choose_chance(edges)
        elif rule.kind == GUMBEL:
            completed_q(node, edges, rule, scratch)
            if index == 0:
                action = best_considered(edges, rule.noise[b], scratch, rule.schedule[b, new - 1])
            else:
                action = _choose_improved(node, edges, scratch)
        else:
            low, high = nodes[0].low, nodes[0].high
            if rule.kind == PUCT_SIBLINGS:
                low = high = node.value
                for a in range(len(edges)):
                    if edges[a].visits:
                        low, high = min(low, edges[a].q), max(high, edges[a].q)
            action = _choose_puct(node, edges, rule.weight[node.visits], low, high)
        child = edges[action].child
        # Nothing lies beyond the end of an episode, so its last step is evaluated again.
        if child == 0 or nodes[child].discount == 0:
            nodes[new].parent, nodes[new].action = index, action
            return
        index = child


@kernel
def back_up(tree: Tree, b: int, new: int) -> None:
    """Attach node `new`, and carry its value to the root."""
    nodes, index = tree.nodes[b], new
    root, outcome = nodes[0], nodes[new].value
    before = tree.edges[b, nodes[new].parent, nodes[new].action]
    again, mean = before.visits, before.q
    while index:
        node = nodes[index]
        parent, edge = nodes[node.parent], tree.edges[b, node.parent, node.action]
        outcome = node.reward + node.discount * outcome
        parent.value = (parent.value * f32(parent.visits) + outcome) / f32(parent.visits + 1)
        parent.visits += 1
        edge.q, edge.child = node.reward + node.discount * node.value, index
        if again and index == new:  # An ending that is evaluated again may pay differently.
            edge.q = mean + (edge.q - mean) / f32(again + 1)
        edge.visits += 1
        root.low, root.high = min(root.low, edge.q), max(root.high, edge.q)
        index = node.parent


@entry
def plant(tree: Tree, logits: np.ndarray, legal: np.ndarray, value: np.ndarray) -> int:
    """Open every root."""
    for b in range(len(value)):
        root = tree.nodes[b, 0]
        root.reward, root.discount, root.parent, root.action = 0, 1, 0, 0
        root.low = root.high = value[b]
        status = open_node(root, tree.edges[b, 0], logits[b], legal[b], value[b], False)
        if status != OK:
            return status
    return OK


@entry
def advance(
    tree: Tree,
    done: int,
    numbers: np.ndarray,
    logits: np.ndarray,
    legal: np.ndarray,
    scratch: np.ndarray,
    chosen: np.ndarray,
) -> int:
    """In every tree, finish simulation `done`, if any, and start the next while it is in cache.

    `numbers` [4, B] is reward, discount, value and chance. `chosen` [2, B] gets the next parents,
    as rows of [N * B], and actions. It is empty after the last simulation.
    """
    batch = len(tree.nodes)
    for b in range(batch):
        if done:
            node, edges = tree.nodes[b, done], tree.edges[b, done]
            node.reward, node.discount = numbers[0, b], numbers[1, b]
            status = open_node(node, edges, logits[b], legal[b], numbers[2, b], numbers[3, b] != 0)
            if status != OK:
                return status
            back_up(tree, b, done)
        if chosen.size:
            descend(tree, b, done + 1, scratch)
            chosen[0, b] = tree.nodes[b, done + 1].parent * batch + b
            chosen[1, b] = tree.nodes[b, done + 1].action
    return OK


@entry
def finish_gumbel(tree: Tree, bonus: np.ndarray, action: np.ndarray) -> None:
    """Fill `bonus` [B, A] with the root's completed Q, and `action` with halving's survivor."""
    for b in range(len(action)):
        edges, most = tree.edges[b, 0], 0
        completed_q(tree.nodes[b, 0], edges, tree.rule, bonus[b])
        for a in range(len(edges)):
            most = max(most, edges[a].visits)
        action[b] = best_considered(edges, tree.rule.noise[b], bonus[b], most)
