"""The one loop that trains every agent."""

import contextlib
import dataclasses
import logging
import shlex
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from deadreckon import compat, files
from deadreckon.config.recipe import Recipe
from deadreckon.config.settings import FINGERPRINT, RESOLVED
from deadreckon.config.sizes import refusing_what_does_not_fit
from deadreckon.config.training import AlreadyLoaded, TrainConfig
from deadreckon.errors import RunError, Stopped
from deadreckon.imports import Reference
from deadreckon.policy.saved import save_policy
from deadreckon.policy.trust import reach_of, reach_of_agent, remember
from deadreckon.run import folder as folders
from deadreckon.run.config import plain_config, refuse_redacted
from deadreckon.run.loops import is_due
from deadreckon.run.run import Run
from deadreckon.run.trackers import TensorBoard, Tracker, WandB
from deadreckon.runtime import determinism, nested, ranks
from deadreckon.runtime.devices import pick_device
from deadreckon.runtime.seeds import seed_all
from deadreckon.train import media
from deadreckon.train.best import Validator
from deadreckon.train.fingerprint import Fingerprint, is_current
from deadreckon.train.hooks import Hooks
from deadreckon.train.progress import ProgressBar
from deadreckon.train.results import SCORING
from deadreckon.train.resuming import finished_summary, may_change
from deadreckon.train.trainer import Outcome, Trainer
from deadreckon.types import Record

_log = logging.getLogger("deadreckon")


@dataclasses.dataclass(frozen=True)
class Trained:
    folder: Path
    summary: Record
    already: bool = False  # Whether the run had finished before this call.


def train(
    name: str,
    recipe: Recipe,
    config: TrainConfig,
    folder: Path,
    *,
    fresh: bool = False,
    smoke: bool = False,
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
    seed_all(config.seed)
    if device.type == "cuda":  # Building a trainer computes too, before there is a run.
        determinism.choose_kernels(strict=False)
        determinism.use_plain_attention()
    resumes = not fresh and ranks.on_main(lambda: folders.checkpoint_steps(folder))
    if resumes and (source := getattr(config, "pretrained", None)):
        source = AlreadyLoaded(source)
        source.run = folder
        config = dataclasses.replace(config, pretrained=source)  # type: ignore[call-arg]
    fingerprint = ranks.on_main(lambda: Fingerprint(config, None if fresh else folder))
    # The trainer comes first, so that bad input leaves no folder behind.
    with refusing_what_does_not_fit():
        trainer = recipe.build(config, device)
    with contextlib.closing(trainer):
        hooks, data = Hooks(config, trainer), trainer.fingerprint
        stored = {"agent": name, **plain_config(config), "schema": compat.SCHEMA, "smoke": smoke}
        if trainer.env_resolved:
            stored[RESOLVED] = trainer.env_resolved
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
            deterministic=None if device.type == "cuda" else False,
            trackers=trackers,
            fresh=fresh,
            check_finite=True,
            single_loop=True,
            upgrade=partial(compat.upgrade_checkpoint, stored),
        ) as run:
            if run.restore(**trainer.parts(), driver=hooks):
                run.flag_inexact(*changes)
            return Trained(run.folder, _Driver(run, trainer, hooks, config, stored).finish())


class _StoppedBefore(Exception):
    """A callback that had raised has been called again, and has stopped the run."""


class _Driver:
    def __init__(
        self, run: Run, trainer: Trainer, hooks: Hooks, config: TrainConfig, stored: Record
    ) -> None:
        self._run, self._trainer, self._config, self._stored = run, trainer, config, stored
        self._hooks, self._validate = hooks, Validator(run.folder, trainer, stored)

    def finish(self) -> Record:
        """Train to the end, and return the summary."""
        try:
            with self._naming_the_step():
                self._loop()
        except _StoppedBefore:
            self._run.save()  # It gives up the step that had just begun.
        except Stopped:
            if ranks.is_main():
                self._save_policy()
                command = f"deadreckon resume {shlex.quote(str(self._run.folder))}"
                own = any(isinstance(v, Reference) for v in nested.leaves(self._stored))
                print(f"To continue: {'call train_agent again' if own else command}", flush=True)
            raise
        return ranks.on_main(self._evaluate_and_summarise)

    def _loop(self) -> None:
        run, config, trainer, hooks = self._run, self._config, self._trainer, self._hooks
        total, stride, failure = run.step if hooks.stopped else trainer.total, trainer.stride, None
        steps = run.steps(
            total, save_every=config.save_every, log_every=config.log_every, stride=stride
        )
        with ProgressBar(
            f"{self._stored['agent']} on {config.subject}", run.step, total
        ) as progress:
            for step in steps:
                if hooks.owed is not None:
                    hooks.call(hooks.owed)
                    if any(ranks.anyone(hooks.stopped)):
                        raise _StoppedBefore
                try:
                    run.log(values := trainer.advance(step))
                except Exception:
                    run.raise_if_not_finite()  # Such a loss explains what failed after it.
                    raise
                hooks.see(values)
                validates, saves = (
                    config.validates_after(step, stride),
                    is_due(step, config.save_every, stride),
                )
                if validates or saves or is_due(step, config.log_every, stride) or step >= total:
                    run.raise_if_not_finite()
                if validates and (measured := ranks.on_main(partial(self._validate, step))):
                    run.log({"eval": measured}, step=step)
                    progress.score = measured.get("score", progress.score)
                    try:
                        hooks.after_validation(step, measured)
                    except Exception as error:
                        failure = error
                if saves and ranks.is_main():
                    self._save_policy()
                progress.reach(step)
                if validates and any(ranks.anyone(hooks.stopped or failure is not None)):
                    run.save()  # The step is complete, so a later launch may go on from it.
                    break
            else:
                if hooks.owed is not None:  # It raised after the very last step.
                    hooks.call(hooks.owed)
                return
        run.save()  # Now, and not only once the run closes without an error.
        if failure:
            if ranks.is_main():
                self._save_policy()
            failure.add_note(
                f"The callback raised this at step {run.step}. The run was saved there, and a "
                "resume calls the callback again."
            )
            raise failure

    def _evaluate_and_summarise(self) -> Record:
        """A run hands over its last policy, unless an earlier one is clearly better."""
        run, validate = self._run, self._validate
        self._save_policy()
        with self._naming_the_step():
            validated = validate.final(run.step) if self._config.eval_every else None
            best = None if validated is None else validate.clearly_better(validated)
            last = self._trainer.test(run.folder)
        self._save_policy()  # Again, because the final evaluation may calibrate it.
        facts = {"last_score": last.score, "policy_step": run.step}
        if validated is not None:
            facts |= {
                "validation_score": validated,
                "lower_is_better": self._trainer.lower_is_better,
            }
        if self._hooks.stopped:
            facts["stopped_at"] = run.step
        if best is None:
            return self._summarise(last, facts)
        shutil.copytree(run.folder / "policy", run.folder / "last")
        with validate.best_weights(), self._naming_the_step():
            outcome = self._trainer.test(run.folder).warning(
                f"The run hands over its policy of step {best['step']:,}, which validated clearly "
                f'better than the last. That scores {last.score:.4g}, and loads with step="last".'
            )
            self._save_policy(step=best["step"])
            facts |= {"policy_step": best["step"], "validation_score": best["validation_score"]}
            return self._summarise(outcome, facts)

    def _summarise(self, outcome: Outcome, facts: Record) -> Record:
        run, config = self._run, self._config
        summary = {
            "agent": self._stored["agent"],
            "subject": config.subject,
            "seed": config.seed,
            **{name: self._stored[name] for name in SCORING if name in self._stored},
            "score": outcome.score,
            "interval": outcome.interval,
            "measure": outcome.measure,
            **facts,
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

    def _save_policy(self, **earlier: int) -> None:
        """An `earlier` one than the last is saved with its step."""
        trainer, folder = self._trainer, self._run.folder
        save_policy(folder / "policy", trainer.policy, self._stored, trainer.spec, **earlier)
        if not earlier:
            shutil.rmtree(folder / "last", ignore_errors=True)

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
