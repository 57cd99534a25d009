"""PPO in the catalogue."""

from deadreckon.agents.ppo.config import PPOConfig
from deadreckon.config.recipe import Recipe, lazy
from deadreckon.config.training import RL_SMOKE

PPO = Recipe(
    summary="Proximal policy optimisation. For discrete or continuous actions.",
    defaults=PPOConfig(),
    experiment=lazy("deadreckon.agents.ppo.agent:experiment"),
    policy=lazy("deadreckon.agents.ppo.policy:ActorCritic"),
    policy_in={"": "model.policy."},
    smoke={
        **RL_SMOKE,
        "rollout_size": 32,  # So that most saves fall in the middle of a rollout.
        "batch_size": 16,
        "epochs": 2,
        "hidden": (32, 32),
        "lr_updates": 100,
    },
)
