"""Subtree reuse: what a search found beyond the moves that were then played starts the next."""

import numpy as np
from numpy.typing import ArrayLike

from deadreckon.arrays import host
from deadreckon.errors import InputError
from deadreckon.search.simulation import Store
from deadreckon.search.solver import carry_proof
from deadreckon.search.tree import Tree, entry

_NONE = -1


class Subtrees:
    """The trees of the latest search that was given this as `reuse`, for the next one.

        trees = Subtrees()
        found = puct(root, step, reuse=trees)
        trees.descend(found.action)  # And again for the opponent's reply.

    The next search opens its roots afresh, so that noise and the counts of visits are its own.
    What lies below them is kept, up to twice as many nodes as it has simulations.
    """

    def __init__(self) -> None:
        self._last: tuple[Tree, np.ndarray | None, Store] | None = None
        self._roots, self._moved = np.zeros(0, np.int64), True

    def descend(self, action: ArrayLike) -> None:
        """Follow one move [B] in each tree. -1 drops a tree, as when its episode starts over."""
        if self._last is None:
            return
        tree, moves = self._last[0], host(action)
        batch, _, width = tree.edges.shape
        if moves.shape != (batch,) or moves.dtype.kind not in "iu" or (moves >= width).any():
            raise InputError(f"descend needs {batch} whole numbers below {width}, not {moves}.")
        rows = np.arange(batch)
        child = tree.edges["child"][rows, self._roots, moves.clip(0)].astype(np.int64)
        kept = (self._roots != _NONE) & (moves >= 0) & (child > 0)
        kept &= tree.nodes["discount"][rows, child] != 0
        self._roots, self._moved = np.where(kept, child, _NONE), True

    def _visits(self, shape: tuple[int, ...]) -> int:
        """The most that any of the subtrees has had. It has no more nodes than that."""
        if self._last is None:
            return 0
        if not self._moved:
            raise InputError("Call descend with the moves that were played since the last search.")
        tree = self._last[0]
        if (before := tree.edges.shape[::2]) != shape:
            raise InputError(f"The last search had {before} roots and actions, and this {shape}.")
        visits = tree.nodes["visits"][np.arange(len(self._roots)), self._roots]
        return int(visits.max(where=self._roots != _NONE, initial=0))

    def _graft(self, tree: Tree, plies: np.ndarray | None, states: Store, first: int) -> None:
        """Copy the subtrees into `tree`, from node `first` on, and keep it in their place."""
        batch, size = tree.nodes.shape
        if self._last is not None and first < size:
            old, old_plies, old_states = self._last
            if (plies is None) != (old_plies is None):
                raise InputError("Searches that share their trees must agree on solve.")
            sources = np.zeros((batch, size - first), np.int64)
            _copy(old, self._roots, tree, sources)
            states.copy_from(old_states, (sources.T * batch + np.arange(batch)).ravel(), first)
            if plies is not None and old_plies is not None:
                plies[:, first:] = np.take_along_axis(old_plies, sources, 1)
                _recall_proofs(tree, plies)
        self._last, self._roots, self._moved = (tree, plies, states), np.zeros(batch, int), False


@entry
def _copy(old: Tree, roots: np.ndarray, new: Tree, sources: np.ndarray) -> None:
    """Breadth first, into the last K nodes of `new`. `sources` [B, K] gets where each was."""
    room, width = sources.shape[1], new.edges.shape[2]
    first = new.nodes.shape[1] - room
    for b in range(len(roots)):
        if roots[b] == _NONE:
            continue
        new.nodes[b, 0].low = min(new.nodes[b, 0].low, old.nodes[b, 0].low)
        new.nodes[b, 0].high = max(new.nodes[b, 0].high, old.nodes[b, 0].high)
        done, count = -1, 0
        while done < count:
            was, now = (roots[b], 0) if done < 0 else (sources[b, done], first + done)
            for a in range(width):
                if now:
                    new.edges[b, now, a] = old.edges[b, was, a]
                edge, child = new.edges[b, now, a], old.edges[b, was, a].child
                edge.child = 0
                if child and count < room and edge.prior >= 0:
                    edge.child, sources[b, count] = first + count, child
                    new.nodes[b, first + count] = old.nodes[b, child]
                    new.nodes[b, first + count].parent = now
                    count += 1
            done += 1


@entry
def _recall_proofs(tree: Tree, plies: np.ndarray) -> None:
    for b in range(len(plies)):
        for a in range(tree.edges.shape[2]):
            carry_proof(tree, plies, b, int(tree.edges[b, 0, a].child))
