"""PPO's settings, and its entry in the catalogue. The comment above a field is its help."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from deadreckon.config.recipe import Recipe, lazy
from deadreckon.config.settings import (
    FREE,
    NETWORK,
    Count,
    Natural,
    NonNegative,
    Positive,
    Range,
    Share,
)
from deadreckon.config.training import ON_POLICY_SMOKE, OnPolicyConfig, discount_within
from deadreckon.errors import InputError
from deadreckon.types import Record, Settings

_SEQUENCE = 128
_WITH_MEMORY = {"epochs": 2, "lr": 2e-3, "discount": 0.99, "gae_lambda": 0.9, "log_every": 4_096}

# Best responses to best responses go round in circles. Small steps towards a smoothed one settle,
# as in magnetic mirror descent (Sokota et al., 2023). Momentum would widen the circles.
_AMONG_RIVALS = {
    "entropy_weight": 0.085,
    "kl_weight": 15.0,
    "momentum": 0.0,
    "epochs": 2,
    "batch_size": 512,
    "lr": 1.5e-3,
    "steps": 3_000_000,
    "eval_every": 150_000,
    "eval_episodes": 100,
    "test_episodes": 1_000,
    "random_episodes": 200,
}


@dataclass(frozen=True, kw_only=True)
class PPOConfig(OnPolicyConfig):
    # Environment steps to train for, on each rank. A larger value extends a finished run.
    steps: Annotated[Count, FREE] = 1_000_000
    # Steps between rows of metrics, each the mean since the last.
    log_every: Annotated[Count, FREE] = 2_048
    # Steps between evaluations on validation starts. 0 turns them off.
    eval_every: Annotated[Natural, FREE] = 50_000
    # Steps between checkpoints.
    save_every: Annotated[Count, FREE] = 50_000
    # Environments stepped side by side.
    envs: Count = 32
    # The discount of future rewards, for each step.
    discount: Share = 0.995
    # The width of each hidden layer, in the actor and in the critic.
    hidden: Annotated[tuple[Count, ...], NETWORK] = (64, 64)
    # The nonlinearity after each hidden layer.
    activation: Annotated[Literal["tanh", "relu"], NETWORK] = "tanh"
    # Remember the episode so far, for an environment whose observations do not tell everything.
    memory: Annotated[bool, NETWORK] = False
    # With --memory, the recent steps that can be recalled one by one. Sums reach further back.
    span: Annotated[int, Range(2, 2_048), NETWORK] = 128
    # Passes over each rollout.
    epochs: Count = 5
    # Steps in an update. An epoch leaves out those that do not fill a minibatch.
    batch_size: Count = 256
    # Adam's learning rate at the start.
    lr: Positive = 3e-3
    # Adam's first beta.
    momentum: Annotated[float, Range(0, 0.999)] = 0.9
    # Updates over which the learning rate falls to a twentieth. The default is all of the run's.
    lr_updates: Count | None = None
    # GAE's lambda: from 0, which trusts the critic after one step, to 1, which waits for rewards.
    gae_lambda: Share = 0.95
    # How far from 1 an action's probability ratio may move and still improve the objective.
    clip_range: Positive = 0.25
    # The weight of the critic's squared error, which is in units of the typical return.
    value_weight: NonNegative = 0.5
    # The weight of the entropy bonus.
    entropy_weight: NonNegative = 0.003
    # The weight of the KL divergence from the policy that collected the rollout.
    kl_weight: NonNegative = 0.0
    # The largest gradient norm.
    max_grad_norm: Positive = 0.5
    # The deviation of continuous actions at the start, where their bounds count as -1 and 1.
    initial_std: Positive = 0.7

    @property
    def minibatches(self) -> int:
        """Updates in an epoch."""
        return self.rollout_length * self.envs // self.batch_size

    def following(self, typed: Settings) -> Settings:
        """A memory learns from sequences, which have to be long enough to show what it is for."""
        if not self.memory:
            return super().following(typed)
        rollout = self.rollout_size if "rollout_size" in typed else self.envs * _SEQUENCE
        own: dict[str, Any] = {
            **_WITH_MEMORY,
            "entropy_weight": max(self.entropy_weight, 0.02),  # What to recall must first be seen.
            "rollout_size": rollout,
            "batch_size": max(1, rollout // 8),
        }
        own = {name: value for name, value in own.items() if name not in typed}
        return {**OnPolicyConfig.following(replace(self, **own), {**own, **typed}), **own}

    def check(self) -> None:
        if not self.minibatches:
            raise InputError(
                f"batch_size ({self.batch_size}) cannot exceed rollout_size ({self.rollout_size})."
            )


def _for_env(facts: Record) -> Settings:
    """The others' actions are noise in a return, so no agent looks further ahead than it must."""
    if "samples" in facts:
        return _AMONG_RIVALS
    discount = discount_within(facts, PPOConfig.discount)
    return {"gae_lambda": 0.8, "discount": discount} if "teams" in facts else {}


PPO = Recipe(
    summary="Proximal policy optimisation. For discrete or continuous actions.",
    defaults=PPOConfig(),
    policy=lazy("deadreckon.agents.ppo.policy:PPOPolicy"),
    agent="deadreckon.agents.ppo.agent:PPO",
    for_env=_for_env,
    smoke={
        **ON_POLICY_SMOKE,
        "batch_size": 16,
        "epochs": 2,
        "hidden": (32, 32),
        "lr_updates": 100,
    },
)
