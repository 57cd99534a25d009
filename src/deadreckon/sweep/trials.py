"""The runs of a search's trials: which to start next, which to stop, and what came of each trial.

A trial's first seed runs alone, and may be pruned. Its other seeds follow if it gets to the end.
"""

import dataclasses
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from deadreckon.errors import InputError
from deadreckon.run.journal import read_rows
from deadreckon.sweep.job import Ending, Job
from deadreckon.train.results import mark_pruned, read_pruned, read_summary

if TYPE_CHECKING:
    from deadreckon.sweep.study import OptunaStudy, State, Trial

_GRACE = 0.25  # The share of its steps in which no run is pruned, as early scores say little.


@dataclasses.dataclass
class _OpenTrial:
    """A trial that has not ended."""

    trial: "Trial"
    jobs: list[Job]
    waiting: list[Job]
    running: int = 0
    killed: list[Job] = dataclasses.field(default_factory=list)
    failure: str = ""
    journal_size: int = 0
    checked_until: int = 0
    pruned_at: int | None = None


class Trials:
    """Hands out jobs until `total` trials have ended, and calls `on_trial` with each and why.

    `plan` gives a trial's jobs, one for each seed, or raises an InputError.
    """

    def __init__(
        self,
        study: "OptunaStudy",
        total: int,
        plan: Callable[["Trial"], list[Job]],
        on_trial: Callable[["Trial", str], None],
        *,
        prune: bool,
    ) -> None:
        self._study, self._plan, self._on_trial, self._prune = study, plan, on_trial, prune
        self._open: list[_OpenTrial] = []
        self._resumed = [trial for trial in study.trials if trial.state == "running"]
        self._unasked = total - len(study.trials)

    def next_job(self) -> Job | None:
        """None while there is nothing to start."""
        while not (ready := [one for one in self._open if one.waiting]):
            if not (trial := self._next_trial()):
                return None
            self._begin(trial)
        ready[0].running += 1
        return ready[0].waiting.pop(0)

    def should_stop(self, job: Job) -> bool:
        one = self._trial_of(job)
        return job == one.jobs[0] and self._is_pruned(one)

    def on_end(self, ending: Ending) -> None:
        job = ending.job
        one = self._trial_of(job)
        one.running -= 1
        if self.should_stop(job):
            self._end_pruned(one)
        elif ending.killed and job not in one.killed:
            # One SIGKILL says nothing about the settings. A second is likely their use of memory.
            one.killed.append(job)
            one.waiting.insert(0, job)
        else:
            if ending.state == "failed":
                one.failure = f"{ending.reason} See {job.log}."
            elif ending.state == "finished":
                self._after_finishing(one, job)
            self._end_if_done(one)

    def _next_trial(self) -> "Trial | None":
        if self._resumed:
            return self._resumed.pop(0)
        if self._unasked <= 0:
            return None
        trial = self._study.ask()
        self._unasked = self._unasked - 1 if trial else 0
        return trial

    def _begin(self, trial: "Trial") -> None:
        try:
            jobs = self._plan(trial)
        except InputError as error:
            self._open.append(one := _OpenTrial(trial, [], []))
            self._end(one, "failed", str(error))
            return
        self._open.append(one := _OpenTrial(trial, jobs, []))
        if self._is_pruned(one):
            self._end_pruned(one)
        else:
            one.waiting.append(jobs[0])  # If it has finished, its process only says so.

    def _after_finishing(self, one: _OpenTrial, job: Job) -> None:
        if _validation(job.folder) is None:
            one.failure = f"{job.folder} has no finite validation score, so it cannot be ranked."
        elif job == one.jobs[0]:
            one.waiting += [other for other in one.jobs[1:] if _validation(other.folder) is None]

    def _end_if_done(self, one: _OpenTrial) -> None:
        if one.failure:
            one.waiting.clear()
        if one.running or one.waiting:
            return
        if one.failure:
            self._end(one, "failed", one.failure)
            return
        scores = [score for job in one.jobs if (score := _validation(job.folder)) is not None]
        if len(scores) == len(one.jobs):  # Otherwise one was stopped, and the next launch goes on.
            self._end(one, "finished", "", statistics.fmean(scores))

    def _is_pruned(self, one: _OpenTrial) -> bool:
        """Each validation is checked in turn, so pruning does not depend on when we poll."""
        first, *others = one.jobs
        journal = first.folder / "metrics.jsonl"
        if (
            one.pruned_at is None
            and journal.exists()
            and journal.stat().st_size != one.journal_size
        ):
            one.journal_size, one.pruned_at = journal.stat().st_size, read_pruned(first.folder)
            has_passed = any(job.folder.exists() for job in others)
            if self._prune and one.pruned_at is None and not has_passed:
                curve, total = _curve(first), first.config.steps
                steps = [s for s in curve if s > one.checked_until and _GRACE * total <= s < total]
                one.pruned_at = self._study.pruned_at(curve, steps)
                one.checked_until = max(steps, default=one.checked_until)
        return one.pruned_at is not None

    def _end_pruned(self, one: _OpenTrial) -> None:
        assert one.pruned_at is not None
        mark_pruned(one.jobs[0].folder, one.pruned_at)
        self._end(one, "pruned", f"at step {one.pruned_at:,}")

    def _end(self, one: _OpenTrial, state: "State", why: str, score: float | None = None) -> None:
        trial = dataclasses.replace(one.trial, state=state, score=score)
        if state == "failed":
            self._study.tell(trial, {})
        else:
            first, last = one.jobs[0], one.pruned_at or math.inf
            curve = {step: value for step, value in _curve(first).items() if step <= last}
            summary = read_summary(first.folder) or {}
            self._study.tell(trial, curve, summary.get("lower_is_better", False))
        self._open.remove(one)
        self._on_trial(trial, why)

    def _trial_of(self, job: Job) -> _OpenTrial:
        return next(one for one in self._open if job in one.jobs)


def _curve(job: Job) -> dict[int, float]:
    """Validation scores by the step at which they were due, which a stride may have passed."""
    every, rows = job.config.eval_every, read_rows(job.folder / "metrics.jsonl")
    return {row["step"] // every * every: row["eval/score"] for row in rows if "eval/score" in row}


def _validation(folder: Path) -> float | None:
    score = (read_summary(folder) or {}).get("validation_score")
    return score if isinstance(score, int | float) and math.isfinite(score) else None
