"""Hindsight experience replay (Andrychowicz et al., 2017), as a transform of windows."""

import logging
from collections.abc import Callable

import numpy as np
import torch

from deadreckon.arrays import host
from deadreckon.envs.step import Step
from deadreckon.replay.source import ReplaySource, Window
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.types import StateDict

_FURTHEST = 50  # Steps ahead, from which a goal is taken.
_CANDIDATES = 6  # For each window that is to be replaced.
_log = logging.getLogger("deadreckon")


class Hindsight:
    """Gives a `share` of the windows a goal that their episode went on to achieve.

    Args:
        rewards: (achieved, desired) to the rewards [B] of those goals.
    """

    def __init__(self, rewards: Callable[[Nested, Nested], np.ndarray], share: float) -> None:
        self._rewards, self._share = rewards, share
        self._ends_at_goal = True  # Until an episode is seen to go on from its goal.
        self.is_sound = True
        """False once a step has paid something else than `rewards` says."""

    def observe(self, step: Step) -> None:
        if not self.is_sound:
            return
        achieved, desired = (step.next_observation[f"{k}_goal"] for k in ("achieved", "desired"))
        # Some simulators lose an episode's last observation.
        going = ~host(step.terminated | step.truncated) & (step.valid is None or host(step.valid))
        try:
            reward, reached = self._judged(achieved, desired)
        except Exception as error:
            self._give_up(f"compute_reward raises {error!r} when it is given no info")
            return
        if not np.allclose(reward[going], host(step.reward)[going], 1e-3, 1e-5):
            self._give_up("a step paid something else than compute_reward says")
        self._ends_at_goal &= not (reached & going).any()

    def sample(self, source: ReplaySource, count: int, length: int) -> Window:
        """As `source.sample`. Each window has its `goal`, and the rewards and the end for that."""
        if not self.is_sound:
            return source.sample(count, length)
        window, is_new = self._with_goals(source, count, length)
        if source.priorities is None and (idle := (~is_new).nonzero()[count // 4 :, 0]).numel():
            # Where little moves, most later goals have been reached already, and teach nothing.
            others, is_new = self._with_goals(source, _CANDIDATES * len(idle), length)
            better = is_new.nonzero()[: len(idle), 0]
            rows = idle[: len(better)]
            nested.apply(lambda old, new: old.index_copy_(0, rows, new[better]), window, others)
        changed = torch.rand(count, device=source.device) < self._share
        real = _goals(source, window.rows[:, 0], "desired")
        goal = nested.where(changed, window.goal, real)
        achieved = _goals(source, window.rows[:, 1:], "achieved")
        wanted = nested.apply(lambda leaf: leaf.repeat_interleave(length, 0), goal)
        judged = nested.to_device(self._judged(achieved, wanted), source.device)
        reward, reached = (each.view(count, length) for each in judged)
        within = torch.arange(length, device=source.device) < window.length[:, None]
        window = window._replace(reward=nested.where(changed, reward * within, window.reward))
        window = window._replace(goal=goal, relabelled=changed)
        return (
            self._ended(window, reached & within, real, achieved) if self._ends_at_goal else window
        )

    def state_dict(self) -> StateDict:
        return {"ends_at_goal": self._ends_at_goal, "is_sound": self.is_sound}

    def load_state_dict(self, state: StateDict) -> None:
        self._ends_at_goal, self.is_sound = state["ends_at_goal"], state["is_sound"]

    def _with_goals(
        self, source: ReplaySource, count: int, length: int
    ) -> tuple[Window, torch.Tensor]:
        """Windows with a later goal, and whether each begins anywhere but at that goal."""
        window = source.sample(count, max(length, _FURTHEST))
        steps = 1 + (torch.rand(count, device=source.device) * window.length).long()
        goal = _goals(source, window.rows.gather(1, steps[:, None]), "achieved")
        reached = self._judged(_goals(source, window.rows[:, 0], "achieved"), goal)[1]
        return window.cut(length)._replace(goal=goal), nested.to_device(~reached, source.device)

    def _ended(self, window: Window, reached: torch.Tensor, real: Nested, seen: Nested) -> Window:
        """A relabelled episode ends at its new goal, and no longer at its real one."""
        changed, ended = window.relabelled, window.terminated
        if ended.any():
            last = nested.take(seen, np.s_[reached.shape[1] - 1 :: reached.shape[1]])
            ended = ended & ~(changed & torch.as_tensor(self._judged(last, real)[1]).to(ended))
        arrives, step = (reached & changed[:, None]).max(1)
        shorter = window.ending(torch.where(arrives, step + 1, window.length))
        return shorter._replace(terminated=ended | arrives)

    def _judged(self, achieved: Nested, desired: Nested) -> tuple[np.ndarray, np.ndarray]:
        """The rewards, and whether each is as high as it is right at the goal."""
        both = nested.concatenate([(achieved, desired), (desired, desired)])
        reward, best = self._rewards(*both).reshape(2, -1)
        return reward, reward >= best

    def _give_up(self, why: str) -> None:
        _log.warning("Goals are not relabelled in hindsight, because %s.", why)
        self.is_sound = False


def _goals(source: ReplaySource, rows: torch.Tensor, kind: str) -> Nested:
    return nested.take(source.observations(rows.ravel())[f"{kind}_goal"], np.s_[:, 0])
