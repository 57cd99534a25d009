"""SAC's settings, and its entry in the catalogue. The comment above a field is its help."""

from dataclasses import dataclass
from typing import Annotated

from deadreckon.config.recipe import Recipe, lazy
from deadreckon.config.settings import NETWORK, Count, Positive, Share
from deadreckon.config.training import OFF_POLICY_SMOKE, OffPolicyConfig
from deadreckon.types import Settings


@dataclass(frozen=True)
class SACConfig(OffPolicyConfig):
    # A Gymnasium id, module:factory, or module:id for one that importing your module registers.
    env: str = "Pendulum-v1"
    # Environments stepped side by side.
    envs: Count = 4
    # Updates for each environment step.
    updates_per_step: Positive = 0.25
    # Environment steps that replay holds.
    replay_size: Count = 300_000
    # Learn values in units of the typical return so far. Scores stay in the reward's own units.
    normalise_returns: Annotated[bool, NETWORK] = True
    # The width of each hidden layer.
    hidden: Annotated[tuple[Count, ...], NETWORK] = (256, 256)
    # Transitions in an update.
    batch_size: Count = 256
    # Polyak averaging: the share of the way that the target critics move in each update.
    tau: Share = 0.01
    # The entropy bonus's first weight, against normalised returns. It is learned from there.
    temperature: Positive = 0.2
    # The entropy that the temperature steers to, in nats for each action scaled to [-1, 1].
    target_entropy: float = -1.0


_SMALL = {"hidden": (64, 64), "batch_size": 128}


def _paced(steps: int) -> Settings:
    """A short run updates more often, so that it still makes enough updates to learn."""
    return {"updates_per_step": min(0.5, max(0.25, round(12_500 / steps, 3)))}


SAC = Recipe(
    summary="Soft actor-critic. For continuous actions.",
    defaults=SACConfig(),
    paced=_paced,
    policy=lazy("deadreckon.agents.sac.agent:ActorCritic"),
    agent="deadreckon.agents.sac.agent:SAC",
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
    smoke={**OFF_POLICY_SMOKE, "batch_size": 16, "hidden": (32, 32)},
)
