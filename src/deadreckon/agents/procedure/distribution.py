"""A probability for every possible plan, and ways to search them without listing them all."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

_WIDTH = 4_096  # The widest beam: the most prefixes of plans that a search follows at once.


class Ranked(NamedTuple):
    plans: np.ndarray  # [P, T], the most probable first.
    probabilities: np.ndarray  # [P]


class Distribution:
    """p(plan) is proportional to mean_n prod_t votes[n, t, a_t] * prod_t links[a_t, a_t+1].

    This is a mixture of Markov chains, so the total probability of all plans with a given
    prefix is cheap, and a search can drop them together.

    Args:
        votes: [N, T, A]: what each of N samples believes about each step.
        links: [A, A]: a weight for one action following another.
    """

    def __init__(self, votes: np.ndarray, links: np.ndarray) -> None:
        self._votes, self._links = votes.astype(np.float64), links
        self.horizon, self.actions = votes.shape[1:]
        # [N, T, A]: the weight of all the ways to finish a plan from action a at step t.
        self._onward = self._votes.copy()
        for t in reversed(range(self.horizon - 1)):
            self._onward[:, t] *= self._onward[:, t + 1] @ links.T
        self._total = self._onward[:, 0].sum()

    def probability(self, plan: np.ndarray) -> float:
        voted = self._votes[:, np.arange(self.horizon), plan].prod(1).sum()
        return float(voted * self._links[plan[:-1], plan[1:]].prod() / self._total)

    @cached_property
    def marginals(self) -> np.ndarray:
        """[T, A]: the probability of each action at each step."""
        before = np.ones_like(self._votes)
        for t in range(1, self.horizon):
            before[:, t] = (before[:, t - 1] * self._votes[:, t - 1]) @ self._links
        return (before * self._onward).sum(0) / self._total

    def best(self, count: int, floor: float = 0.0) -> Ranked:
        """The `count` most probable plans, leaving out any below `floor`."""
        # A narrow search is quick, and what it finds bounds what a thorough one must consider.
        found, _ = self._search(floor, count)
        if len(found.plans) == count:
            floor = max(floor, found.probabilities[-1] * (1 - 1e-9))
        thorough, _ = self._search(floor, max(count, _WIDTH))
        best = max(thorough, found, key=lambda ranked: ranked.probabilities[:count].sum())
        return Ranked(best.plans[:count], best.probabilities[:count])

    def count(self, floor: float) -> int:
        """How many plans have at least this probability.

        It is exact until over 4,096 prefixes qualify, and from there an estimate.
        """
        if floor == 0:
            return self.actions**self.horizon
        found, thinning = self._search(floor, _WIDTH, evenly=True)
        return round(len(found.plans) * thinning)

    def _search(self, floor: float, width: int, evenly: bool = False) -> tuple[Ranked, float]:
        """Keep the `width` best prefixes, or an even sample and the number each stands for."""
        plans, thinning = np.zeros((1, 0), dtype=np.int64), 1.0
        weights = np.full((1, len(self._votes)), 1 / self._total)  # [P, N]
        for t in range(self.horizon):
            links = self._links[plans[:, -1]] if t else np.ones((1, self.actions))
            mass = ((weights @ self._onward[:, t]) * links).ravel()
            kept = np.flatnonzero((mass >= floor) & (mass > 0))
            kept = kept[np.argsort(-mass[kept], kind="stable")]
            if evenly and len(kept) > width:
                stride = len(kept) / width
                kept = kept[((np.arange(width) + 0.5) * stride).astype(int)]
                thinning *= stride
            kept = kept[:width]
            parent, action = np.divmod(kept, self.actions)
            plans = np.column_stack([plans[parent], action])
            weights = weights[parent] * self._votes[:, t, action].T * links[parent, action, None]
        return Ranked(plans, mass[kept]), thinning


class Pooling:
    """Multiplies votes by a transition prior, each raised to an exponent.

    The prior is how much more often than by chance one action follows another in `counts` [A, A].
    It is a ratio because the votes already know how common each action is.
    """

    def __init__(self, counts: np.ndarray, sharpness: float, prior: float) -> None:
        joint = counts + 2 / len(counts)  # As if each action had been seen twice more.
        chance = np.outer(joint.sum(1), joint.sum(0)) / joint.sum()
        self._sharpness, self._links = sharpness, (joint / chance) ** prior

    def __call__(self, votes: np.ndarray) -> Distribution:
        tempered = votes**self._sharpness
        return Distribution(tempered / tempered.sum(-1, keepdims=True), self._links)
