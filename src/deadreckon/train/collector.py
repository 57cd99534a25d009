"""The one loop in which a policy meets an environment: for training, evaluation and video."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from deadreckon.arrays import host
from deadreckon.envs.infos import Infos
from deadreckon.envs.step import Step
from deadreckon.envs.vector import Envs
from deadreckon.errors import RunError
from deadreckon.policy.base import check_finite
from deadreckon.runtime import nested
from deadreckon.runtime.draws import Rng, of_rows
from deadreckon.runtime.nested import Nested
from deadreckon.train.agent import Decision
from deadreckon.types import StateDict, Values


class Collector:
    """Holds what lasts from one step to the next: the policy's carry and its random numbers.

    Args:
        act: (timestep, carry, rng, ...) to the fields of a `Decision`, in tensors on `device`.
        log_info: Names in the infos to add up, over each step and each episode.
    """

    def __init__(
        self,
        envs: Envs,
        act: Callable[..., tuple],
        rng: Rng,
        device: torch.device,
        log_info: Sequence[str] = (),
    ) -> None:
        self._envs, self._act, self._rng, self._device = envs, act, rng, device
        self._carry: Nested = None
        self._sums = {name: np.zeros(len(envs)) for name in log_info}
        self.episode_sums: dict[str, np.ndarray] = self._sums
        """For each of `log_info`, its sum over each row's episode so far."""
        self.found_info: set[str] = set()
        """Those of `log_info` that an info has had."""

    @torch.no_grad()
    def step(self, *arguments: object) -> tuple[Step, Values]:
        """One step of every row, in tensors, and what to log about it. `act` gets `arguments`."""
        envs, rows = self._envs, self._envs.rows
        timestep = envs.timestep.to(self._device)
        decision = Decision(*self._act(timestep, self._carry, self._rng, *arguments))
        check_finite(decision.action)
        taken, carry, self._carry = envs.step(decision.action), self._carry, decision.carry
        values = {**decision.metrics, **self._episode_values(taken, rows)}
        if len(envs.rows) < len(rows):  # In evaluation, a copy leaves when its episode is over.
            left = np.flatnonzero(np.isin(rows, envs.rows))
            self._carry, self._rng = nested.take(self._carry, left), of_rows(self._rng, left)
        arrays = nested.to_device(taken[:_ARRAYS], self._device)
        return Step._make((*arrays, decision.extras, *taken[_ARRAYS + 1 : -1], carry)), values

    def state_dict(self) -> StateDict:
        return {"carry": self._carry, "rng": self._rng.bit_generator.state, "sums": self._sums}

    def load_state_dict(self, state: StateDict) -> None:
        self._carry = nested.to_device(state["carry"], self._device)
        self._rng.bit_generator.state = state["rng"]
        self._sums |= {k: v.copy() for k, v in state["sums"].items() if k in self._sums}

    def _episode_values(self, step: Step, rows: list[int]) -> Values:
        values = {}
        if step.returns:
            values["episode/return"] = sum(step.returns) / len(step.returns)
            values["episode/length"] = sum(step.lengths) / len(step.lengths)
        if step.successes:
            values["episode/success_rate"] = sum(step.successes) / len(step.successes)
        for name, sums in self._sums.items():
            valid = True if step.valid is None else host(step.valid)
            numbers, present = _numbers(step, name)
            sums[rows] = np.where(host(step.first) & valid, 0, sums[rows]) + numbers * valid
            if (present := present & valid).any():
                self.found_info.add(name)
                values[f"info/{name}"] = float(numbers[present].mean())
            if step.finished and name in self.found_info:
                values[f"episode/info/{name}"] = float(sums[rows][step.finished].mean())
        return values


_ARRAYS = Step._fields.index("extras")


def _numbers(step: Step, name: str) -> tuple[np.ndarray, np.ndarray]:
    """What each row's info has under `name`, or 0, and whether it has it."""
    count = len(step.info)
    infos = step.info if isinstance(step.info, Infos) else Infos(step.info, count)
    values, present = infos.column(name) or (0.0, np.zeros(count, bool))
    try:
        numbers = host(values).astype(float)
        numbers = np.broadcast_to(numbers if numbers.size == 1 else numbers.reshape(count), count)
    except (TypeError, ValueError):
        raise RunError(
            f"log_info needs one number a step, and {name!r} is {values!r:.60}."
        ) from None
    present = present & np.isfinite(numbers)
    return np.where(present, numbers, 0), present
