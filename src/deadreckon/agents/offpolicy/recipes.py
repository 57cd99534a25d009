"""SAC and DQN in the catalogue."""

from deadreckon.agents.offpolicy.config import DQNConfig, SACConfig
from deadreckon.train.config import ONLINE_SMOKE
from deadreckon.train.recipe import Recipe, lazy

_SMOKE = {**ONLINE_SMOKE, "batch_size": 16, "hidden": (32, 32)}

SAC = Recipe(
    summary="Soft actor-critic. For continuous actions.",
    defaults=SACConfig(),
    experiment=lazy("deadreckon.agents.offpolicy.sac:experiment"),
    policy=lazy("deadreckon.agents.offpolicy.sac:SquashedGaussian"),
    tuned={
        "Pendulum-v1": {
            "steps": 8_000,
            "envs": 8,
            "updates_per_step": 0.25,
            "hidden": (64, 64),
            "batch_size": 128,
            "lr": 4e-3,
            "discount": 0.98,
            "tau": 0.03,
        },
    },
    smoke=_SMOKE,
)

DQN = Recipe(
    summary="Double Q-learning with n-step returns. For discrete actions.",
    defaults=DQNConfig(),
    experiment=lazy("deadreckon.agents.offpolicy.dqn:experiment"),
    policy=lazy("deadreckon.agents.offpolicy.dqn:Greedy"),
    tuned={
        "CartPole-v1": {
            "steps": 40_000,
            "updates_per_step": 0.125,
            "lr_updates": 4_800,
            "epsilon_steps": 8_000,
            "return_steps": 10,
            "target_every": 50,
            "hidden": (64, 64),
            "batch_size": 128,
            "lr": 2e-3,
        },
    },
    smoke={**_SMOKE, "epsilon_steps": 100, "target_every": 10},
)
