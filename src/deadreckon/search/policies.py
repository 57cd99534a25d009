"""The two searches: PUCT from MuZero, and sequential halving from Gumbel MuZero."""

import functools
import math
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from deadreckon.errors import InputError, unknown
from deadreckon.runtime.draws import Rng
from deadreckon.search.base import Found, Root, StepFunction
from deadreckon.search.forests import NEEDS_THE_HOST, OnDevice, OnHost
from deadreckon.search.mlp import CompiledMLP
from deadreckon.search.reuse import Subtrees
from deadreckon.search.tree import GUMBEL, ILLEGAL, PUCT_MIN_MAX, PUCT_SIBLINGS

_SCALINGS = {"siblings": PUCT_SIBLINGS, "min-max": PUCT_MIN_MAX}
_BASE = 19652  # MuZero's c2: the visits at which the prior's weight starts to grow.


def puct(
    root: Root,
    step: StepFunction | CompiledMLP,
    *,
    simulations: int = 50,
    legal: ArrayLike | None = None,
    noise: float = 0.0,
    rng: Rng | None = None,
    concentration: float = 0.3,
    temperature: float | Tensor = 0.0,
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
        on_device: Grow the tree where the root's CUDA tensors are, and give the results there.
            Without `rng`, noise comes from torch and the search never waits, so a CUDA graph can
            hold it. A `temperature` that changes between replays must then be a tensor.
        solve: Prove wins, draws and losses, and choose by them. It is for a game's true rules,
            whose endings are certain and whose returns lie from -1 to 1.
        reuse: Start from what an earlier search found below these roots, and keep this one's.
    """
    if scaling not in _SCALINGS:
        raise unknown("scaling", scaling, _SCALINGS)
    if not (0 <= noise <= 1 and concentration > 0 and 0 <= exploration < math.inf):
        raise InputError("puct needs noise from 0 to 1, concentration > 0 and exploration >= 0.")
    if not (isinstance(temperature, Tensor) or temperature >= 0):
        raise InputError(f"The temperature must be 0 or more, not {temperature}.")
    trees = _forest(root, legal, simulations, rng, on_device, solve, reuse)
    weights = trees.table(_prior_weights, simulations + trees.earlier, exploration)
    trees.plant(_SCALINGS[scaling], weights)
    if noise:
        mask, prior = trees.legal, trees.root_edges("prior")
        draws = trees.draw("standard_gamma", concentration).clip(min=1e-37) * mask
        mixed = (1 - noise) * prior + noise * draws / draws.sum(1)[:, None]
        prior[...] = mixed * mask + ILLEGAL * ~mask
    trees.grow(step)
    return trees.most_visited(temperature)


def gumbel(
    root: Root,
    step: StepFunction | CompiledMLP,
    *,
    simulations: int = 50,
    legal: ArrayLike | None = None,
    considered: int = 16,
    noise: float = 0.0,
    rng: Rng | None = None,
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
        on_device, solve, reuse: As for `puct`.
    """
    if not (considered >= 1 and 0 <= noise < math.inf and 0 <= value_scale < math.inf):
        raise InputError("gumbel needs considered >= 1, noise >= 0 and value_scale >= 0.")
    if not 1e-30 <= least_spread < math.inf:
        raise InputError(f"least_spread must be above 0, not {least_spread}.")
    trees = _forest(root, legal, simulations, rng, on_device, solve, reuse)
    most = min(considered, trees.legal.shape[1])
    trees.plant(
        GUMBEL,
        trees.table(_q_weights, simulations + trees.earlier, value_scale),
        noise * trees.draw("gumbel") if noise else 0.0 * trees.legal,
        trees.table(_halving, simulations, most)[trees.legal.sum(1).clip(1, most) - 1],
        least_spread,
    )
    trees.grow(step)
    return trees.survivor_of_halving()


def _forest(
    root: Root,
    legal: ArrayLike | None,
    simulations: int,
    rng: Rng | None,
    on_device: bool,
    solve: bool,
    reuse: Subtrees | None,
) -> Any:
    """Either of the two, whose arrays are NumPy's or torch's."""
    if not on_device:
        return OnHost(root, legal, simulations, rng, solve, reuse)
    if solve or reuse:
        raise InputError(NEEDS_THE_HOST)
    return OnDevice(root, legal, simulations, rng)


def _q_weights(simulations: int, value_scale: float) -> np.ndarray:
    return ((50 + np.arange(simulations + 2)) * value_scale).astype(np.float32)


@functools.lru_cache(maxsize=16)
def _prior_weights(simulations: int, exploration: float) -> np.ndarray:
    visits = np.arange(simulations + 2)
    growth = np.log((visits + _BASE + 1) / _BASE)
    return (np.sqrt(visits) * (exploration + growth)).astype(np.float32)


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
