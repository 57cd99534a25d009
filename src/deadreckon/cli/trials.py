"""deadreckon sweep AGENT --trials N --grid lr=1e-4..1e-2:log --dir DIR [flags]"""

import argparse
import collections
import itertools
import math
import shlex
import statistics
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from deadreckon.config.recipe import Recipe
from deadreckon.config.settings import with_full_paths
from deadreckon.config.training import TrainConfig
from deadreckon.errors import RESUMABLE, InputError, require
from deadreckon.redaction import redact, redact_command
from deadreckon.run import folder as folders
from deadreckon.run.config import plain_config
from deadreckon.sweep import grid, local
from deadreckon.sweep.job import Job
from deadreckon.sweep.space import Space, check_space, settings_of
from deadreckon.sweep.trials import Trials
from deadreckon.train.launch import LaunchPlan
from deadreckon.train.results import SCORING, read_summary
from deadreckon.types import Settings
from deadreckon.wording import counted, number, printable, typed

if TYPE_CHECKING:
    from deadreckon.sweep.study import OptunaStudy, Trial

_VALIDATING = "eval_every", "eval_episodes"
_FRESH_SEEDS = 5


class Search:
    """`settings` are those of every run, which `flags` and the config file gave.

    `plan` makes one run from a trial's values, the name of its folder, and a seed.
    """

    def __init__(
        self,
        recipe: Recipe,
        space: Space,
        settings: Settings,
        plan: Callable[[Settings, str, int], LaunchPlan],
        options: argparse.Namespace,
        flags: list[str],
    ) -> None:
        self._recipe, self._settings, self._plan = recipe, settings, plan
        self._space = dict(sorted(space.items()))  # So that the order of the axes changes no draw.
        self._options, self._flags = options, flags
        self._total = int(min(options.trials, math.prod(axis.size for axis in space.values())))

    def run(self) -> int:
        options, configs = self._options, self._check()
        require("optuna", "tune")
        if self._total < options.trials:
            print(f"These values allow only {self._total} different trials.")
        if options.prune and all(config.eval_every >= config.steps for config in configs):
            print("No trial can be pruned, as eval_every leaves no validation before the end.")
        if options.dry_run:
            axes = " ".join(f"{name}={axis}" for name, axis in self._space.items())
            print(printable(f"Up to {self._total} trials of {axes}."))
            return 0
        lock = folders.lock(options.dir)
        try:
            study = self._open()
            self._total = max(self._total, len(study.trials))
            ended = sum(trial.state != "running" for trial in study.trials)
            at_once = options.jobs or local.room_for(configs)
            print(
                f"{counted(self._total, 'trial')} in {typed(options.dir)}: {ended} "
                f"ended, {self._total - ended} to do, {at_once} at a time.",
                flush=True,
            )
            trials = Trials(study, self._total, self._jobs_of, self._tell, prune=options.prune)
            local.run_here(trials.next_job, at_once, trials.on_end, trials.should_stop)
            return self._summarise(study)
        finally:
            lock.release()

    def _check(self) -> list[TrainConfig]:
        """Refuse what no trial could run with. Returns configs from the edges of the space."""
        if not self._space:
            raise InputError(
                "--trials needs something to search, such as --grid lr=1e-4..1e-2:log."
            )
        if "env" in self._space and self._space["env"].size > 1:
            raise InputError("Scores on different environments do not compare. Search each apart.")
        for name, axis in self._space.items():
            if redact(values := {name: axis.extremes}) != values:
                raise InputError(f"A search stores its values, so {name} cannot hold a secret.")
        grid.check_size(self._total * len(self._options.seeds))
        configs: list[TrainConfig] = []

        def check(values: Settings) -> None:
            configs.extend(job.config for job in self._jobs(values, ".unused"))

        check_space(self._space, check)
        return configs

    def _open(self) -> "OptunaStudy":
        from deadreckon.sweep.study import OptunaStudy

        options, recipe = self._options, self._recipe
        fixed = {name: axis.extremes[0] for name, axis in self._space.items() if axis.size == 1}
        config = with_full_paths(recipe.configure({**self._settings, **fixed}, smoke=options.smoke))
        terms = {
            **plain_config(config),
            "agent": options.agent,
            "--seeds": list(options.seeds),
            "--grid": {name: str(axis) for name, axis in self._space.items()},
        }

        def may_change(before: Settings) -> list[str]:
            free = recipe.may_change(before, terms)
            return [*(name for name in free if name not in (*SCORING, *_VALIDATING)), *self._space]

        return OptunaStudy(options.dir, self._space, options.seeds, terms, may_change)

    def _jobs_of(self, trial: "Trial") -> list[Job]:
        return self._jobs(settings_of(self._space, trial.draw), f"trial-{trial.number}")

    def _jobs(self, values: Settings, name: str) -> list[Job]:
        plans = [self._plan(values, name, seed) for seed in self._options.seeds]
        if not all(plan.config.eval_every for plan in plans):
            raise InputError(
                "Trials are chosen on validation, so eval_every cannot be 0. Set --eval-every."
            )
        return [Job(self._options.agent, plan.config, plan.folder) for plan in plans]

    def _tell(self, trial: "Trial", why: str) -> None:
        line = f"trial-{trial.number:<{len(str(self._total - 1))}}  {trial.state:<8}"
        line += f"  {printable(shlex.join(_words(trial)))}"
        if trial.state == "failed":
            print(f"{line}\n     {printable(why)}", flush=True)
        else:
            print(f"{line}  {why or f'validation {number(trial.score)}'}", flush=True)

    def _summarise(self, study: "OptunaStudy") -> int:
        states = collections.Counter(trial.state for trial in study.trials)
        counts: dict[str, int] = {s: states[s] for s in ("finished", "pruned", "failed")}
        counts["left to do"] = left = self._total - sum(counts.values())
        print_counts(counts)
        if left:
            print("Repeat the command to continue.")
        if best := study.best:
            self._recommend(best)
        elif not left:
            print("No trial finished. Once the cause is mended, choose another --dir.")
        return RESUMABLE if left else 0 if best else 1

    def _recommend(self, best: "Trial") -> None:
        options = self._options
        print(f"Best on validation: trial-{best.number}, {printable(shlex.join(_words(best)))}")
        line = f"Validation score {number(best.score)}."
        runs = (options.dir / f"trial-{best.number}" / f"seed-{seed}" for seed in options.seeds)
        summaries = [summary for run in runs if (summary := read_summary(run))]
        if len(summaries) == len(options.seeds):
            test = statistics.fmean(float(summary["score"]) for summary in summaries)
            line += f" Test score {number(test)}, which took no part in the choice."
        print(line)

        unused = (seed for seed in itertools.count() if seed not in options.seeds)
        words = ["deadreckon", "sweep", options.agent, *self._flags, "--grid", *_words(best)]
        words += ["--config", str(options.config)] if options.config else []
        words += ["--smoke"] * options.smoke + ["--trust"] * options.trust
        words += ["--seeds", *map(str, itertools.islice(unused, _FRESH_SEEDS))]
        folder = options.dir.resolve()
        beside = folder.with_name(f"{folder.name}-best")
        print("\nThe best of many trials is partly lucky. Train it on fresh seeds:")
        print(f"  {printable(shlex.join(redact_command(words)))} --dir {typed(beside)}")
        print(f"Next   deadreckon report {typed(options.dir)}")


def print_counts(counts: Mapping[str, int]) -> None:
    """How many runs or trials are in each state."""
    print(f"\n{', '.join(f'{n} {state}' for state, n in counts.items() if n)}.")


def _words(trial: "Trial") -> list[str]:
    return [f"{name}={value}" for name, value in trial.draw.items()]
