"""The settings of SAC and DQN. The comment above a field is its help on the command line."""

from dataclasses import dataclass
from typing import Annotated

from deadreckon.config.settings import FREE, NETWORK, Count, Formerly, Natural, Positive, Share
from deadreckon.config.training import OffPolicyConfig


@dataclass(frozen=True)
class ModelFreeConfig(OffPolicyConfig):
    # Learn from the sign of each reward, as is usual for Atari. Scores stay unclipped.
    clip_rewards: bool = False
    # Learn values in units of the typical return so far. Scores stay in the reward's own units.
    normalise_returns: Annotated[bool, NETWORK, Formerly(False)] = True
    # The width of each hidden layer.
    hidden: Annotated[tuple[Count, ...], NETWORK] = (256, 256)
    # Transitions in an update.
    batch_size: Count = 256
    # Adam's learning rate.
    lr: Positive = 1e-3


@dataclass(frozen=True)
class SACConfig(ModelFreeConfig):
    # A Gymnasium id, module:factory, or module:id for one that importing your module registers.
    env: str = "Pendulum-v1"
    # Environments stepped side by side.
    envs: Count = 4
    # Updates for each environment step.
    updates_per_step: Positive = 0.25
    # Environment steps that replay holds.
    replay_size: Count = 300_000
    # Polyak averaging: the share of the way that the target critics move in each update.
    tau: Share = 0.01
    # The entropy bonus's first weight, against normalised returns. It is learned from there.
    temperature: Positive = 0.2
    # The entropy that the temperature steers to, in nats for each action scaled to [-1, 1].
    target_entropy: float = -1.0


@dataclass(frozen=True)
class DQNConfig(ModelFreeConfig):
    # Steps between evaluations on validation starts. 0 turns them off.
    eval_every: Annotated[Natural, FREE] = 10_000
    # Steps between checkpoints.
    save_every: Annotated[Count, FREE] = 10_000
    # Real rewards in a target, before the target network's estimate takes over.
    return_steps: Count = 3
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
