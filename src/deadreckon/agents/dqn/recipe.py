"""DQN's settings, and its entry in the catalogue. The comment above a field is its help."""

from dataclasses import dataclass
from typing import Annotated

from deadreckon.config.recipe import Recipe, lazy
from deadreckon.config.settings import FREE, NETWORK, Count, Natural, Positive, Share
from deadreckon.config.training import ATARI_100K, OFF_POLICY_SMOKE, TransitionsConfig


@dataclass(frozen=True)
class DQNConfig(TransitionsConfig):
    # Steps between evaluations on validation starts. 0 turns them off.
    eval_every: Annotated[Natural, FREE] = 10_000
    # Steps between checkpoints.
    save_every: Annotated[Count, FREE] = 10_000
    # Real rewards in a target, before the target network's estimate takes over.
    return_steps: Count = 3
    # Learn values in units of the typical return so far. Scores stay in the reward's own units.
    normalise_returns: Annotated[bool, NETWORK] = True
    # The width of each hidden layer.
    hidden: Annotated[tuple[Count, ...], NETWORK] = (128, 128)
    # Transitions in an update.
    batch_size: Count = 64
    # Updates over which the learning rate falls to a tenth. The default is all of the run's.
    lr_updates: Count | None = None
    # The largest gradient norm.
    clip: Positive = 10.0
    # Updates between copies to the target network.
    target_every: Count = 100
    # Epsilon-greedy: the chance of a random action, once it has fallen from 1.
    epsilon: Share = 0.05
    # Environment steps over which epsilon falls, after the warm-up. The default is a fifth of the
    # run's.
    epsilon_steps: Count | None = None
    # Replay transitions more often the larger their last error.
    prioritised: bool = False
    # With --prioritised, replay draws by error to this power. 0 draws uniformly.
    priority_exponent: Share = 0.6
    # The exponent of the importance weights that undo the bias of priorities, from 0 to 1.
    priority_correction: Share = 0.4

    @property
    def priorities(self) -> tuple[float, float] | None:
        return (self.priority_exponent, self.priority_correction) if self.prioritised else None


DQN = Recipe(
    summary="Double Q-learning with n-step returns. For discrete actions.",
    defaults=DQNConfig(),
    policy=lazy("deadreckon.agents.dqn.agent:QNetwork"),
    agent="deadreckon.agents.dqn.agent:DQN",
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
    smoke={
        **OFF_POLICY_SMOKE,
        "batch_size": 16,
        "hidden": (32, 32),
        "lr_updates": 25_000,
        "epsilon_steps": 100,
        "target_every": 10,
    },
)
