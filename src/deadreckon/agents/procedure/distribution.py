"""A probability for every possible plan, and ways to search them without listing them all."""

from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

Counts = TypeVar("Counts", np.ndarray, Tensor)

WIDTH = 4_096
"""The widest beam: the most prefixes of plans that a search follows at once."""

_UNSEEN = 2  # The prior is smoothed as if each action had been seen this many more times.
_NORM = 4  # The p of the p-norm that bounds a maximum.


class Ranked(NamedTuple):
    plans: np.ndarray  # [P, T], the most probable first.
    probabilities: np.ndarray  # [P]


class Links:
    """Weights [A, A] for one action following another, which all windows share.

    Most pairs of a large vocabulary never occur, and their weights are those of a `background`
    of rank one. Products then take time for the other pairs only.
    """

    def __init__(self, weights: np.ndarray, background: np.ndarray | None = None) -> None:
        self.weights = weights
        self._background = np.zeros_like(weights) if background is None else background
        self._rows = self._background[:, 0].copy()
        self._columns = self._background[0] / (self._rows[0] or 1)
        self._excess = csr_array(weights - self._background)
        self._transposed = self._excess.T.tocsr()

    def forward(self, values: np.ndarray) -> np.ndarray:
        """`values` [N, A] @ weights"""
        return (self._transposed @ values.T).T + np.outer(values @ self._rows, self._columns)

    def backward(self, values: np.ndarray) -> np.ndarray:
        """`values` [N, A] @ weights.T"""
        return (self._excess @ values.T).T + np.outer(values @ self._columns, self._rows)

    @cached_property
    def powered(self) -> "Links":
        return Links(self.weights**_NORM, self._background**_NORM)


class PlanDistribution:
    """p(plan) is proportional to mean_n prod_t votes[n, t, a_t] * prod_t links[a_t, a_t+1].

    This is a mixture of Markov chains, so sums over all plans with a given prefix are cheap, and
    a search can drop those plans together.

    Args:
        votes: [N, T, A]: the unary potentials of each of N chains.
        links: [A, A]: the pairwise potentials, for one action following another.
        shares: [N]: each chain's probability. Without them, it is as the formula gives.
    """

    def __init__(
        self, votes: np.ndarray, links: np.ndarray | Links, shares: np.ndarray | None = None
    ) -> None:
        self._links = links if isinstance(links, Links) else Links(links)
        self._votes = votes.astype(np.float64)
        self.horizon, self.actions = votes.shape[1:]
        # [N, T, A]: the weight of all the ways to finish a plan from action a at step t.
        self._backward_messages = self._votes.copy()
        for t in reversed(range(self.horizon - 1)):
            self._backward_messages[:, t] *= self._links.backward(self._backward_messages[:, t + 1])
        if shares is not None:
            scale = (shares / self._backward_messages[:, 0].sum(1))[:, None]
            self._votes[:, 0] *= scale
            self._backward_messages[:, 0] *= scale
        self._total = self._backward_messages[:, 0].sum()

    def given(self, known: np.ndarray) -> "PlanDistribution":
        """Conditioned on the `known` [T] actions, of which -1 is none."""
        if (known < 0).all():
            return self
        allowed = (known[:, None] < 0) | (known[:, None] == np.arange(self.actions))
        return PlanDistribution(self._votes * allowed, self._links)

    def sample(self, uniform: np.ndarray) -> np.ndarray:
        """Plans [S, T] by ancestral sampling, from `uniform` [S, 1 + T] numbers in [0, 1)."""

        def draw(weights: np.ndarray, column: int) -> np.ndarray:
            totals = weights.cumsum(-1)
            return (totals[..., :-1] <= uniform[:, [column]] * totals[..., -1:]).sum(-1)

        chain = draw(self._backward_messages[:, 0].sum(1), 0)
        steps = [draw(self._backward_messages[chain, 0], 1)]
        for t in range(1, self.horizon):
            weights = self._links.weights[steps[-1]] * self._backward_messages[chain, t]
            steps.append(draw(weights, 1 + t))
        return np.stack(steps, axis=1)

    def probability(self, plan: np.ndarray) -> float:
        voted = self._votes[:, np.arange(self.horizon), plan].prod(1).sum()
        return float(voted * self._links.weights[plan[:-1], plan[1:]].prod() / self._total)

    @cached_property
    def marginals(self) -> np.ndarray:
        """[T, A]: the probability of each action at each step."""
        before = np.ones_like(self._votes)
        for t in range(1, self.horizon):
            before[:, t] = self._links.forward(before[:, t - 1] * self._votes[:, t - 1])
        return (before * self._backward_messages).sum(0) / self._total

    def best(self, count: int, floor: float = 0.0) -> Ranked:
        """The `count` most probable plans, leaving out any below `floor`."""
        # A narrow search is quick, and what it finds bounds what a thorough one must consider.
        found, _ = self._search(floor, count)
        if len(found.plans) == count:
            floor = max(floor, found.probabilities[-1] * (1 - 1e-9))
        thorough, _ = self._search(floor, max(count, WIDTH))
        best = max(thorough, found, key=lambda ranked: ranked.probabilities[:count].sum())
        return Ranked(best.plans[:count], best.probabilities[:count])

    def count(self, floor: float, width: int = WIDTH) -> int:
        """How many plans have at least this probability.

        It is exact until over `width` prefixes qualify, and from there an estimate.
        """
        if floor == 0:
            return self.actions**self.horizon
        found, thinning = self._search(floor, width, evenly=True)
        return round(len(found.plans) * thinning)

    @cached_property
    def _upper_bounds(self) -> np.ndarray:
        """[N, T, A]: no less than the weight of the best way to finish from action a at step t.

        A p-norm bounds the maximum far more tightly than the sum does, and unlike the maximum it
        is a matrix product.
        """
        bounds = self._votes.copy()
        for t in reversed(range(self.horizon - 1)):
            peak = bounds[:, t + 1].max(1, keepdims=True)
            # The floor keeps powers from underflowing, and can only loosen the bound.
            relative = (bounds[:, t + 1] / peak.clip(1e-300)).clip(1e-30)
            norms = self._links.powered.backward(relative**_NORM) ** (1 / _NORM)
            bounds[:, t] *= peak * norms * (1 + 1e-12)
        return bounds

    def _search(self, floor: float, width: int, evenly: bool = False) -> tuple[Ranked, float]:
        """Keep the `width` best prefixes, or an even sample and the number each stands for."""
        plans, thinning = np.zeros((1, 0), dtype=np.int64), 1.0
        weights = np.full((1, len(self._votes)), 1 / self._total)  # [P, N]
        for t in range(self.horizon):
            # The most that a plan with each prefix can have. At the last step, what it has.
            bound = weights @ self._upper_bounds[:, t]
            if t:
                bound *= self._links.weights[plans[:, -1]]
            bound = bound.ravel()
            kept = np.flatnonzero(bound >= floor if floor else bound)
            found = len(kept)
            # Sorting them all would take longer than the rest of the search.
            if evenly and found > 8 * width:
                kept = _evenly(kept, 8 * width)
            elif found > 8 * width:
                kept = np.sort(kept[np.argpartition(-bound[kept], width)[:width]])
            kept = kept[np.argsort(-bound[kept], kind="stable")]
            if evenly and found > width:
                kept, thinning = _evenly(kept, width), thinning * found / width
            kept = kept[:width]
            parent, action = np.divmod(kept, self.actions)
            weights = weights[parent] * self._votes[:, t, action].T
            if t:
                weights *= self._links.weights[plans[parent, -1], action, None]
            plans = np.column_stack([plans[parent], action])
        return Ranked(plans, bound[kept]), thinning


def _evenly(items: np.ndarray, count: int) -> np.ndarray:
    return items[((np.arange(count) + 0.5) * len(items) / count).astype(int)]


def transition_prior(counts: Counts) -> Counts:
    """[A, A]: how much more often than by chance one action follows another in `counts`.

    It is a ratio because the votes already know how common each action is.
    """
    joint = counts + _UNSEEN / len(counts)
    return joint * joint.sum() / (joint.sum(1)[:, None] * joint.sum(0))


class Pooling:
    """Multiplies votes by the transition prior of `counts` [A, A], each raised to an exponent."""

    def __init__(self, counts: np.ndarray, sharpness: float, prior: float) -> None:
        weights = transition_prior(counts) ** prior
        background = weights / (1 + counts * len(counts) / _UNSEEN) ** prior
        self._sharpness, self._links = sharpness, Links(weights, background)

    def __call__(self, votes: np.ndarray, shares: np.ndarray | None = None) -> PlanDistribution:
        tempered = votes**self._sharpness
        shares = None if shares is None else shares**self._sharpness
        return PlanDistribution(tempered / tempered.sum(-1, keepdims=True), self._links, shares)
