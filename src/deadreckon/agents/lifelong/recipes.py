"""Lifelong imitation in the catalogue."""

from typing import get_args

from deadreckon.agents.lifelong.config import LifelongConfig, Method
from deadreckon.config.imitation import VisionConfig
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

# ResNet-T and the protocol of Liu et al., 2023. docs/agents/lifelong.md has our departures.
_LIBERO = {
    "inputs": ("agentview_rgb", "eye_in_hand_rgb", "joint_states", "gripper_states"),
    "model.language": "bert",
    "model.temporal": "resnet-t",
    "model.hidden": 64,
    "model.layers": 4,
    "vision.backbone": "resnet18",
    "vision.stages": 2,
    "vision.size": 128,
    "augment.shift": 4,
    "augment.jitter": 0.3,
    "batch_size": 32,
    "lr": 1e-4,
    "lr_warmup": 0.0,
    "lr_floor": 0.1,
    "clip": 100.0,
    "relative": False,
    "clean": False,
    "head.least_deviation": 1e-4,
    "head.sample": True,
    "memory_windows": 1_000,
    "ewc.decay": 0.9,
    "ewc.strength": 1e5,  # Its 50,000 multiplies a penalty that is not halved.
    "ewc.per_example": False,
    "ewc.examples": 32,
    "packnet.retrain": 0.5,
    "packnet.prune": 0.75,
    "packnet.reinitialise": False,
    "checks": 10,
    "validation_episodes": 20,
    "test_episodes": 20,
    "retest_episodes": 20,
    "episode_limit": 600,
}

LIFELONG = Recipe(
    summary="Learns tasks one after another from demonstrations, and measures what it forgets.",
    defaults=LifelongConfig(
        batch_size=64,
        lr=3e-3,
        weight_decay=1e-4,
        precision="fp32",
        cache=64,
        test_episodes=10,
        episode_limit=200,
        vision=VisionConfig(backbone=None, crop=1.0),
    ),
    policy_in={"": "policy."},
    trainer=lazy("deadreckon.agents.lifelong.trainer:LifelongTrainer"),
    policy=lazy("deadreckon.agents.lifelong.policy:LifelongPolicy"),
    tuned={
        "cw10-multitask": {"batch_size": 128},
        "cw10-packnet": {"steps": 30_000, "lr": 2e-3, "batch_size": 128},
        **{f"babyai-{method}": _BABYAI for method in get_args(Method)},
    },
    families={"LIBERO": _LIBERO},
    length=lazy("deadreckon.agents.lifelong.tasks:usual_steps"),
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
    evaluate=lazy("deadreckon.agents.lifelong.trainer:LifelongTrainer.evaluate_saved"),
    deploy=lazy("deadreckon.imitation.loaded:deploy"),
    extendable=False,
)
