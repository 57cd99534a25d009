"""Video-action diffusion in the catalogue."""

from deadreckon.agents.video_action.config import VideoActionConfig
from deadreckon.config.imitation import BUILT_IN, SINGLE_TASK_SMOKE, VisionConfig
from deadreckon.config.recipe import Recipe, lazy

VIDEO_ACTION = Recipe(
    summary="Diffuses actions and a future frame together, and also learns from plain video.",
    defaults=VideoActionConfig(
        chunk=8,
        steps=4_000,
        lr_updates=4_000,
        batch_size=32,
        weight_decay=1e-2,
        ema=0.99,
        shuffle_buffer=16_384,
        episode_limit=1_000,
        vision=VisionConfig(backbone=None, crop=1.0),
    ),
    trainer=lazy("deadreckon.agents.video_action.trainer:VideoActionTrainer"),
    policy=lazy("deadreckon.agents.video_action.policy:WorldPolicy"),
    tuned={
        BUILT_IN: {
            "steps": 3_000,
            "lr": 3e-3,
            "eval_every": 1_000,
            "save_every": 500,
            "history": 1,
            "chunk": 4,
            "execute": 2,
            "shuffle_buffer": 0,  # Its frames are so small that hours of them fit in memory.
            "model.image_size": 32,
            "model.patch": 8,
        },
        "PushT/pixels": {
            "steps": 12_000,
            "eval_every": 3_000,
            "batch_size": 48,
            "lr": 4e-3,
            "weight_decay": 0.1,
            "ema": 0.999,
            "chunk": 10,
            "execute": 4,
            "frame_weight": 0.2,
            "labelling": 1_500,
            "video_share": 0.85,
            "vision.crop": 0.875,
            "model.image_size": 48,
            "model.patch": 24,
            "model.width": 64,
            "model.layers": 2,
        },
    },
    families={"MetaWorld": {"steps": 2_500, "history": 1, "test_episodes": 50}},
    paced=lambda steps: {"lr_updates": steps},
    smoke={
        **SINGLE_TASK_SMOKE,
        "sampling_steps": 2,
        "model.width": 32,
        "model.layers": 1,
        "model.channels": 4,
    },
    evaluate=lazy("deadreckon.agents.video_action.trainer:VideoActionTrainer.evaluate_saved"),
    deploy=lazy("deadreckon.imitation.loaded:deploy"),
    policy_in={"network.": "ema.model."},
)
