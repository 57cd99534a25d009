"""A search as Optuna keeps it: which settings to try next, and which trials to prune.

Every change to the database is one transaction, or can be made again. Sampling and pruning work on
a copy in memory, with a seed for each trial, so they depend only on the trials before.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import numpy as np
import optuna
from optuna import distributions
from optuna.trial import FrozenTrial, TrialState, create_trial
from sqlalchemy.exc import DatabaseError

from deadreckon import files
from deadreckon.errors import InputError
from deadreckon.run.config import differences
from deadreckon.sweep.space import Choices, Draw, Interval, Space
from deadreckon.types import Record

FILE = "trials.db"
_NAME = "sweep"
_UNPRUNED_TRIALS = 5
_REDRAWS = 20_000

State = Literal["running", "finished", "pruned", "failed"]
_STATES: dict[State, TrialState] = {
    "running": TrialState.RUNNING,
    "finished": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}


@dataclasses.dataclass(frozen=True)
class Trial:
    number: int
    draw: Draw
    state: State = "running"
    score: float | None = None  # The mean validation score of its seeds, once it has finished.


class OptunaStudy:
    """Optuna maximises, so scores of which lower is better are stored negated."""

    def __init__(
        self,
        folder: Path,
        space: Space,
        seeds: Sequence[int],
        terms: Record,
        may_change: Callable[[Record], Collection[str]],
    ) -> None:
        """`terms` make trials comparable. Given the stored ones, `may_change` names exceptions."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._space, self._seeds, path = space, seeds, folder / FILE
        self._distributions = {name: _distribution(axis) for name, axis in space.items()}
        if not path.exists():
            _create(path, terms)
        try:
            self._storage = _open(path)
            self._study = optuna.load_study(study_name=_NAME, storage=self._storage)
            before = self._study.user_attrs["terms"]
        except (optuna.exceptions.OptunaError, DatabaseError, KeyError) as error:
            raise InputError(f"{path} is damaged, or holds no search of ours.") from error
        if changes := differences(before, terms, may_change(before)):
            raise InputError(
                f"{folder} holds another search: {'; '.join(changes)}. Repeat the earlier "
                "command to continue it, or choose another --dir."
            )
        self._sign = self._study.user_attrs.get("sign", 1)

    @property
    def trials(self) -> list[Trial]:
        states = {theirs: ours for ours, theirs in _STATES.items()}
        return [
            Trial(
                one.number,
                {name: one.params[name] for name in self._space},
                states[one.state],
                self._sign * one.value if one.state == TrialState.COMPLETE else None,
            )
            for one in self._study.get_trials(deepcopy=False)
        ]

    @property
    def best(self) -> Trial | None:
        """Of equal trials, the earliest."""
        finished = [trial for trial in self.trials if trial.score is not None]
        return max(finished, key=lambda trial: self._sign * trial.score, default=None)

    def ask(self) -> Trial | None:
        """Record a new trial, with settings that no other has. None if none can be found."""
        tried = [trial.draw for trial in self.trials]
        seed = int(np.random.SeedSequence([*self._seeds, len(tried)]).generate_state(1)[0])
        sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        draw = self._draw(self._copy(sampler))
        # Among few values, TPE soon suggests the best again, which would only repeat its runs.
        at_random = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        for _ in range(_REDRAWS):
            if draw not in tried:
                self._study.add_trial(self._frozen(draw, TrialState.RUNNING))
                return Trial(len(tried), draw)
            draw = self._draw(at_random)
        return None

    def pruned_at(self, curve: Mapping[int, float], steps: Sequence[int]) -> int | None:
        """The first of `steps` by which the curve's best is below the finished trials' median."""
        pruner = optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS)
        for step in steps:
            so_far = {at: self._sign * score for at, score in curve.items() if at <= step}
            trial = create_trial(state=TrialState.RUNNING, intermediate_values=so_far)
            if pruner.prune(self._study, trial):
                return step
        return None

    def tell(self, trial: Trial, curve: Mapping[int, float], lower_is_better: bool = False) -> None:
        """Record how a trial ended. A finished one also says which way is better."""
        if trial.score is not None:
            self._sign = -1 if lower_is_better else 1
            self._study.set_user_attr("sign", self._sign)
        study_id = self._storage.get_study_id_from_name(_NAME)
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
        for step, score in curve.items():
            self._storage.set_trial_intermediate_value(trial_id, step, self._sign * score)
        value = None if trial.score is None else self._sign * trial.score
        self._study.tell(trial.number, value, _STATES[trial.state])

    def _copy(self, sampler: optuna.samplers.BaseSampler) -> optuna.Study:
        """TPE ignores failed trials. As pruned ones without a score, they count as the worst."""
        copy = optuna.create_study(direction="maximize", sampler=sampler)
        for one in self._study.get_trials(deepcopy=False):
            has_failed = one.state == TrialState.FAIL
            copy.add_trial(self._frozen(one.params, TrialState.PRUNED) if has_failed else one)
        return copy

    def _draw(self, study: optuna.Study) -> Draw:
        drawn = study.ask(self._distributions).params
        return {
            name: axis.rounded(drawn[name]) if isinstance(axis, Interval) else drawn[name]
            for name, axis in self._space.items()
        }

    def _frozen(self, draw: Draw, state: TrialState) -> FrozenTrial:
        return create_trial(state=state, params=draw, distributions=self._distributions)


def _distribution(axis: Interval | Choices) -> distributions.BaseDistribution:
    if isinstance(axis, Choices):
        return distributions.CategoricalDistribution(list(axis.values))
    if math.isfinite(axis.size):
        return distributions.IntDistribution(int(axis.low), int(axis.high), log=axis.log)
    return distributions.FloatDistribution(axis.low, axis.high, log=axis.log)


def _open(path: Path) -> optuna.storages.RDBStorage:
    return optuna.storages.RDBStorage(
        f"sqlite:///file:{quote(quote(str(path.absolute())))}?uri=true"
    )


def _create(path: Path, terms: Record) -> None:
    """Making the tables takes many transactions, so the file gets its name when they are done."""
    with files.replacing(path) as scratch:
        storage = _open(scratch)
        study = optuna.create_study(study_name=_NAME, storage=storage, direction="maximize")
        study.set_user_attr("terms", terms)
        storage.engine.dispose()
