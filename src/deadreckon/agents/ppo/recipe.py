"""PPO's settings, and its entry in the catalogue. The comment above a field is its help."""

from dataclasses import dataclass
from typing import Annotated, Literal

from deadreckon.config.recipe import Recipe, lazy
from deadreckon.config.settings import FREE, NETWORK, Count, Natural, NonNegative, Positive, Share
from deadreckon.config.training import ON_POLICY_SMOKE, OnPolicyConfig
from deadreckon.errors import InputError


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
    # Passes over each rollout.
    epochs: Count = 5
    # Steps in an update. An epoch leaves out those that do not fill a minibatch.
    batch_size: Count = 256
    # Adam's learning rate at the start.
    lr: Positive = 3e-3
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
    # The largest gradient norm.
    max_grad_norm: Positive = 0.5
    # The deviation of continuous actions at the start, where their bounds count as -1 and 1.
    initial_std: Positive = 0.7

    @property
    def minibatches(self) -> int:
        """Updates in an epoch."""
        return self.rollout_length * self.envs // self.batch_size

    def check(self) -> None:
        if not self.minibatches:
            raise InputError(
                f"batch_size ({self.batch_size}) cannot exceed rollout_size ({self.rollout_size})."
            )


PPO = Recipe(
    summary="Proximal policy optimisation. For discrete or continuous actions.",
    defaults=PPOConfig(),
    policy=lazy("deadreckon.agents.ppo.agent:ActorCritic"),
    agent="deadreckon.agents.ppo.agent:PPO",
    smoke={
        **ON_POLICY_SMOKE,
        "batch_size": 16,
        "epochs": 2,
        "hidden": (32, 32),
        "lr_updates": 100,
    },
)
