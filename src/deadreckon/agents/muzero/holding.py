"""Exploration that holds a random action for a while, after Dabney et al. (2021).

Noise that is drawn afresh at each step averages out, and never builds up the momentum that a
distant goal may need.
"""

import numpy as np

from deadreckon.agents.muzero.actions import Actions, Listed
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.runtime.draws import Rng
from deadreckon.types import StateDict

_ENOUGH_SIGNALS = 10


class HeldActions:
    """Each environment's held action.

    In the warm-up, and for as long as rewards are uninformative, every step is held, for a length
    n that is drawn in proportion to 1 / n. Afterwards it is 1 / n ** 2, so that most holds just
    try one other action.
    """

    def __init__(self, actions: Actions, config: MuZeroConfig) -> None:
        self._actions, self._config = actions, config
        self._lengths = np.arange(1, config.longest_hold + 1)
        self._held: np.ndarray | None = None
        self._left = np.zeros(0, np.int64)
        self._first_reward: float | None = None
        self._signals = 0

    def observe(self, reward: np.ndarray, terminated: np.ndarray) -> None:
        """Count informative steps: a reward unlike the first, or a termination with a reward."""
        if self._first_reward is None:
            self._first_reward = float(reward[0])
        self._signals += int(((reward != self._first_reward) | (terminated & (reward != 0))).sum())

    def replace(
        self,
        chosen: np.ndarray,
        first: np.ndarray,
        legal: np.ndarray | None,
        rng: Rng,
        step: int,
    ) -> np.ndarray:
        """The `chosen` actions [B, ...], with the held ones in their place.

        A hold ends with its episode, or when its action is not `legal`.
        """
        count, (share, length_probs) = len(chosen), self._schedule(step)
        if share <= 0:
            return chosen
        if self._held is None:
            self._held, self._left = chosen.copy(), np.zeros(count, np.int64)
        self._left[first] = 0
        # As in Ape-X, some environments explore much and others hardly, about a mean of `share`.
        shares = share + min(share, 1 - share) * ((2 * np.arange(count) + 1) / count - 1)
        start_probs = shares / (shares + (1 - shares) * (length_probs @ self._lengths))
        starts = (self._left == 0) & (rng.random(count) < start_probs)
        if new := int(starts.sum()):
            self._held[starts] = self._actions.random(rng, (new,))
            self._left[starts] = rng.choice(self._lengths, new, p=length_probs)
        if legal is not None and isinstance(self._actions, Listed):
            self._left *= self._actions.allows(legal, self._held)
        action, holding = chosen.copy(), self._left > 0
        action[holding] = self._held[holding]
        self._left -= holding
        return action

    def _schedule(self, step: int) -> tuple[float, np.ndarray]:
        """The share of steps to hold, and the probability of each length."""
        config = self._config
        progress = (step - config.warmup) / (config.hold_steps or config.steps)
        uninformed = self._signals < _ENOUGH_SIGNALS and progress < 1 / 2
        all_random = (progress <= 0 or uninformed) and not config.pretrained
        length_probs = 1 / self._lengths ** (1 if all_random else 2)
        falling = min(config.hold, max(config.least_hold, config.hold * (1 - progress)))
        share = 1 if all_random else falling
        return share, length_probs / length_probs.sum()

    def state_dict(self) -> StateDict:
        seen = {"first_reward": self._first_reward, "signals": self._signals}
        return {"held": self._held, "left": self._left, **seen}

    def load_state_dict(self, state: StateDict) -> None:
        self._held = None if state["held"] is None else state["held"].copy()
        self._left = state["left"].copy()
        self._first_reward, self._signals = state["first_reward"], state["signals"]
