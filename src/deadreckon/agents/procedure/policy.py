"""Planning: sample by projected diffusion, let the samples vote, and say how sure that is."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from deadreckon.agents.procedure.config import ProcedureConfig
from deadreckon.agents.procedure.conformal import Calibration, never_empty
from deadreckon.agents.procedure.distribution import Distribution, Pooling
from deadreckon.agents.procedure.model import HEIGHT, Model, softmax
from deadreckon.agents.procedure.prediction import PlanSet, Prediction, Sets, named
from deadreckon.data.procedures.videos import checked_features
from deadreckon.data.procedures.windows import ROWS, PlanWindows
from deadreckon.diffusion import sample
from deadreckon.errors import InputError, unknown
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import generator
from deadreckon.types import Spec

_CHUNK = 200_000  # Numbers denoised at once: few enough to stay in a CPU's cache.
_SHARPNESSES, _PRIORS = (0.4, 0.55, 0.7, 0.85, 1.0), (0.0, 0.15, 0.3, 0.45, 0.6, 0.8)


class Forecast(NamedTuple):
    """For one start and goal."""

    distribution: Distribution
    samples: np.ndarray  # [N, T]: the plans at which the samples ended.
    tasks: np.ndarray  # [K] probabilities.


class ProcedurePlanner(nn.Module):
    mean: Tensor
    deviation: Tensor
    transitions: Tensor
    exponents: Tensor  # Of the votes, and of the transition prior.

    def __init__(self, config: ProcedureConfig, spec: Spec) -> None:
        super().__init__()
        self.config, self.horizon, self.width = config, config.horizon, spec["width"]
        self.actions, self.tasks = list(spec["actions"]), list(spec["tasks"])
        actions = len(self.actions)
        self.model = Model(config.model, self.width, self.horizon, actions, len(self.tasks))
        self.register_buffer("mean", torch.zeros(self.width))
        self.register_buffer("deviation", torch.ones(self.width))
        self.register_buffer("transitions", torch.zeros(actions, actions))
        prior = 0.25 if config.sampling.prior is None else config.sampling.prior
        self.register_buffer("exponents", torch.tensor([1.0, prior]))
        self.calibration = Calibration(np.zeros((0, 1 + self.horizon)), np.zeros(0, np.int64))

    def get_extra_state(self) -> dict[str, np.ndarray]:
        """Not in buffers, whose size would have to be known before loading."""
        return vars(self.calibration)

    def set_extra_state(self, state: dict[str, np.ndarray]) -> None:
        self.calibration = Calibration(**state)

    def plan(
        self,
        start: ArrayLike,
        goal: ArrayLike,
        *,
        top: int = 5,
        level: float | None = None,
        task: str | None = None,
        known: Mapping[int, str] | None = None,
    ) -> Prediction:
        """The steps from `start` to `goal`. The same question always gets the same answer.

        Args:
            start, goal: Three feature rows [3, width], or those rows end to end, or one row.
            top: How many plans to rank.
            level: The coverage of the sets. The default is the run's.
            task: The task, if you know it.
            known: Steps that you know, by position: {0: "boil water", -1: "stir"}.
        """
        if top < 1:
            raise InputError(f"top must be at least 1, not {top}.")
        given = np.full((1, self.horizon), -1)
        for position, name in (known or {}).items():
            if position not in range(-self.horizon, self.horizon):
                raise InputError(f"A plan of {self.horizon} steps has no position {position}.")
            given[0, position] = _index("step", name, self.actions)
        chosen = None if task is None else np.array([_index("task", task, self.tasks)])
        ends = self._observation("start", start), self._observation("goal", goal)
        ((distribution, _, tasks),) = self.forecast(*ends, task=chosen, known=given)
        sets = None if known or task else self._sets(distribution, level)
        plans = named(distribution.best(top), self.actions)
        return Prediction(plans, self.tasks[tasks.argmax()], float(tasks.max()), sets)

    def forecast(
        self,
        start: np.ndarray,
        goal: np.ndarray,
        *,
        task: np.ndarray | None = None,
        known: np.ndarray | None = None,
    ) -> Iterator[Forecast]:
        """Many problems by index: ends [B, 3, width], `task` [B], `known` [B, T] or -1 if not."""
        pool = self._pooling(*self.exponents.tolist())
        for votes, samples, tasks in self._votes(start, goal, task, known):
            yield Forecast(pool(votes), samples, tasks)

    def fit(self, train: PlanWindows) -> None:
        """Take the features' statistics and the transition counts from the training windows."""
        deviation, mean = torch.std_mean(torch.from_numpy(train.start), dim=(0, 1))
        self.mean.copy_(mean)
        # With a floor, or a feature that barely varies here would swamp the rest in a new video.
        self.deviation.copy_(deviation.clamp(min=float(deviation.mean()) / 10 or 1))
        counts = np.zeros(self.transitions.shape)
        np.add.at(counts, (train.plan[:, :-1], train.plan[:, 1:]), 1 / (self.horizon - 1))
        self.transitions.copy_(torch.from_numpy(counts))

    def fit_exponents(self, windows: PlanWindows) -> None:
        """Choose those under which the plans of these held-out windows are the most likely.

        With little data the network is overconfident and the prior adds much. With plenty, the
        network knows the transitions, and the prior would count them twice.
        """
        prior = self.config.sampling.prior
        grid = list(itertools.product(_SHARPNESSES, _PRIORS if prior is None else [prior]))
        pools, likelihoods = [self._pooling(*pair) for pair in grid], np.zeros(len(grid))
        problems = self._votes(windows.start, windows.goal, task=None, known=None)
        for (votes, *_), plan in zip(problems, windows.plan, strict=True):
            likelihoods += np.log([pool(votes).probability(plan) + 1e-300 for pool in pools])
        self.exponents.copy_(torch.tensor(grid[likelihoods.argmax()]))

    def standardised(self, start: Tensor, goal: Tensor) -> Tensor:
        """Both observations as the model takes them, [B, 2, ROWS, width]."""
        return torch.stack([start, goal], dim=1).sub_(self.mean).div_(self.deviation)

    def _pooling(self, sharpness: float, prior: float) -> Pooling:
        return Pooling(self.transitions.cpu().double().numpy(), sharpness, prior)

    def _votes(
        self, start: np.ndarray, goal: np.ndarray, task: np.ndarray | None, known: np.ndarray | None
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """What `_sample` gives, one problem at a time."""
        shape = self.config.sampling.samples, self.horizon, len(self.actions)
        # All problems share this noise, so an answer does not depend on what else was asked.
        rng = generator(self.config.seed, "plans")
        noise = rng.standard_normal(shape, dtype=np.float32)
        known = np.full((len(start), self.horizon), -1) if known is None else known
        size = max(1, _CHUNK // noise.size)
        for first in range(0, len(start), size):
            chunk = nested.take((start, goal, task, known), slice(first, first + size))
            found = self._sample(*nested.to_device((noise, *chunk), self.mean.device))
            yield from zip(*nested.to_numpy(found), strict=True)

    @torch.no_grad()
    def _sample(
        self, noise: Tensor, start: Tensor, goal: Tensor, task: Tensor | None, known: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Votes [B, N, T, A], sampled plans [B, N, T] and task probabilities [B, K]."""
        model, count, steps = self.model, len(noise), self.config.sampling.steps
        task_logits, context = model.observe(self.standardised(start, goal))
        if not (task_logits.isfinite().all() and context.isfinite().all()):
            raise InputError("These features are too large for the model: it gives no number.")
        tasks = task_logits.softmax(-1)
        if task is not None:
            tasks = nn.functional.one_hot(task, len(self.tasks)).float()
        # Stratified sampling of the task, so that the classifier's uncertainty reaches the plans.
        quantiles = (torch.arange(count, device=tasks.device) + 0.5) / count
        drawn = (tasks.cumsum(-1)[:, None, :-1] < quantiles[:, None]).sum(-1)
        context = (context[:, None] + model.task(drawn)).flatten(0, 1)
        known = known.repeat_interleave(count, dim=0)
        given = known >= 0
        fixed, estimates = model.encode(known[given]), []

        def project(plans: Tensor) -> Tensor:
            return plans.index_put_((given,), fixed)

        def denoise(noisy: Tensor, level: Tensor) -> Tensor:
            estimates.append(softmax(model(noisy, level[:, None] * ~given, context)))
            return HEIGHT * estimates[-1]

        noise = noise.repeat(len(start), 1, 1)
        plans = sample(model.diffusion, denoise, noise, steps=steps, project=project).argmax(-1)
        # Votes are an early estimate, which has picked a mode but is not yet overconfident.
        votes = estimates[steps // 4].index_put_((given,), fixed / HEIGHT)
        return votes.unflatten(0, (-1, count)), plans.unflatten(0, (-1, count)), tasks

    def _sets(self, distribution: Distribution, level: float | None) -> Sets:
        calibration, strict = self.calibration, self.config.conformal.strict
        level = self.config.conformal.level if level is None else level
        calibration.warn_if_too_few(level)
        whole, *floors = never_empty(calibration.floors(level, strict), distribution)
        steps = [
            {self.actions[a]: float(row[a]) for a in np.argsort(-row) if row[a] >= floor}
            for row, floor in zip(distribution.marginals, floors, strict=True)
        ]
        plans = PlanSet(distribution, whole, self.actions)
        return Sets(level, calibration.guarantee(level, strict), calibration.videos, plans, steps)

    def _observation(self, which: str, values: ArrayLike) -> np.ndarray:
        try:
            rows = np.squeeze(checked_features(nested.to_numpy(values)))
        except InputError as error:
            raise InputError(f"The {which} features are unusable. {error}") from error
        full = np.zeros((ROWS, self.width), np.float32)
        if rows.shape in (full.squeeze().shape, (full.size,), full[0].squeeze().shape):
            return (full + rows.reshape(-1, self.width))[None]
        raise InputError(
            f"The {which} features have shape {np.shape(values)}. This planner takes {ROWS} rows "
            f"of width {self.width}, or one."
        )


def _index(kind: str, name: str, names: Sequence[str]) -> int:
    if name not in names:
        raise unknown(kind, str(name), names)
    return names.index(name)
