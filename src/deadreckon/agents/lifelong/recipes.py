"""Lifelong imitation in the catalogue."""

from typing import get_args

from deadreckon.agents.lifelong.config import LifelongConfig, Method
from deadreckon.config.recipe import Recipe, lazy

_BABYAI = {
    "steps": 3_000,
    "model.layers": 1,
    "memory": 600,
    "test_episodes": 200,
    "retest_episodes": 200,
    "batch_size": 96,
    "lr": 2e-3,
    "validation_episodes": 10,
}

LIFELONG = Recipe(
    summary="Learns tasks one after another from demonstrations, and measures what it forgets.",
    defaults=LifelongConfig(),
    experiment=lazy("deadreckon.agents.lifelong.experiment:Lifelong"),
    policy=lazy("deadreckon.agents.lifelong.policy:Imitator"),
    tuned={
        "cw10-multitask": {"batch_size": 128},
        "cw10-packnet": {"steps": 25_000, "lr": 5e-3},
        **{f"babyai-{method}": _BABYAI for method in get_args(Method)},
    },
    smoke={
        "tasks": 2,
        "demonstrations": 2,
        "steps": 48,
        "batch_size": 16,
        "model.hidden": 32,
        "ewc.steps": 8,
        "ewc.examples": 2,
        "validation_episodes": 1,
        "test_episodes": 2,
        "episode_limit": 8,
        "log_every": 4,
        "eval_every": 24,
        "save_every": 7,
        "keep": 7,
    },
    assess=lazy("deadreckon.agents.lifelong.evaluation:evaluate_saved"),
    deploy=lazy("deadreckon.agents.lifelong.policy:TaskActor"),
    extendable=False,
)
