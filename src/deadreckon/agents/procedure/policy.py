"""Planning: give every plan a probability, and say how sure that is."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from deadreckon.agents.procedure.config import ProcedureConfig
from deadreckon.agents.procedure.conformal import Calibration, never_empty
from deadreckon.agents.procedure.crf import CRF
from deadreckon.agents.procedure.distribution import PlanDistribution, Pooling, transition_prior
from deadreckon.agents.procedure.model import Denoiser, softmax
from deadreckon.agents.procedure.observations import (
    Observation,
    ObservationReader,
    narrowed,
    resized,
)
from deadreckon.agents.procedure.prediction import PlanSet, Prediction, Sets, named
from deadreckon.agents.procedure.progress import reporting
from deadreckon.data.procedures.windows import ROWS, PlanWindows
from deadreckon.errors import InputError, unknown
from deadreckon.files import PathLike
from deadreckon.nn.vision import DEFAULT_BACKBONE, VisionEncoder
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import generator
from deadreckon.types import Spec

_CHUNK = 200_000  # Numbers denoised at once: few enough to stay in a CPU's cache.
_CRF_CHUNK = 64  # Problems at once.
_TASKS = 8  # The likeliest tasks, over which the CRF's plans are mixed.
_SHARPNESSES = 0.4, 0.55, 0.7, 0.85, 1.0
_PRIORS = {"crf": (0.7, 0.85, 1.0), "diffusion": (0.0, 0.15, 0.3, 0.45, 0.6, 0.8)}
_FIRST_PRIOR = {"crf": 1.0, "diffusion": 0.25}


class Forecast(NamedTuple):
    """For one start and goal."""

    distribution: PlanDistribution
    samples: np.ndarray  # [S, T] plans.
    tasks: np.ndarray  # [K] probabilities.


class _Votes(NamedTuple):
    votes: np.ndarray  # [N, T, A]
    tasks: np.ndarray  # [K] probabilities.
    shares: np.ndarray | None  # [N]: for the CRF, the probability of each vote's task.
    samples: np.ndarray | None  # [N, T]: for diffusion, the plan at which each sample ended.


class ProcedurePlanner(nn.Module):
    mean: Tensor
    deviation: Tensor
    transitions: Tensor
    exponents: Tensor  # Of the votes, and of the transition prior.

    def __init__(self, config: ProcedureConfig, spec: Spec) -> None:
        super().__init__()
        self.config, self.horizon, self.width = config, config.horizon, spec["width"]
        self.actions, self.tasks = list(spec["actions"]), list(spec["tasks"])
        actions, context = len(self.actions), spec.get("context", 0)
        self.rows = ROWS + 2 * context
        sizes = self.width, self.rows, self.horizon, actions, len(self.tasks)
        self.model = (CRF if config.model.kind == "crf" else Denoiser)(config.model, *sizes)
        self.register_buffer("mean", torch.zeros(self.width))
        self.register_buffer("deviation", torch.ones(self.width))
        self.register_buffer("transitions", torch.zeros(actions, actions))
        prior = config.sampling.prior
        self._prior = _FIRST_PRIOR[config.model.kind] if prior is None else prior
        self.register_buffer("exponents", torch.tensor([1.0, self._prior]))
        self._uncalibrated = Calibration(np.zeros((0, 1 + self.horizon)), np.zeros(0, np.int64))
        self.calibration = self._uncalibrated
        self.narrow_scores: dict[int, np.ndarray] = {}
        """The calibration windows' scores when only this many rows are given, as by a picture."""
        self._fingerprint = spec.get("fingerprint")
        self._encoders: list[VisionEncoder] = []  # In a list, to stay out of the saved weights.
        self.observer = ObservationReader(self.width, context, config.rate, self._encoder)

    def as_loaded(self, names: Collection[str]) -> Self:
        """Apply the settings that were changed at loading, and drop a calibration that they void.

        Sets are calibrated for the last weights, and for the way in which those were sampled.
        """
        if "sampling.prior" in names and (prior := self.config.sampling.prior) is not None:
            self.exponents[1] = prior  # Loading the weights has put the run's own back.
        if any(
            name in ("step", "seed") or name.startswith(("sampling.", "model.")) for name in names
        ):
            self.calibration, self.narrow_scores = self._uncalibrated, {}
        return self

    def get_extra_state(self) -> dict[str, np.ndarray]:
        """Not in buffers, whose size would have to be known before loading."""
        return vars(self.calibration) | {f"scores_{n}": s for n, s in self.narrow_scores.items()}

    def set_extra_state(self, state: dict[str, np.ndarray]) -> None:
        self.calibration = Calibration(state["scores"], state["video"])
        self.narrow_scores = {n: state[key] for n in (1, ROWS) if (key := f"scores_{n}") in state}

    def plan(
        self,
        start: Observation,
        goal: Observation,
        *,
        top: int = 5,
        level: float | None = None,
        task: str | None = None,
        known: Mapping[int, str] | None = None,
        video: ArrayLike | PathLike | None = None,
    ) -> Prediction:
        """The steps from `start` to `goal`. The same question always gets the same answer.

        Args:
            start, goal: Pictures, or features: `rows` rows, three or one, or those end to end.
                Either may be a file. With `video` they are times, such as 3 or "1:02.5".
            top: How many plans to rank.
            level: The coverage of the sets. The default is the run's.
            task: The task, if you know it.
            known: Steps that you know, by position: {0: "boil water", -1: "stir"}.
            video: A video file, or all the features of one.
        """
        if top < 1:
            raise InputError(f"top must be at least 1, not {top}.")
        given = np.full((1, self.horizon), -1)
        for position, name in (known or {}).items():
            if position not in range(-self.horizon, self.horizon):
                raise InputError(f"A plan of {self.horizon} steps has no position {position}.")
            given[0, position] = _index("step", name, self.actions)
        chosen = None if task is None else np.array([_index("task", task, self.tasks)])
        if video is None:
            ends = [self.observer.rows("start", start), self.observer.rows("goal", goal)]
        else:
            ends = [*self.observer.rows_at(video, start, goal)]
        count, calibration = min(map(len, ends)), self.calibration
        ends = [resized(rows, self.rows)[None] for rows in ends]
        if count in self.narrow_scores:  # Fewer rows say less, so their sets have their own floors.
            calibration = Calibration(self.narrow_scores[count], calibration.video)
            ends = [narrowed(rows, count) for rows in ends]
        ((distribution, _, tasks),) = self.forecast(ends[0], ends[1], task=chosen, known=given)
        sets = None if known or task else self._sets(distribution, calibration, level)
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
        """Many problems by index: ends [B, rows, width], `task` [B], `known` [B, T] or -1."""
        pool = self._pooling(*self.exponents.tolist())
        shape = self.config.sampling.samples, 1 + self.horizon
        uniform = generator(self.config.seed, "plans").random(shape)
        for index, found in enumerate(self._votes(start, goal, task, known)):
            distribution = pool(found.votes, found.shares)
            if known is not None:
                distribution = distribution.given(known[index])
            samples = distribution.sample(uniform) if found.samples is None else found.samples
            yield Forecast(distribution, samples, found.tasks)

    def fit(self, train: PlanWindows) -> None:
        """Take the features' statistics and the transition counts from the training windows."""
        deviation, mean = torch.std_mean(torch.from_numpy(train.start), dim=(0, 1))
        self.mean.copy_(mean)
        # With a floor, or a feature that barely varies here would swamp the rest in a new video.
        self.deviation.copy_(deviation.clamp(min=float(deviation.mean()) / 10 or 1))
        counts = np.zeros(self.transitions.shape)
        np.add.at(counts, (train.plan[:, :-1], train.plan[:, 1:]), 1 / (self.horizon - 1))
        self.transitions.copy_(torch.from_numpy(counts))
        if isinstance(self.model, CRF):
            self.model.fit(*nested.to_device((train.task, train.plan), self.mean.device))

    def links(self) -> Tensor:
        """[A, A]: the transition prior under which the CRF is trained."""
        return transition_prior(self.transitions) ** self._prior

    def fit_exponents(self, windows: PlanWindows) -> None:
        """Choose those under which the plans of these held-out windows are the most likely.

        With little data the network is overconfident and the prior adds much. With plenty, the
        network knows the transitions, and the prior would count them twice.
        """
        prior = self.config.sampling.prior
        priors = _PRIORS[self.config.model.kind] if prior is None else [prior]
        grid = list(itertools.product(_SHARPNESSES, priors))
        pools, likelihoods = [self._pooling(*pair) for pair in grid], np.zeros(len(grid))
        problems = self._votes(windows.start, windows.goal, task=None, known=None)
        problems = reporting(problems, len(windows), "validating window")
        for found, plan in zip(problems, windows.plan, strict=True):
            chances = [pool(found.votes, found.shares).probability(plan) for pool in pools]
            likelihoods += np.log(np.add(chances, 1e-300))
        self.exponents.copy_(torch.tensor(grid[likelihoods.argmax()]))

    def standardised(self, start: Tensor, goal: Tensor) -> Tensor:
        """Both observations as the model takes them, [B, 2, rows, width]."""
        return torch.stack([start, goal], dim=1).sub_(self.mean).div_(self.deviation)

    def _pooling(self, sharpness: float, prior: float) -> Pooling:
        return Pooling(self.transitions.cpu().double().numpy(), sharpness, prior)

    def _votes(
        self, start: np.ndarray, goal: np.ndarray, task: np.ndarray | None, known: np.ndarray | None
    ) -> Iterator[_Votes]:
        """What `_vote` gives, one problem at a time."""
        shape = self.config.sampling.samples, self.horizon, len(self.actions)
        # All problems share this noise, so an answer does not depend on what else was asked.
        rng = generator(self.config.seed, "plans")
        noise = rng.standard_normal(shape, dtype=np.float32)
        known = np.full((len(start), self.horizon), -1) if known is None else known
        size = _CRF_CHUNK if isinstance(self.model, CRF) else max(1, _CHUNK // noise.size)
        for first in range(0, len(start), size):
            chunk = nested.take((start, goal, task, known), slice(first, first + size))
            given = nested.to_device((noise, *chunk), self.mean.device)
            found = nested.to_numpy(self._vote(*given))
            for index in range(len(found[0])):
                yield _Votes(*nested.take(found, index))

    @torch.no_grad()
    def _vote(
        self, noise: Tensor, start: Tensor, goal: Tensor, task: Tensor | None, known: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """The fields of `_Votes`, for a batch of problems."""
        task_logits, context = self.model.observe(self.standardised(start, goal))
        if not (task_logits.isfinite().all() and context.isfinite().all()):
            raise InputError("These features are too large for the model: it gives no number.")
        tasks = task_logits.softmax(-1)
        if task is not None:
            tasks = nn.functional.one_hot(task, len(self.tasks)).float()
        if isinstance(self.model, CRF):
            shares, likeliest = tasks.topk(min(_TASKS, len(self.tasks)))
            return softmax(self.model(context, likeliest)), tasks, shares, None
        votes, samples = self.model.vote(context, tasks, known, noise, self.config.sampling.steps)
        return votes, tasks, None, samples

    def _encoder(self) -> VisionEncoder:
        """Loaded when first needed, and only by the name in the config, which needed consent."""
        if self._fingerprint is None:
            raise InputError(
                "This planner was trained on features, so it has no encoder for pictures or video "
                "files. Give it features that were made in the same way, as .npy or .mat."
            )
        if not self._encoders:
            encoder = VisionEncoder(self.config.encoder or DEFAULT_BACKBONE)
            if not encoder.matches(self._fingerprint):
                raise InputError(f"{encoder.name} is not the encoder this planner was trained on.")
            self._encoders.append(encoder)
        return self._encoders[0].to(self.mean.device)

    def _sets(
        self, distribution: PlanDistribution, calibration: Calibration, level: float | None
    ) -> Sets:
        strict = self.config.conformal.strict
        level = self.config.conformal.level if level is None else level
        calibration.warn_if_too_few(level)
        best, marginals = distribution.best(1).probabilities[0], distribution.marginals
        whole, *floors = never_empty(calibration.floors(level, strict), best, marginals)
        steps = [
            {self.actions[a]: float(row[a]) for a in np.argsort(-row) if row[a] >= floor}
            for row, floor in zip(marginals, floors, strict=True)
        ]
        plans = PlanSet(distribution, whole, self.actions)
        return Sets(level, calibration.guarantee(level, strict), calibration.videos, plans, steps)


def _index(kind: str, name: str, names: Sequence[str]) -> int:
    if name not in names:
        raise unknown(kind, str(name), names)
    return names.index(name)
