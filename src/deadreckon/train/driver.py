"""The one loop that trains every agent."""

import contextlib
import dataclasses
import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from deadreckon import files
from deadreckon.config import settings
from deadreckon.config.recipe import Recipe
from deadreckon.config.training import TrainConfig
from deadreckon.errors import InputError, RunError, Stopped
from deadreckon.policy import trust as consent
from deadreckon.policy.saved import save_policy
from deadreckon.run import folder as folders
from deadreckon.run.config import plain_config
from deadreckon.run.run import Run, is_due
from deadreckon.run.trackers import TensorBoard, Tracker, WandB
from deadreckon.runtime import ranks
from deadreckon.runtime.devices import pick_device
from deadreckon.runtime.seeds import preserve_rng, seed_all
from deadreckon.train.progress import Progress
from deadreckon.train.protocols import Experiment, Values
from deadreckon.train.results import read_summary


@dataclasses.dataclass(frozen=True)
class Trained:
    folder: Path
    summary: dict[str, Any]
    already: bool = False  # Whether the run had finished before this call.


def train(
    name: str, recipe: Recipe, config: TrainConfig, folder: Path, *, fresh: bool = False
) -> Trained:
    """Start, resume or extend the run of agent `name` in `folder`, and see it to its end."""
    config = settings.with_full_paths(config)
    settings.check_ranges(config)
    config.check()
    consent.remember([*consent.of_agent(name), *consent.of_config(config)])
    stored = {"agent": name, **plain_config(config)}
    free = recipe.may_change(ranks.on_main(lambda: _earlier(folder, fresh) or stored), stored)
    if not fresh and (summary := ranks.on_main(lambda: _finished(folder, stored, free))):
        return Trained(folder, summary, already=True)
    trackers, device = _trackers(config), pick_device(config.device)
    torch.set_num_threads(config.threads)
    seed_all(config.seed, deterministic=device.type == "cuda")
    # The experiment comes first, so that bad input leaves no folder behind.
    with (
        contextlib.closing(recipe.experiment(config, device)) as experiment,
        Run(
            folder,
            config=stored,
            seed=config.seed,
            may_change=free,
            keep=config.keep,
            trackers=trackers,
            fresh=fresh,
        ) as run,
    ):
        run.restore(**experiment.parts())
        try:
            _loop(run, experiment, config, stored)
        except Stopped:
            if ranks.is_main():
                save_policy(run.folder / "policy", experiment.policy, stored, experiment.spec)
                print(f"To continue: deadreckon resume {shlex.quote(str(run.folder))}", flush=True)
            raise
        return Trained(
            run.folder, ranks.on_main(lambda: _conclude(run, experiment, config, stored))
        )


def _loop(run: Run, experiment: Experiment, config: TrainConfig, stored: dict[str, Any]) -> None:
    total, stride = experiment.total, experiment.stride
    steps = run.steps(
        total, save_every=config.save_every, log_every=config.log_every, stride=stride
    )
    with Progress(f"{stored['agent']} on {config.subject}", run.step, total) as progress:
        for step in steps:
            with _naming_the_step(run):
                values = _finite(experiment.advance(step))
                run.log(values)
                if ranks.is_main() and is_due(step, config.eval_every, stride):
                    with preserve_rng():
                        measured = experiment.evaluate()
                    run.log({"eval": measured}, step=step)
                    progress.score = measured.get("score", progress.score)
            if ranks.is_main() and is_due(step, config.save_every, stride):
                save_policy(run.folder / "policy", experiment.policy, stored, experiment.spec)
            progress.reach(step)


def _conclude(
    run: Run, experiment: Experiment, config: TrainConfig, stored: dict[str, Any]
) -> dict[str, Any]:
    with _naming_the_step(run):
        outcome = experiment.conclude(run.folder)
    # Only now, because concluding may calibrate the policy.
    save_policy(run.folder / "policy", experiment.policy, stored, experiment.spec)
    run.log(outcome.media)
    summary = {
        "agent": stored["agent"],
        "subject": config.subject,
        "seed": config.seed,
        "steps": config.steps,
        "score": outcome.score,
        "interval": outcome.interval,
        "measure": outcome.measure,
        **outcome.metrics,
        "inexact": run.inexact,
    }
    summary = plain_config(summary)
    run.flush()  # summary.json marks the run as finished, so everything else comes before it.
    files.write_json(run.folder / "summary.json", summary)
    return summary


def _earlier(folder: Path, fresh: bool) -> dict[str, Any] | None:
    """The config that the run in `folder` was last started with, if there is one."""
    ours = all((folder / name).is_file() for name in ("provenance.json", "config.json"))
    return folders.read_config(folder) if ours and not fresh else None


def _finished(folder: Path, stored: dict[str, Any], free: list[str]) -> dict[str, Any] | None:
    """The summary, if this very run is done. Raises if the folder holds anything else."""
    folders.check_usable(folder, stored, free)
    if not (folder / "config.json").exists():
        return None
    before, now = folders.read_config(folder).get("steps"), stored["steps"]
    if not isinstance(before, int):
        raise InputError(f"In {folder / 'config.json'}, steps must be a whole number.")
    summary = read_summary(folder)
    reached = before if summary else max(folders.checkpoint_steps(folder), default=0)
    if now < min(before, reached):
        change = f"steps was {before} and is now {now}, which the run has passed"
        raise folders.changed_settings(folder, [change])
    return summary if now == before else None


def _trackers(config: TrainConfig) -> list[Tracker]:
    trackers: list[Tracker] = [TensorBoard()] if config.tensorboard else []
    if config.wandb:
        options = dataclasses.asdict(config.wandb)
        trackers.append(WandB(**{key: value for key, value in options.items() if value}))
    return trackers


def _finite(values: Values) -> Values:
    for name, value in values.items():
        number = value.item() if isinstance(value, torch.Tensor) else value
        if isinstance(number, float) and not math.isfinite(number):
            raise RunError(f"{name} is {number}, which is not finite.")
    return values


@contextlib.contextmanager
def _naming_the_step(run: Run) -> Iterator[None]:
    try:
        yield
    except (RunError, FloatingPointError) as error:
        saved = folders.checkpoint_steps(run.folder)
        kept = f"The checkpoint of step {saved[-1]} is kept." if saved else "Nothing was saved yet."
        raise RunError(f"Stopped at step {run.step}. {error} {kept}") from error
