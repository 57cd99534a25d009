"""A run of the procedure planner: train, calibrate, score."""

import dataclasses
import warnings
from pathlib import Path

import numpy as np
import torch

from deadreckon import files
from deadreckon.agents.procedure import evaluation
from deadreckon.agents.procedure.agent import ProcedureAgent
from deadreckon.agents.procedure.config import ProcedureConfig
from deadreckon.agents.procedure.conformal import Calibration
from deadreckon.agents.procedure.metrics import clustered_interval
from deadreckon.agents.procedure.policy import ProcedurePlanner
from deadreckon.agents.procedure.splits import Splits, load_splits
from deadreckon.data.batches import Batches
from deadreckon.data.procedures import PlanWindows
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import nested, ranks
from deadreckon.train.fingerprint import check_data
from deadreckon.train.offline import OfflineTrainer
from deadreckon.train.trainer import Outcome
from deadreckon.types import Values

_VALIDATION_WINDOWS = 1_000  # At most, or validating would cost more than training.


class ProcedureTrainer(OfflineTrainer):
    keeps_best = False  # The planner has no conformal sets until `test` calibrates it.

    def __init__(self, config: ProcedureConfig, device: torch.device) -> None:
        self._splits = splits = load_splits(config, device)
        stride = 1 + len(splits.validation) // _VALIDATION_WINDOWS
        self._validation = nested.take(splits.validation, slice(None, None, stride))
        self.spec = splits.spec
        whole = len(splits.train) >= config.batch_size * ranks.world_size()
        batches = Batches(
            splits.train, config.batch_size, seed=config.seed, drop_last=whole, device=device
        )
        policy = ProcedurePlanner(config, self.spec)
        policy.fit(splits.train)
        agent = ProcedureAgent(policy.to(device))
        super().__init__(agent, batches, config.steps, splits.fingerprint, config.accumulate)

    def validate(self) -> Values:
        if not len(windows := self._validation):
            return {}
        metrics = evaluation.plan_quality(evaluation.predict(self.policy, windows), windows)
        return {"score": metrics.pop("success_rate"), **metrics}

    def test(self, folder: Path) -> Outcome:
        if len(self._validation):
            self.policy.fit_exponents(self._validation)
        splits = self._splits
        held = splits.calibration if len(splits.calibration) else splits.test
        self.policy.narrow_scores = {
            rows: evaluation.narrow_scores(self.policy, held, rows)
            for rows in self.policy.observer.counts[:-1]
        }
        return _calibrate_and_score(self.policy, splits, folder / "calibration.npz")


def evaluate_saved(
    saved: SavedPolicy, *, episodes: int | None, seed: int | None, video: bool
) -> Outcome:
    """Score again, on the first `episodes` test videos and with the sampling noise of `seed`."""
    splits, planner = saved_splits(saved), saved.module.as_loaded(saved.changed)
    if seed is not None:
        planner.config = dataclasses.replace(planner.config, seed=seed)
    return _calibrate_and_score(planner, splits, None, episodes)


def saved_splits(saved: SavedPolicy) -> Splits:
    """The data that a saved planner was trained and tested on."""
    splits = load_splits(saved.config, saved.module.mean.device)
    check_data(saved, splits.fingerprint)
    return splits


def _calibrate_and_score(
    planner: ProcedurePlanner, splits: Splits, export: Path | None, scored_videos: int | None = None
) -> Outcome:
    """Calibrates on the videos marked for that, or else on all test videos."""
    level, strict = planner.config.conformal.level, planner.config.conformal.strict
    test, apart = splits.test, bool(len(splits.calibration))
    predicted = evaluation.predict(planner, test)
    held = splits.calibration if apart else test
    held_predicted = evaluation.predict(planner, held) if apart else predicted
    planner.calibration = calibration = Calibration(held_predicted.scores, held.video)
    calibration.warn_if_too_few(level)
    if apart:
        floors = np.tile(calibration.floors(level, strict), (len(test), 1))
    else:
        floors = evaluation.crossed_floors(calibration, level, strict)
    _warn_of_lone_actions(held, splits.train)
    if export:
        with files.replacing(export) as scratch, scratch.open("wb") as file:
            np.savez(
                file,
                **(vars(held) | {"video": splits.videos[held.video]}),
                plan_score=calibration.scores[:, 0],
                step_scores=calibration.scores[:, 1:],
                step_probabilities=held_predicted.marginals,
                actions=planner.actions,
                tasks=planner.tasks,
            )

    kept = np.isin(test.video, np.unique(test.video)[:scored_videos])
    test, predicted, floors = nested.take((test, predicted, floors), kept)
    metrics, synthetic = evaluation.plan_quality(predicted, test), planner.config.data is None
    videos = f"{len(np.unique(test.video)):,} {'synthetic ' if synthetic else ''}test videos"
    return Outcome(
        score=metrics["success_rate"],
        interval=clustered_interval((predicted.plan == test.plan).all(1), test.video),
        measure=f"success rate over {len(test):,} windows of {videos}",
        metrics={
            **metrics,
            **evaluation.set_quality(planner, test, predicted, floors),
            "level": level,
            "guarantee": calibration.guarantee(level, strict),
            "calibration_videos": calibration.videos,
            "prior": float(planner.exponents[1]),
            "rows": planner.rows,
            "synthetic": synthetic,
        },
    )


def _warn_of_lone_actions(held: PlanWindows, train: PlanWindows) -> None:
    """An action that only one held-out video has shows that new videos bring new actions."""
    video_action = np.stack(np.broadcast_arrays(held.video[:, None], held.plan), -1).reshape(-1, 2)
    actions, videos = np.unique(np.unique(video_action, axis=0)[:, 1], return_counts=True)
    lone = np.setdiff1d(actions[videos == 1], train.plan)
    if share := np.isin(held.plan, lone).any(1).mean():
        warnings.warn(
            f"{share:.1%} of the calibration windows have a step that no other video has. A new "
            "step cannot be in any set, so on new videos expect about that much less coverage "
            "than is reported and guaranteed.",
            stacklevel=1,
        )
