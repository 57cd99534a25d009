"""The two searches: PUCT from MuZero, and sequential halving from Gumbel MuZero."""

from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from deadreckon.arrays import host
from deadreckon.errors import InputError
from deadreckon.ops import select_action
from deadreckon.search import rules, solver
from deadreckon.search import tree as kernels
from deadreckon.search.base import Found, Root, StepFunction
from deadreckon.search.device_tree import simulate_on_device
from deadreckon.search.mlp import CompiledMLP
from deadreckon.search.reuse import Subtrees
from deadreckon.search.simulation import Store, checked, raise_for, simulate
from deadreckon.search.tree import Rule, Tree

_NO_NOISE, _NO_SCHEDULE = np.zeros((0, 0), np.float32), np.zeros((0, 0), np.int32)


def puct(
    root: Root,
    step: StepFunction | CompiledMLP,
    *,
    simulations: int = 50,
    legal: ArrayLike | None = None,
    noise: float = 0.0,
    rng: np.random.Generator | None = None,
    concentration: float = 0.3,
    temperature: float = 0.0,
    scaling: Literal["siblings", "min-max"] = "siblings",
    exploration: float = 1.25,
    on_device: bool = False,
    solve: bool = False,
    reuse: Subtrees | None = None,
) -> Found:
    """Search as MuZero does. The policy is each action's share of the visits.

    Args:
        legal: [B, A], the actions allowed at the roots.
        noise: The share of Dirichlet noise in the roots' priors. 0.25 is usual in training.
        concentration: Of that noise. Smaller puts it on fewer actions.
        temperature: Of the draw from the visits that gives the action. 0 takes the most visited.
        scaling: Q is scaled to [0, 1] among a node and its children, or over the whole tree.
        exploration: The weight of the prior against Q.
        on_device: Grow the tree where the root's CUDA tensors are, and wait only at the end.
        solve: Prove wins, draws and losses, and choose by them. It is for a game's true rules,
            whose endings are certain and whose returns lie from -1 to 1.
        reuse: Start from what an earlier search found below these roots, and keep this one's.
    """
    rules.check_puct(scaling, noise, concentration, exploration)
    mask = _check_root(root, legal, simulations)
    earlier = reuse._visits(mask.shape) if reuse else 0
    weight = rules.prior_weights(simulations + earlier, exploration)
    rule = Rule(rules.SCALINGS[scaling], weight, _NO_NOISE, _NO_SCHEDULE)
    tree = _plant(root, mask, simulations, earlier, rule)
    top = tree.edges[:, 0]
    if noise:
        draws = np.maximum(_needed(rng).standard_gamma(concentration, mask.shape), 1e-300) * mask
        mixed = (1 - noise) * top["prior"] + noise * draws / draws.sum(1, keepdims=True)
        top["prior"] = np.where(mask, mixed, kernels.ILLEGAL)
    plies = _grow(tree, root, step, simulations, on_device, solve, reuse)
    weights, policy = top["visits"], top["visits"] / np.float32(simulations)
    if plies is not None:
        weights = policy = solver.narrowed(policy, plies, tree)
    action = select_action(weights, temperature, rng)[0] if temperature else weights.argmax(1)
    return _found(tree, root, action, policy)


def gumbel(
    root: Root,
    step: StepFunction | CompiledMLP,
    *,
    simulations: int = 50,
    legal: ArrayLike | None = None,
    considered: int = 16,
    noise: float = 0.0,
    rng: np.random.Generator | None = None,
    value_scale: float = 0.1,
    least_spread: float = 1e-8,
    on_device: bool = False,
    solve: bool = False,
    reuse: Subtrees | None = None,
) -> Found:
    """Search as Gumbel MuZero does, which improves on the prior with however few simulations.

    Args:
        legal: [B, A], the actions allowed at the roots.
        considered: How many root actions enter sequential halving.
        noise: The scale of the Gumbel noise that samples them. 1 is usual in training.
        value_scale: The weight of Q against the logits.
        least_spread: Q is scaled to [0, 1] among siblings as if they differed by at least this,
            so that differences of no importance are not made large.
        on_device: Grow the tree where the root's CUDA tensors are, and wait only at the end.
        solve, reuse: As for `puct`.
    """
    rules.check_gumbel(considered, noise, value_scale, least_spread)
    mask = _check_root(root, legal, simulations)
    draws = noise * _needed(rng).gumbel(size=mask.shape) if noise else np.zeros(mask.shape)
    earlier = reuse._visits(mask.shape) if reuse else 0
    entrants = np.minimum(mask.sum(1), considered)
    rule = Rule(
        kernels.GUMBEL,
        weight=rules.q_weights(simulations + earlier, value_scale),
        noise=draws.astype(np.float32),
        schedule=rules.halving(simulations, min(considered, mask.shape[1]))[entrants - 1],
        least_spread=np.float32(least_spread),
    )
    tree = _plant(root, mask, simulations, earlier, rule)
    plies = _grow(tree, root, step, simulations, on_device, solve, reuse)
    logits, action = np.empty(mask.shape, np.float32), np.empty(len(mask), np.int64)
    kernels.finish_gumbel(tree, logits, action)
    logits += tree.edges[:, 0]["logit"]
    weights = np.exp(logits - logits.max(1, keepdims=True))
    policy = weights / weights.sum(1, keepdims=True)
    if plies is not None:
        policy = solver.narrowed(policy, plies, tree)
        action = np.where(policy[np.arange(len(action)), action] > 0, action, policy.argmax(1))
    return _found(tree, root, action, policy)


def _needed(rng: np.random.Generator | None) -> np.random.Generator:
    if rng is None:
        raise InputError("A search with noise needs rng, a NumPy Generator.")
    return rng


def _check_root(root: Root, legal: ArrayLike | None, simulations: int) -> np.ndarray:
    """The mask of legal actions, [B, A]."""
    shape = rules.root_shape(root, simulations)
    if legal is None:
        return np.ones(shape, bool)
    mask = checked("legal", legal, shape, bool)
    if not mask.any(1).all():
        raise InputError(f"Root {mask.any(1).argmin()} has no legal action.")
    return mask


def _plant(root: Root, legal: np.ndarray, simulations: int, earlier: int, rule: Rule) -> Tree:
    """With room for subtrees that have had up to `earlier` visits."""
    batch, width = legal.shape
    size = 1 + simulations + min(earlier, 2 * simulations)
    nodes = (np.zeros if earlier else np.empty)((batch, size), kernels.NODE)  # Some stay unused.
    tree = Tree(nodes, np.empty((*nodes.shape, width), kernels.EDGE), rule)
    logits = checked("Root.prior_logits", root.prior_logits, legal.shape)
    value = checked("Root.value", root.value, (batch,))
    raise_for(kernels.plant(tree, logits, legal, value), "a root")
    return tree


def _grow(
    tree: Tree,
    root: Root,
    step: StepFunction | CompiledMLP,
    simulations: int,
    on_device: bool,
    solve: bool,
    reuse: Subtrees | None,
) -> np.ndarray | None:
    """Returns the solver's `plies`, if it is on."""
    compiled = isinstance(step, CompiledMLP)
    if (solve or reuse) and (compiled or on_device or root.actions is not None):
        raise InputError(
            "solve and reuse need a tree on the host, and actions that are not sampled."
        )
    plies = np.zeros(tree.nodes.shape, np.int32) if solve else None
    if isinstance(step, CompiledMLP):
        step.simulate(tree, root)
    elif on_device:
        simulate_on_device(tree, root, step)
    else:
        states = Store("state", root.state, *tree.nodes.shape[::-1])
        if reuse:
            reuse._graft(tree, plies, states, simulations + 1)
        advance = partial(solver.advance, plies) if solve else kernels.advance
        simulate(tree, root, step, states, simulations, advance)
    return plies


def _found(tree: Tree, root: Root, action: np.ndarray, policy: np.ndarray) -> Found:
    top = tree.edges[:, 0]
    if root.actions is not None:
        action = host(root.actions)[np.arange(len(action)), action]
    visits, value = top["visits"].astype(np.int64), tree.nodes[:, 0]["value"].copy()
    return Found(
        action, policy.astype(np.float32, copy=False), visits, value, top["q"].copy(), tree
    )
