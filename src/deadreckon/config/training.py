"""The settings that every agent has, and those of the agents that learn by acting.

The comment above a field is its help on the command line.
"""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

from deadreckon.config.settings import (
    ENCODER,
    ENVIRONMENT,
    FREE,
    LEARNER,
    LOCATION,
    NETWORK,
    OBJECT,
    UPLOAD,
    Arguments,
    Count,
    Formerly,
    Natural,
    Positive,
    Range,
    Share,
)
from deadreckon.errors import InputError
from deadreckon.imports import Reference


@dataclass(frozen=True, kw_only=True)
class WandBConfig:
    """Weights & Biases, which is off until a project is named."""

    # The project to log to.
    project: str | None = None
    # The team or user that owns it.
    entity: str | None = None
    # Groups runs, such as the seeds of one setting.
    group: str | None = None
    # The run's display name.
    name: str | None = None
    # Labels to filter by.
    tags: tuple[str, ...] = ()
    # A run folder keeps one W&B run for each job type.
    job_type: str = "train"
    # Overrides WANDB_MODE.
    mode: Literal["online", "offline", "disabled"] | None = None

    def __bool__(self) -> bool:
        return bool(self.project)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    # Decides every random draw of the run.
    seed: Annotated[int, Range(0, 2**63)] = 0
    # Updates to train for. A larger value extends a finished run.
    steps: Annotated[Count, FREE] = 10_000
    # cpu, cuda, cuda:N, mps, or auto for the best one present.
    device: Annotated[str, FREE] = "cpu"
    # CPU threads for torch. Small networks are fastest on one.
    threads: Annotated[int, Range(1, 1024), FREE] = 1
    # Steps between rows of metrics, each the mean since the last.
    log_every: Annotated[Count, FREE] = 200
    # Steps between evaluations on validation starts. 0 turns them off.
    eval_every: Annotated[Natural, FREE] = 2_000
    # Steps between checkpoints.
    save_every: Annotated[Count, FREE] = 2_000
    # Checkpoints to keep.
    keep: Annotated[Count, FREE] = 3
    # Record the final policy, if the environment can render.
    video: Annotated[bool, FREE] = True
    # Also log to TensorBoard, in the run's tensorboard/ folder.
    tensorboard: Annotated[bool, FREE] = False
    # Weights & Biases, which is off until a project is named.
    wandb: Annotated[WandBConfig, FREE, UPLOAD] = WandBConfig()

    @property
    def subject(self) -> str:
        """What the run trains on. It selects the tuned values and names the default folder."""
        return "default"

    def check(self) -> None:
        """Raise an InputError for values that are in range one by one, but do not go together."""


@dataclass(frozen=True, kw_only=True)
class RLConfig(TrainConfig):
    """For any agent that learns by acting in an environment."""

    # A Gymnasium id, module:factory, or module:id for one that importing your module registers.
    env: str = "CartPole-v1"
    # Environment steps to train for, on each rank. A larger value extends a finished run.
    steps: Annotated[Count, FREE] = 100_000
    # Environments stepped side by side.
    envs: Count = 8
    # Processes to spread them over, for slow simulators. It changes no result.
    workers: Annotated[Natural, FREE] = 0
    # Episodes in each evaluation during training.
    eval_episodes: Annotated[Count, FREE] = 10
    # Episodes behind the final score.
    test_episodes: Annotated[Count, FREE] = 100
    # Episodes of random actions that it is compared with, at most. 0 plays none.
    random_episodes: Annotated[Natural, FREE] = 20
    # Evaluation cuts an episode after this many steps, as some environments never do.
    episode_limit: Annotated[Count, FREE] = 10_000
    # Environments that an evaluation steps side by side. The default is as many as in training.
    eval_envs: Annotated[Count | None, FREE, Formerly(50)] = None
    # Arguments for the environment's constructor, as JSON: '{"is_slippery": false}'.
    env_kwargs: Annotated[Arguments, ENVIRONMENT] = field(default_factory=Arguments, hash=False)
    # Gymnasium wrappers as module:name, from the inside out. Each is called with the environment.
    wrappers: Annotated[tuple[str, ...], ENVIRONMENT, OBJECT] = ()

    @property
    def subject(self) -> str:
        return subject_of(self.env)


def subject_of(env: str) -> str:
    return env.removeprefix("__main__:").removesuffix("()") if isinstance(env, Reference) else env


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(RLConfig):
    """For one that learns from replay."""

    # Environment steps before the first update.
    warmup: Natural = 1_000
    # Updates for each environment step.
    updates_per_step: Positive = 0.25
    # The replay buffer's capacity, in environment steps.
    replay_size: Annotated[int, Range(2)] = 100_000

    def updates_by(self, step: int) -> int:
        """How many updates have been made after so many environment steps."""
        return int(max(0, step - self.warmup) * self.updates_per_step)

    def check(self) -> None:
        if self.replay_size < 2 * self.envs:
            raise InputError(
                f"replay_size must be at least {2 * self.envs} for {self.envs} environments."
            )


class AlreadyLoaded(str):
    """The `pretrained` of a run whose checkpoint holds those weights, so that it may be gone."""


@dataclass(frozen=True, kw_only=True)
class LearnerConfig(RLConfig):
    """For one whose network and loss a user can change."""

    # Your own observation encoder, as module:name. It is called with the observation space.
    encoder: Annotated[str | None, ENCODER, OBJECT, NETWORK] = None
    # Your subclass of the agent, as module:name, for instance to add a term to its loss.
    learner: Annotated[str | None, LEARNER, OBJECT] = None
    # A run, policy folder or hf://OWNER/NAME whose network this run starts from.
    pretrained: Annotated[str | None, LOCATION] = None
    # Consecutive observations that the network sees.
    frame_stack: Annotated[Count, NETWORK] = 1
    # Standardise the numbers of an observation by their running mean and deviation, instead of
    # scaling them by their declared bounds. Your own encoder gets them raw either way.
    normalise_observations: Annotated[bool, NETWORK, Formerly(False)] = True
    # The discount of future rewards, for each step.
    discount: Share = 0.99
    # Examples in an update.
    batch_size: Count = 64
    # What convolutional networks compute in. mixed is bf16 on a GPU that has it.
    precision: Literal["fp32", "mixed", "bf16"] = "fp32"


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(LearnerConfig, OnlineConfig):
    # The n of n-step returns: rewards in a target before it bootstraps from the network's value.
    return_steps: Count = 1
    # With --device cuda: keep replay and the search on the GPU, and run updates and searches as
    # CUDA graphs while the environments step. This has not yet run on a GPU.
    graphs: Annotated[bool, FREE] = False


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(LearnerConfig):
    # Environment steps that are collected and then learned from, rounded up to a multiple of envs.
    rollout_size: Annotated[int, Range(2)] = 2_048

    @property
    def rollout_length(self) -> int:
        """The steps that each environment takes in a rollout."""
        return math.ceil(self.rollout_size / self.envs)

    def rollouts_by(self, step: int) -> int:
        """How many rollouts are complete once the run has reached `step`."""
        return math.ceil(step / self.envs) // self.rollout_length


ATARI_100K = {
    "steps": 100_000,
    "warmup": 2_000,
    "replay_size": 120_000,  # Every step, and a row more for each life.
    "frame_stack": 4,
    "log_every": 1_000,
    "eval_every": 15_000,
    "save_every": 10_000,
    "eval_episodes": 8,
    "test_episodes": 32,
    "eval_envs": 32,
    "episode_limit": 27_000,
}
"""The protocol of the Atari 100k benchmark, which every agent follows in those games."""

RL_SMOKE = {
    "steps": 240,
    "envs": 2,
    "log_every": 20,
    "eval_every": 120,
    "save_every": 40,
    "keep": 6,
    "eval_episodes": 2,
    "test_episodes": 3,
    "episode_limit": 30,
}
"""The part of `--smoke` that agents which learn by acting share."""

ONLINE_SMOKE = {**RL_SMOKE, "warmup": 40, "updates_per_step": 0.25, "replay_size": 160}
"""The same for those with replay, which is small enough to wrap around."""
