"""Split conformal thresholds, for calibration windows that come in videos.

A score is minus the log of the probability given to the truth. A set holds whatever scores no
more than the threshold. Column 0 is for whole plans, and column 1 + t for step t.
"""

import math
import warnings
from dataclasses import dataclass

import numpy as np

from deadreckon.agents.procedure.distribution import PlanDistribution
from deadreckon.errors import InputError
from deadreckon.stats import conformal_threshold

_SLACK = 1e-4  # Equal inputs score alike only up to rounding, and a tie must count as covered.
_ROUNDING = 1e-9


def scores_of(distribution: PlanDistribution, plan: np.ndarray) -> np.ndarray:
    """[1 + T]: the negative log-probability of the true `plan`, whole and step by step."""
    steps = distribution.marginals[np.arange(len(plan)), plan]
    with np.errstate(divide="ignore"):
        return -np.log([distribution.probability(plan), *steps])


def never_empty(floors: np.ndarray, best: np.ndarray, marginals: np.ndarray) -> np.ndarray:
    """`floors` [..., 1 + T], lowered to let the best answer into each set, which adds coverage.

    `best` [...] is the probability of the best plan, and `marginals` are [..., T, A].
    """
    tops = np.concatenate([best[..., None], marginals.max(-1)], axis=-1)
    return np.minimum(floors, tops * (1 - _ROUNDING))


def videos_needed(level: float) -> int:
    """With fewer, a new video is the hardest of all more often than 1 - level."""
    if not 0 < level < 1:
        raise InputError(f"A level lies strictly between 0 and 1, such as 0.9, not {level}.")
    return max(1, math.ceil(level / (1 - level) - _ROUNDING))


@dataclass(frozen=True)
class Calibration:
    scores: np.ndarray  # [N, 1 + T]
    video: np.ndarray  # [N]

    @property
    def videos(self) -> int:
        return len(np.unique(self.video))

    def floors(self, level: float, strict: bool = False) -> np.ndarray:
        """[1 + T]: the least probability that gets into each set. 0 admits everything.

        The threshold is the larger of two. The usual one, over all windows, covers at `level` if
        windows are exchangeable. The q-quantile in which each of K videos weighs the same covers
        at q * K / (K + 1) if only videos are: at worst the new video's own share lies above it.
        """
        videos = self.videos
        if videos < videos_needed(level):
            return np.zeros(self.scores.shape[1])
        _, index, sizes = np.unique(self.video, return_inverse=True, return_counts=True)
        mass = level * (videos + strict) - _ROUNDING
        thresholds = []
        for scores in self.scores.T:
            order = scores.argsort()
            by_video = scores[order][(1 / sizes[index[order]]).cumsum()[:-1].searchsorted(mass)]
            thresholds.append(max(by_video, conformal_threshold(scores, 1 - level)))
        return np.exp(-np.array(thresholds) - _SLACK)

    def guarantee(self, level: float, strict: bool = False) -> float:
        """The coverage that is certain, on average, if videos are exchangeable."""
        if self.videos < videos_needed(level):
            return 1.0
        return level if strict else level * self.videos / (self.videos + 1)

    def warn_if_too_few(self, level: float) -> None:
        if self.videos < (needed := videos_needed(level)):
            advice = (
                "Add videos or lower the level" if self.videos else "Finish the run to get them"
            )
            warnings.warn(
                f"Sets at level {level:g} need {needed} calibration videos, and there are "
                f"{self.videos}, so they hold every plan. {advice}.",
                stacklevel=3,
            )
