"""SAC and DQN in the catalogue."""

from deadreckon.agents.offpolicy.config import DQNConfig, SACConfig
from deadreckon.config.recipe import Recipe, lazy
from deadreckon.config.training import ATARI_100K, ONLINE_SMOKE
from deadreckon.types import Settings

_SMOKE = {**ONLINE_SMOKE, "batch_size": 16, "hidden": (32, 32)}
_SMALL = {"hidden": (64, 64), "batch_size": 128}


def _sac_paced(steps: int) -> Settings:
    """A short run updates more often, so that it still makes enough updates to learn."""
    return {"updates_per_step": min(0.5, max(0.25, round(12_500 / steps, 3)))}


SAC = Recipe(
    summary="Soft actor-critic. For continuous actions.",
    defaults=SACConfig(),
    paced=_sac_paced,
    experiment=lazy("deadreckon.agents.offpolicy.sac:experiment"),
    policy=lazy("deadreckon.agents.offpolicy.sac:ActorCritic"),
    policy_in={"": "model.policy.", "critics.": "model.critics."},
    tuned={
        "Pendulum-v1": {
            **_SMALL,
            "steps": 9_600,
            "envs": 16,
            "warmup": 1_600,
            "eval_every": 4_800,
            "updates_per_step": 0.25,
            "lr": 8e-3,
            "discount": 0.97,
            "return_steps": 2,
            "tau": 0.1,
        },
        "InvertedPendulum-v5": {
            **_SMALL,
            "steps": 12_000,
            "envs": 8,
            "eval_every": 4_000,
            "eval_episodes": 3,
            "lr": 2e-3,
            "tau": 0.05,
        },
    },
    smoke=_SMOKE,
)

DQN = Recipe(
    summary="Double Q-learning with n-step returns. For discrete actions.",
    defaults=DQNConfig(),
    experiment=lazy("deadreckon.agents.offpolicy.dqn:experiment"),
    policy=lazy("deadreckon.agents.offpolicy.dqn:QNetwork"),
    tuned={
        "CartPole-v1": {
            **_SMALL,
            "steps": 32_000,
            "envs": 16,
            "eval_every": 4_000,
            "eval_episodes": 5,
            "updates_per_step": 0.125,
            "lr": 2e-3,
            "lr_updates": 3_800,
            "discount": 0.995,
            "return_steps": 10,
            "target_every": 25,
            "epsilon": 0.1,
            "epsilon_steps": 8_000,
        },
    },
    families={
        # Tuned on Breakout.
        "MinAtar": {
            "steps": 300_000,
            "envs": 32,
            "warmup": 5_000,
            "log_every": 2_000,
            "eval_every": 30_000,
            "save_every": 30_000,
            "updates_per_step": 0.0625,
            "replay_size": 50_000,
            "hidden": (128,),
            "batch_size": 48,
            "lr": 2e-3,
            "lr_updates": 22_000,
            "return_steps": 10,
            "epsilon": 0.01,
            "epsilon_steps": 30_000,
            "prioritised": True,
        },
        # Customary values, which we have not tuned.
        "ALE": {
            "steps": 2_500_000,
            "warmup": 20_000,
            "log_every": 10_000,
            "eval_every": 100_000,
            "save_every": 50_000,
            "episode_limit": 27_000,
            "replay_size": 300_000,
            "frame_stack": 4,
            "clip_rewards": True,
            "hidden": (512,),
            "batch_size": 32,
            "lr": 1e-4,
            "lr_updates": 2_500_000,
            "return_steps": 3,
            "target_every": 2_000,
            "epsilon": 0.01,
            "epsilon_steps": 250_000,
        },
        # Untuned too: many updates on long returns, as is usual with so few steps.
        "Atari100k": {
            **ATARI_100K,
            "hidden": (512,),
            "batch_size": 32,
            "updates_per_step": 1,
            "lr": 1e-4,
            "lr_updates": 100_000,
            "return_steps": 10,
            "target_every": 500,
            "epsilon": 0.01,
            "epsilon_steps": 5_000,
        },
    },
    smoke={**_SMOKE, "lr_updates": 25_000, "epsilon_steps": 100, "target_every": 10},
)
