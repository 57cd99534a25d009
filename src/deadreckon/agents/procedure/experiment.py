"""A run of the procedure planner: train, calibrate, score."""

import dataclasses
from pathlib import Path

import numpy as np
import torch

from deadreckon import files
from deadreckon.agents.procedure import evaluation
from deadreckon.agents.procedure.agent import ProcedureAgent
from deadreckon.agents.procedure.config import ProcedureConfig
from deadreckon.agents.procedure.conformal import Calibration
from deadreckon.agents.procedure.metrics import clustered_interval
from deadreckon.agents.procedure.policy import Planner
from deadreckon.agents.procedure.splits import Splits, load_splits
from deadreckon.data.batches import Batches
from deadreckon.errors import InputError
from deadreckon.runtime import nested, ranks
from deadreckon.train.offline import Offline
from deadreckon.train.protocols import Outcome, Values
from deadreckon.train.saved import SavedPolicy

_VALIDATION_WINDOWS = 1_000  # At most, or validating would cost more than training.


class Experiment(Offline):
    def __init__(self, config: ProcedureConfig, device: torch.device) -> None:
        self._splits = splits = load_splits(config, config.data)
        stride = 1 + len(splits.validation) // _VALIDATION_WINDOWS
        self._validation = nested.take(splits.validation, slice(None, None, stride))
        # In full, so that `eval` finds the data from any working directory.
        self.spec = {**splits.spec, "data": config.data and str(Path(config.data).absolute())}
        whole = len(splits.train) >= config.batch_size * ranks.world_size()
        batches = Batches(
            splits.train, config.batch_size, seed=config.seed, drop_last=whole, device=device
        )
        agent = ProcedureAgent(config, self.spec, splits.train, device)
        super().__init__(agent, batches, config.steps, self.spec["digest"], config.accumulate)

    def evaluate(self) -> Values:
        if not len(windows := self._validation):
            return {}
        measured = evaluation.quality(evaluation.answer(self.policy, windows), windows)
        return {"score": measured.pop("success_rate"), **measured}

    def conclude(self, folder: Path) -> Outcome:
        if len(self._validation):
            self.policy.fit_exponents(self._validation)
        return _calibrate_and_score(self.policy, self._splits, folder / "calibration.npz")


def assess(saved: SavedPolicy, *, episodes: int | None, seed: int | None, video: bool) -> Outcome:
    """Score again, on the first `episodes` test videos and with the sampling noise of `seed`."""
    splits, planner = saved_splits(saved), saved.module
    if episodes is not None:
        kept = np.isin(splits.test.video, np.unique(splits.test.video)[:episodes])
        splits = dataclasses.replace(splits, test=nested.take(splits.test, kept))
    if seed is not None:
        planner.config = dataclasses.replace(planner.config, seed=seed)
    return _calibrate_and_score(planner, splits, None)


def saved_splits(saved: SavedPolicy) -> Splits:
    """The data that a saved planner was trained and tested on."""
    splits = load_splits(saved.config, saved.spec["data"])
    if splits.spec["digest"] != saved.spec["digest"]:
        where = saved.spec["data"] or "The synthetic data"
        raise InputError(f"{where} has changed since this planner was trained on it.")
    return splits


def _calibrate_and_score(planner: Planner, splits: Splits, export: Path | None) -> Outcome:
    """Calibrates on the videos marked for that, or else on the test videos."""
    level, strict = planner.config.conformal.level, planner.config.conformal.strict
    test, apart = splits.test, bool(len(splits.calibration))
    answers = evaluation.answer(planner, test)
    held = splits.calibration if apart else test
    held_answers = evaluation.answer(planner, held) if apart else answers
    planner.calibration = calibration = Calibration(held_answers.scores, held.video)
    calibration.warn_if_too_few(level)
    if apart:
        floors = np.tile(calibration.floors(level, strict), (len(test), 1))
    else:
        floors = evaluation.crossed_floors(calibration, level, strict)
    if export:
        with files.replacing(export) as scratch, scratch.open("wb") as file:
            np.savez(
                file,
                **(vars(held) | {"video": splits.videos[held.video]}),
                plan_score=calibration.scores[:, 0],
                step_scores=calibration.scores[:, 1:],
                step_probabilities=held_answers.marginals,
                actions=planner.actions,
                tasks=planner.tasks,
            )

    measured, synthetic = evaluation.quality(answers, test), planner.config.data is None
    videos = f"{len(np.unique(test.video)):,} {'synthetic ' if synthetic else ''}test videos"
    return Outcome(
        score=measured["success_rate"],
        interval=clustered_interval((answers.plan == test.plan).all(1), test.video),
        measure=f"success rate over {len(test):,} windows of {videos}",
        metrics={
            **measured,
            **evaluation.set_quality(planner, test, floors),
            "level": level,
            "guarantee": calibration.guarantee(level, strict),
            "calibration_videos": calibration.videos,
            "prior": float(planner.exponents[1]),
            "synthetic": synthetic,
        },
    )
