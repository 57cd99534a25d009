"""The procedure planner in the catalogue."""

from deadreckon.agents.procedure.config import ProcedureConfig
from deadreckon.config.recipe import Recipe, lazy

PROCEDURE = Recipe(
    summary="Predicts the steps between a start and a goal seen in video, with conformal sets.",
    defaults=ProcedureConfig(),
    trainer=lazy("deadreckon.agents.procedure.trainer:ProcedureTrainer"),
    policy=lazy("deadreckon.agents.procedure.policy:ProcedurePlanner"),
    evaluate=lazy("deadreckon.agents.procedure.trainer:evaluate_saved"),
    # Its calibration holds for its own seed, so it takes no other.
    deploy=lambda saved, seed: saved.module.as_loaded(saved.changed),
    policy_in={"model.": "ema.model."},
    smoke={
        "steps": 120,
        "batch_size": 32,
        "ema_start": 60,
        "log_every": 10,
        "eval_every": 60,
        "save_every": 20,
        "keep": 6,
        "model.hidden": 32,
        "sampling.samples": 4,
        "sampling.steps": 4,
    },
)
