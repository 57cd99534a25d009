"""What the searches on the host and on the device share: their tables, and checks of settings."""

import functools
import math

import numpy as np

from deadreckon.errors import InputError, unknown
from deadreckon.search import tree as kernels
from deadreckon.search.base import Root

SCALINGS = {"siblings": kernels.PUCT_SIBLINGS, "min-max": kernels.PUCT_MIN_MAX}


def check_puct(scaling: str, noise: float, concentration: float, exploration: float) -> None:
    if scaling not in SCALINGS:
        raise unknown("scaling", scaling, SCALINGS)
    if not (0 <= noise <= 1 and concentration > 0 and 0 <= exploration < math.inf):
        raise InputError("puct needs noise from 0 to 1, concentration > 0 and exploration >= 0.")


def check_gumbel(considered: int, noise: float, value_scale: float, least_spread: float) -> None:
    if not (considered >= 1 and 0 <= noise < math.inf and 0 <= value_scale < math.inf):
        raise InputError("gumbel needs considered >= 1, noise >= 0 and value_scale >= 0.")
    if not 1e-30 <= least_spread < math.inf:
        raise InputError(f"least_spread must be above 0, not {least_spread}.")


def root_shape(root: Root, simulations: int) -> tuple[int, int]:
    """The numbers of roots and of actions."""
    if not isinstance(simulations, int | np.integer) or simulations < 1:
        raise InputError(f"A search needs at least one simulation, not {simulations!r}.")
    shape = tuple(np.shape(root.prior_logits))
    if len(shape) != 2 or 0 in shape:
        raise InputError(f"Root.prior_logits has shape {shape}, and must be [roots, actions].")
    if root.actions is not None and tuple(root.actions.shape[:2]) != shape:
        raise InputError(f"Root.actions has shape {root.actions.shape}, and must start {shape}.")
    return shape


def q_weights(simulations: int, value_scale: float) -> np.ndarray:
    return ((50 + np.arange(simulations + 2)) * value_scale).astype(np.float32)


@functools.lru_cache(maxsize=16)
def prior_weights(simulations: int, exploration: float, base: float = 19652) -> np.ndarray:
    visits = np.arange(simulations + 2)
    return (np.sqrt(visits) * (exploration + np.log((visits + base + 1) / base))).astype(np.float32)


@functools.lru_cache(maxsize=16)
def halving(simulations: int, most: int) -> np.ndarray:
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
