"""Proven results in the tree, as in MCTS-Solver (Winands, Björnsson and Saito, 2008).

A node is proven once its game has ended, one of its moves wins, or all of its moves are proven.
Its `value` is then exact. `plies` [B, N] is 0 for an unproven node, 1 for an ending, and one more
for each move that the proof takes to get there.
"""

from typing import Any

import numpy as np

from deadreckon.search.tree import (
    LOWEST_LOGIT,
    OK,
    OUT_OF_RANGE,
    Tree,
    back_up,
    descend,
    entry,
    f32,
    kernel,
    open_node,
)

WIN = f32(1 - 1e-6)  # Rounding may leave a mean over chance's outcomes just short of 1.
_PROBE, _IDLE = -1, -2  # In `plies`, for a node being evaluated: it is no simulation's leaf.


@kernel
def _try_to_prove(nodes: Any, edges: Any, plies: np.ndarray, index: int) -> None:
    best, mean, depth, complete = f32(-2), f32(0), 0, True
    for a in range(len(edges)):
        edge = edges[a]
        if edge.child and plies[edge.child]:
            # A winner hurries, and anyone else holds out.
            sooner = plies[edge.child] < depth
            if edge.q > best or (edge.q == best and sooner == (best >= WIN)):
                best, depth = edge.q, plies[edge.child]
            mean += edge.prior * edge.q
        elif edge.prior >= 0:
            complete = False
    if nodes[index].chance:
        if complete:
            nodes[index].value, plies[index] = mean, depth + 1
    elif complete or best >= WIN:
        nodes[index].value, plies[index] = best, depth + 1


@kernel
def carry_proof(tree: Tree, plies: np.ndarray, b: int, index: int) -> int:
    """If node `index` is proven, tell its parent, and so on for as long as that proves one."""
    nodes = tree.nodes[b]
    while index and plies[b, index]:
        node = nodes[index]
        edge, index = tree.edges[b, node.parent, node.action], node.parent
        edge.q = node.reward + node.discount * node.value
        if abs(edge.q) > 1.0001:
            return OUT_OF_RANGE
        if edge.q <= -WIN and not nodes[index].chance:
            edge.prior, edge.logit = 0, LOWEST_LOGIT  # Neither rule comes back to such a move.
        _try_to_prove(nodes, tree.edges[b, index], plies[b], index)
    return OK


@kernel
def _probe(tree: Tree, plies: np.ndarray, b: int, index: int, new: int) -> None:
    """Record in node `new` the next edge of a depth-first proof of the unproven node `index`."""
    while True:
        edges, action, best = tree.edges[b, index], 0, f32(-1)
        for a in range(len(edges)):
            edge = edges[a]
            urgency = edge.prior + f32(edge.child == 0)  # Any new move might win at once.
            if edge.prior >= 0 and not (edge.child and plies[b, edge.child]) and urgency > best:
                action, best = a, urgency
        if not edges[action].child:
            tree.nodes[b, new].parent, tree.nodes[b, new].action = index, action
            return
        index = edges[action].child


@kernel
def _start(tree: Tree, plies: np.ndarray, b: int, new: int, scratch: np.ndarray) -> None:
    """Start simulation `new`. One that meets a proven node ends there, with its exact value.

    Its turn at the model then goes to proving that node's parent, or else a player who has found
    a draw would hardly look for a win.
    """
    descend(tree, b, new, scratch)
    nodes = tree.nodes[b]
    proven = int(tree.edges[b, nodes[new].parent, nodes[new].action].child)
    index = nodes[new].parent
    while index:
        proven = index if plies[b, index] else proven
        index = nodes[index].parent
    if proven:
        back_up(tree, b, proven)
        plies[b, new] = _IDLE if plies[b, nodes[proven].parent] else _PROBE
        if plies[b, new] == _PROBE:
            _probe(tree, plies, b, int(nodes[proven].parent), new)


@entry
def advance(
    plies: np.ndarray,
    tree: Tree,
    done: int,
    numbers: np.ndarray,
    logits: np.ndarray,
    legal: np.ndarray,
    scratch: np.ndarray,
    chosen: np.ndarray,
) -> int:
    """`tree.advance`, with proofs."""
    batch = len(tree.nodes)
    for b in range(batch):
        if done and plies[b, done] != _IDLE:
            node, edges = tree.nodes[b, done], tree.edges[b, done]
            node.reward, node.discount = numbers[0, b], numbers[1, b]
            status = open_node(node, edges, logits[b], legal[b], numbers[2, b], numbers[3, b] != 0)
            if status != OK:
                return status
            if plies[b, done] == _PROBE:
                tree.edges[b, node.parent, node.action].child = done
            else:
                back_up(tree, b, done)
            plies[b, done] = node.discount == 0
            if carry_proof(tree, plies, b, done) != OK:
                return OUT_OF_RANGE
        if chosen.size:
            _start(tree, plies, b, done + 1, scratch)
            chosen[0, b] = tree.nodes[b, done + 1].parent * batch + b
            chosen[1, b] = tree.nodes[b, done + 1].action
    return OK


@entry
def finish(plies: np.ndarray, tree: Tree, worthy: np.ndarray) -> None:
    """Make proven roots' values exact, and flag in `worthy` [B, A] the moves left to choose from.

    Those are the best where the root is proven, and elsewhere all that are not proven to lose.
    """
    for b in range(len(worthy)):
        root, edges = tree.nodes[b, 0], tree.edges[b, 0]
        _try_to_prove(tree.nodes[b], edges, plies[b], 0)
        for a in range(len(edges)):
            edge = edges[a]
            depth = plies[b, edge.child] if edge.child else 0
            if not plies[b, 0]:
                worthy[b, a] = edge.prior >= 0 and not (depth and edge.q <= -WIN)
            else:
                in_time = abs(root.value) < WIN or depth + 1 == plies[b, 0]
                worthy[b, a] = depth > 0 and edge.q == root.value and in_time


def narrowed(policy: np.ndarray, plies: np.ndarray, tree: Tree) -> np.ndarray:
    """The policy [B, A] over the moves that the proofs leave."""
    worthy = np.empty(policy.shape, bool)
    finish(plies, tree, worthy)
    weights = policy * worthy
    weights = np.where(weights.any(1, keepdims=True), weights, worthy)
    return weights / weights.sum(1, keepdims=True)
