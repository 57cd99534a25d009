"""The two searches: PUCT from MuZero, and sequential halving from Gumbel MuZero."""

import functools
import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from deadreckon.arrays import host
from deadreckon.errors import InputError, unknown
from deadreckon.ops import select_action
from deadreckon.search import tree as kernels
from deadreckon.search.base import Found, Root, StepFunction
from deadreckon.search.mlp import CompiledMLP
from deadreckon.search.simulation import checked, raise_for, simulate
from deadreckon.search.tree import Rule, Tree

_SCALINGS = {"siblings": kernels.PUCT_SIBLINGS, "min-max": kernels.PUCT_MIN_MAX}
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
) -> Found:
    """Search as MuZero does. The policy is each action's share of the visits.

    Args:
        legal: [B, A], the actions allowed at the roots.
        noise: The share of Dirichlet noise in the roots' priors. 0.25 is usual in training.
        concentration: Of that noise. Smaller puts it on fewer actions.
        temperature: Of the draw from the visits that gives the action. 0 takes the most visited.
        scaling: Q is scaled to [0, 1] among a node and its children, or over the whole tree.
        exploration: The weight of the prior against Q.
    """
    if scaling not in _SCALINGS:
        raise unknown("scaling", scaling, _SCALINGS)
    if not (0 <= noise <= 1 and concentration > 0 and 0 <= exploration < math.inf):
        raise InputError("puct needs noise from 0 to 1, concentration > 0 and exploration >= 0.")
    mask = _check_root(root, legal, simulations)
    rule = Rule(
        _SCALINGS[scaling], _prior_weights(simulations, exploration), _NO_NOISE, _NO_SCHEDULE
    )
    tree = _plant(root, mask, simulations, rule)
    top = tree.edges[:, 0]
    if noise:
        draws = np.maximum(_needed(rng).standard_gamma(concentration, mask.shape), 1e-300) * mask
        mixed = (1 - noise) * top["prior"] + noise * draws / draws.sum(1, keepdims=True)
        top["prior"] = np.where(mask, mixed, kernels.ILLEGAL)
    _grow(tree, root, step)
    visits = top["visits"]
    action = select_action(visits, temperature, rng)[0] if temperature else visits.argmax(1)
    return _found(tree, root, action, visits / np.float32(simulations))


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
) -> Found:
    """Search as Gumbel MuZero does, which improves on the prior with however few simulations.

    Args:
        legal: [B, A], the actions allowed at the roots.
        considered: How many root actions enter sequential halving.
        noise: The scale of the Gumbel noise that samples them. 1 is usual in training.
        value_scale: The weight of Q against the logits.
    """
    if not (considered >= 1 and 0 <= noise < math.inf and 0 <= value_scale < math.inf):
        raise InputError("gumbel needs considered >= 1, noise >= 0 and value_scale >= 0.")
    mask = _check_root(root, legal, simulations)
    draws = noise * _needed(rng).gumbel(size=mask.shape) if noise else np.zeros(mask.shape)
    entrants = np.minimum(mask.sum(1), considered)
    rule = Rule(
        kernels.GUMBEL,
        weight=((50 + np.arange(simulations + 2)) * value_scale).astype(np.float32),
        noise=draws.astype(np.float32),
        schedule=_halving(simulations, min(considered, mask.shape[1]))[entrants - 1],
    )
    tree = _plant(root, mask, simulations, rule)
    _grow(tree, root, step)
    logits, action = np.empty(mask.shape, np.float32), np.empty(len(mask), np.int64)
    kernels.finish_gumbel(tree, logits, action)
    logits += tree.edges[:, 0]["logit"]
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return _found(tree, root, action, weights / weights.sum(1, keepdims=True))


@functools.lru_cache(maxsize=16)
def _prior_weights(simulations: int, exploration: float, base: float = 19652) -> np.ndarray:
    visits = np.arange(simulations + 2)
    return (np.sqrt(visits) * (exploration + np.log((visits + base + 1) / base))).astype(np.float32)


@functools.lru_cache(maxsize=16)
def _halving(simulations: int, most: int) -> np.ndarray:
    """For 1 to `most` entrants: the visits so far of the action that each simulation takes.

    Each phase gets an equal share of the budget, and the better half goes on to the next.
    """
    table = np.empty((most, simulations), np.int32)
    for entrants in range(1, most + 1):
        phases, left, done = max(1, math.ceil(math.log2(entrants))), entrants, 0
        order: list[int] = []
        while len(order) < simulations:
            rounds = max(1, simulations // (phases * left))
            order += [done + extra for extra in range(rounds) for _ in range(left)]
            done, left = done + rounds, max(min(2, entrants), left // 2)
        table[entrants - 1] = order[:simulations]
    return table


def _needed(rng: np.random.Generator | None) -> np.random.Generator:
    if rng is None:
        raise InputError("A search with noise needs rng, a NumPy Generator.")
    return rng


def _check_root(root: Root, legal: ArrayLike | None, simulations: int) -> np.ndarray:
    """The mask of legal actions, [B, A]."""
    if not isinstance(simulations, int | np.integer) or simulations < 1:
        raise InputError(f"A search needs at least one simulation, not {simulations!r}.")
    shape = tuple(np.shape(root.prior_logits))
    if len(shape) != 2 or 0 in shape:
        raise InputError(f"Root.prior_logits has shape {shape}, and must be [roots, actions].")
    if root.actions is not None and tuple(root.actions.shape[:2]) != shape:
        raise InputError(f"Root.actions has shape {root.actions.shape}, and must start {shape}.")
    if legal is None:
        return np.ones(shape, bool)
    mask = checked("legal", legal, shape, bool)
    if not mask.any(1).all():
        raise InputError(f"Root {mask.any(1).argmin()} has no legal action.")
    return mask


def _plant(root: Root, legal: np.ndarray, simulations: int, rule: Rule) -> Tree:
    batch, width = legal.shape
    nodes = np.empty((batch, simulations + 1), kernels.NODE)
    tree = Tree(nodes, np.empty((*nodes.shape, width), kernels.EDGE), rule)
    logits = checked("Root.prior_logits", root.prior_logits, legal.shape)
    value = checked("Root.value", root.value, (batch,))
    raise_for(kernels.plant(tree, logits, legal, value), "a root")
    return tree


def _grow(tree: Tree, root: Root, step: StepFunction | CompiledMLP) -> None:
    if isinstance(step, CompiledMLP):
        step.simulate(tree, root)
    else:
        simulate(tree, root, step)


def _found(tree: Tree, root: Root, action: np.ndarray, policy: np.ndarray) -> Found:
    top = tree.edges[:, 0]
    if root.actions is not None:
        action = host(root.actions)[np.arange(len(action)), action]
    visits, value = top["visits"].astype(np.int64), tree.nodes[:, 0]["value"].copy()
    return Found(
        action, policy.astype(np.float32, copy=False), visits, value, top["q"].copy(), tree
    )
