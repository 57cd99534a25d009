"""The one loop that trains every agent."""

import contextlib
import dataclasses
import logging
import shlex
from collections.abc import Iterator
from pathlib import Path

import torch

from deadreckon import files
from deadreckon.config.recipe import Recipe
from deadreckon.config.settings import FINGERPRINT, RESOLVED
from deadreckon.config.sizes import refusing_what_does_not_fit
from deadreckon.config.training import AlreadyLoaded, LearnerConfig, TrainConfig
from deadreckon.errors import RunError, Stopped
from deadreckon.imports import Reference
from deadreckon.policy.saved import save_policy
from deadreckon.policy.trust import reach_of, reach_of_agent, remember
from deadreckon.run import folder as folders
from deadreckon.run.config import plain_config, refuse_redacted
from deadreckon.run.loops import is_due
from deadreckon.run.run import Run
from deadreckon.run.trackers import TensorBoard, Tracker, WandB
from deadreckon.runtime import nested, ranks
from deadreckon.runtime.devices import pick_device
from deadreckon.runtime.seeds import seed_all
from deadreckon.train import media
from deadreckon.train.best import Validator
from deadreckon.train.fingerprint import Fingerprint, is_current
from deadreckon.train.progress import Progress
from deadreckon.train.protocols import Experiment
from deadreckon.train.results import SCORING
from deadreckon.train.resuming import finished_summary, may_change
from deadreckon.types import Record

_log = logging.getLogger("deadreckon")


@dataclasses.dataclass(frozen=True)
class Trained:
    folder: Path
    summary: Record
    already: bool = False  # Whether the run had finished before this call.


def train(
    name: str, recipe: Recipe, config: TrainConfig, folder: Path, *, fresh: bool = False
) -> Trained:
    """Start, resume or extend the run of agent `name` in `folder`, and see it to its end."""
    remember([*reach_of_agent(name), *reach_of(config)])
    summary = (
        None if fresh else ranks.on_main(lambda: finished_summary(name, recipe, config, folder))
    )
    if summary and ranks.on_main(lambda: is_current(config, folder)):
        return Trained(folder, summary, already=True)
    refuse_redacted(vars(config))
    trackers, device = _trackers(config), pick_device(config.device)
    torch.set_num_threads(config.threads)
    seed_all(config.seed, deterministic=device.type == "cuda")
    resumes = not fresh and ranks.on_main(lambda: folders.checkpoint_steps(folder))
    if resumes and isinstance(config, LearnerConfig) and config.pretrained:
        config = dataclasses.replace(config, pretrained=AlreadyLoaded(config.pretrained))
    fingerprint = ranks.on_main(lambda: Fingerprint(config, None if fresh else folder))
    # The experiment comes first, so that bad input leaves no folder behind.
    with refusing_what_does_not_fit():
        experiment = recipe.experiment(config, device)
    with contextlib.closing(experiment):
        stored = {"agent": name, **plain_config(config)}
        if hasattr(experiment, RESOLVED):
            stored[RESOLVED] = getattr(experiment, RESOLVED)
        data = getattr(experiment, FINGERPRINT, {})
        stored[FINGERPRINT] = ranks.on_main(lambda: fingerprint.checked(stored, data))
        if summary:
            return Trained(folder, summary, already=True)
        free, changes = ranks.on_main(lambda: may_change(recipe, stored, folder))
        with Run(
            folder,
            config=stored,
            seed=config.seed,
            may_change=free,
            keep=config.keep,
            trackers=trackers,
            fresh=fresh,
            check_finite=True,
        ) as run:
            if run.restore(**experiment.parts()):
                run.flag_inexact(*changes)
            return Trained(run.folder, _Driver(run, experiment, config, stored).finish())


class _Driver:
    def __init__(
        self, run: Run, experiment: Experiment, config: TrainConfig, stored: Record
    ) -> None:
        self._run, self._experiment, self._config, self._stored = run, experiment, config, stored
        self._validate = Validator(run.folder, experiment, stored)

    def finish(self) -> Record:
        """Train to the end, and return the summary."""
        try:
            with self._naming_the_step():
                self._loop()
        except Stopped:
            if ranks.is_main():
                self._save_policy()
                command = f"deadreckon resume {shlex.quote(str(self._run.folder))}"
                own = any(isinstance(v, Reference) for v in nested.leaves(self._stored))
                print(f"To continue: {'call train_agent again' if own else command}", flush=True)
            raise
        return ranks.on_main(self._evaluate_and_summarise)

    def _loop(self) -> None:
        run, config, experiment = self._run, self._config, self._experiment
        total, stride = experiment.total, experiment.stride
        steps = run.steps(
            total, save_every=config.save_every, log_every=config.log_every, stride=stride
        )
        with Progress(f"{self._stored['agent']} on {config.subject}", run.step, total) as progress:
            for step in steps:
                try:
                    run.log(experiment.advance(step))
                except Exception:
                    run.raise_if_not_finite()  # Such a loss explains what failed after it.
                    raise
                logs, validates, saves = (
                    is_due(step, every, stride)
                    for every in (config.log_every, config.eval_every, config.save_every)
                )
                if logs or validates or saves or step >= total:
                    run.raise_if_not_finite()
                if validates and ranks.is_main():
                    run.log({"eval": (measured := self._validate(step))}, step=step)
                    progress.score = measured.get("score", progress.score)
                if saves and ranks.is_main():
                    self._save_policy()
                progress.reach(step)

    def _evaluate_and_summarise(self) -> Record:
        run, config = self._run, self._config
        self._save_policy()
        with self._naming_the_step():
            validation = self._validate.final(run.step) if config.eval_every else {}
            outcome = self._experiment.conclude(run.folder)
        self._save_policy()  # Again, because the final evaluation may calibrate it.
        summary = {
            "agent": self._stored["agent"],
            "subject": config.subject,
            "seed": config.seed,
            **{name: self._stored[name] for name in SCORING if name in self._stored},
            "score": outcome.score,
            "interval": outcome.interval,
            "measure": outcome.measure,
            **validation,
            **outcome.metrics,
            **({"warnings": outcome.warnings} if outcome.warnings else {}),
            "inexact": run.inexact,
        }
        summary = plain_config(summary)
        # summary.json marks the run as finished. Only the media come later, as even a renderer
        # that crashes the process must not cost the result.
        run.flush()
        files.write_json(run.folder / "summary.json", summary)
        for name, item in media.made(outcome.media):
            with media.optional(name):
                run.log({name: item})
        for warning in outcome.warnings:
            _log.warning("%s", warning)
        return summary

    def _save_policy(self) -> None:
        experiment = self._experiment
        save_policy(self._run.folder / "policy", experiment.policy, self._stored, experiment.spec)

    @contextlib.contextmanager
    def _naming_the_step(self) -> Iterator[None]:
        try:
            yield
        except (RunError, FloatingPointError) as error:
            saved = folders.checkpoint_steps(self._run.folder)
            kept = (
                f"The checkpoint of step {saved[-1]} is kept."
                if saved
                else "Nothing was saved yet."
            )
            raise RunError(f"Stopped at step {self._run.step}. {error} {kept}") from error


def _trackers(config: TrainConfig) -> list[Tracker]:
    trackers: list[Tracker] = [TensorBoard()] if config.tensorboard else []
    if config.wandb:
        options = dataclasses.asdict(config.wandb)
        trackers.append(WandB(**{key: value for key, value in options.items() if value}))
    return trackers
