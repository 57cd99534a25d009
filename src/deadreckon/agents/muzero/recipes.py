"""MuZero in the catalogue."""

from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.train.config import ONLINE_SMOKE
from deadreckon.train.recipe import Recipe, lazy

MUZERO = Recipe(
    summary="Plans by tree search in a learned model. For discrete actions.",
    defaults=MuZeroConfig(),
    experiment=lazy("deadreckon.agents.muzero.agent:experiment"),
    policy=lazy("deadreckon.agents.muzero.policy:Planner"),
    tuned={
        "CartPole-v1": {
            "steps": 12_000,
            "warmup": 400,
            "lr_updates": 2_900,
            "search.temperature_steps": 8_000,
            "eval_episodes": 5,
        },
    },
    smoke={**ONLINE_SMOKE, "batch_size": 16, "return_steps": 5, "search.simulations": 5},
)
