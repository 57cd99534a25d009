"""The settings that every agent has, and those of the agents that learn by acting.

The comment above a field is its help on the command line.
"""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from deadreckon.config.settings import (
    ENCODER,
    ENVIRONMENT,
    FREE,
    HIDDEN,
    LEARNER,
    LOCATION,
    NETWORK,
    OBJECT,
    UPLOAD,
    Arguments,
    Count,
    Natural,
    Positive,
    Range,
    Share,
)
from deadreckon.errors import InputError
from deadreckon.imports import Reference
from deadreckon.types import Record, Settings

BUILT_IN = "deadreckon/PickAndPlace"
_MANY_ENVS, _SHORTEST_ROLLOUT = 64, 16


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
    plans_with_rules: ClassVar[bool] = False
    """Whether its policy acts on a game's own states, and so needs the game in order to act."""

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
    # Further evaluations before the first of those: after half as many steps, a quarter, and so on.
    # By default a short run has as many as a learning curve needs.
    early_evals: Annotated[int, Range(0, 60), FREE] = 0
    # Stop once a validation score is at least this, or at most this where the score is an error.
    stop_at: Annotated[float | None, FREE] = None
    # Your function, as module:name. It is called with the trainer after each validation.
    callback: Annotated[str | None, FREE, LEARNER, OBJECT] = None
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
    # Ways of an earlier release that a run which it began still depends on.
    kept: Annotated[tuple[str, ...], HIDDEN] = ()

    @property
    def subject(self) -> str:
        """What the run trains on. It selects the tuned values and names the default folder."""
        return "default"

    def following(self, typed: Settings) -> Settings:
        """The defaults of a new run that follow from other values. None replaces one of `typed`."""
        if "eval_every" in typed or not self.eval_every:
            return {}
        halvings = math.ceil(math.log2(self.eval_every / max(1, self.steps // 4)))
        return {"early_evals": max(0, halvings)}

    def implied(self, typed: Settings) -> Settings:
        """What follows from `typed` in a run that exists, too."""
        return {}

    def inherited(self, pretrained: Record, typed: Settings) -> Settings:
        """What a new run takes from its `pretrained` policy.json, beside the network's settings."""
        return {}

    def read_to_inherit(self, pretrained: Record, typed: Settings) -> tuple[str, ...]:
        """The paths in that policy.json which `inherited` opens, and which so need trust first."""
        return ()

    def validates_after(self, step: int, stride: int) -> bool:
        """Whether a validation is due after the stride that ends at `step`."""
        before, every = step - stride, self.eval_every
        if every and before < every:
            return any(before < every >> k <= step for k in range(self.early_evals + 1))
        return bool(every) and step // every > before // every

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
    # Stop once the return is the same from every start, and at least the environment's
    # reward_threshold. Setting steps, stop_at, callback or eval_env turns this off.
    stop_when_solved: Annotated[bool, FREE] = True
    # Episodes behind the final score.
    test_episodes: Annotated[Count, FREE] = 100
    # Episodes of random actions that it is compared with, at most. 0 plays none.
    random_episodes: Annotated[Natural, FREE] = 20
    # Evaluation cuts an episode after this many steps. The default is the environment's own limit.
    episode_limit: Annotated[Count | None, FREE] = None
    # Environments that an evaluation steps side by side. The default is as many as in training.
    eval_envs: Annotated[Count | None, FREE] = None
    # Arguments for the environment's constructor, as JSON: '{"is_slippery": false}'.
    env_kwargs: Annotated[Arguments, ENVIRONMENT] = field(default_factory=Arguments, hash=False)
    # Gymnasium wrappers as module:name, from the inside out. Each is called with the environment.
    wrappers: Annotated[tuple[str, ...], ENVIRONMENT, OBJECT] = ()
    # Another environment to validate and test in, with the same spaces. The wrappers apply there.
    eval_env: Annotated[str | None, ENVIRONMENT, OBJECT] = None
    # Arguments for the environment of evaluations. Without --eval-env, they add to --env-kwargs.
    eval_env_kwargs: Annotated[Arguments, ENVIRONMENT] = field(
        default_factory=Arguments, hash=False
    )
    # Numbers in the environment's info to log: their mean, and their sum over each episode.
    log_info: Annotated[tuple[str, ...], FREE] = ()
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
    normalise_observations: Annotated[bool, NETWORK] = True
    # Also give a grid of bytes that is too small for an image one-hot, as its values may be codes.
    symbols: Annotated[bool, NETWORK] = True
    # Where observations have groups named policy and critic, the actor sees only the first.
    privileged: Annotated[bool, NETWORK] = True
    # The discount of future rewards, for each step.
    discount: Share = 0.99
    # Examples in an update. With many environments, the default grows.
    batch_size: Count = 64
    # Adam's learning rate.
    lr: Positive = 1e-3
    # auto trains convolutions and large products in bfloat16, on a processor that has it. mixed
    # also runs convolutions in it on a GPU, and bf16 does so anywhere.
    precision: Literal["auto", "fp32", "mixed", "bf16"] = "auto"
    # With --device cuda: run updates and searches as CUDA graphs, and keep any replay on the GPU.
    # This has not yet run on a GPU.
    graphs: Annotated[bool, FREE] = False

    @property
    def subject(self) -> str:
        return subject_of(self.env)

    @property
    def stride(self) -> int:
        """The steps that are collected at a time."""
        return self.envs

    @property
    def sizes(self) -> tuple[str, ...]:
        """The settings that decide how much of a device's memory a run takes."""
        return "batch_size", "envs", "eval_envs"

    @property
    def before_learning(self) -> str:
        """What has to happen before the first update."""
        return "the run is too short"

    def updates_by(self, step: int) -> int:
        """How often the agent has learned after so many environment steps."""
        return step // self.envs

    def following(self, typed: Settings) -> Settings:
        grown = self.for_many_envs(typed) if "envs" in typed else {}
        grown = {name: value for name, value in grown.items() if name not in typed}
        return {
            **TrainConfig.following(replace(self, **grown), typed),
            **grown,
            **self.implied(typed),
        }

    def implied(self, typed: Settings) -> Settings:
        has_own_end = typed.keys() & {"steps", "stop_at", "callback", "eval_env", "eval_env_kwargs"}
        return {"stop_when_solved": False} if has_own_end else {}

    def for_many_envs(self, typed: Settings) -> Settings:
        """The sizes that have to grow with the number of environments."""
        return {}


def subject_of(env: str) -> str:
    return env.removeprefix("__main__:").removesuffix("()") if isinstance(env, Reference) else env


def discount_within(facts: Record, most: float) -> float:
    """One that leaves little weight beyond the "limit" of an environment's episodes."""
    return round(min(most, 1 - 2.5 / max(25, facts.get("limit", math.inf))), 4)


class AlreadyLoaded(str):
    """The `pretrained` of a run whose checkpoint holds those weights, so that it may be gone."""

    run: Path

    @property
    def has_policy(self) -> bool:
        """Whether the run has saved a policy of its own, which says what it took over."""
        return (self.run / "policy" / "policy.json").exists()


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(RLConfig):
    """For an agent that learns from replay."""

    # Environment steps before the first update.
    warmup: Natural = 1_000
    # Updates for each environment step.
    updates_per_step: Positive = 0.25
    # The replay buffer's capacity, in environment steps.
    replay_size: Annotated[int, Range(2)] = 100_000
    # The n of n-step returns: rewards in a target before it bootstraps from the network's value.
    return_steps: Count = 1
    # Learn from the sign of each reward, as is usual for Atari. Scores stay unclipped.
    clip_rewards: bool = False

    @property
    def priorities(self) -> tuple[float, float] | None:
        """The exponents of prioritised replay and of its correction. None draws uniformly."""
        return None

    @property
    def sizes(self) -> tuple[str, ...]:
        return *super().sizes, *["replay_size"] * self.graphs

    @property
    def before_learning(self) -> str:
        return f"the warm-up takes {self.warmup} steps"

    @property
    def all_updates(self) -> int:
        """Those of the whole run, as the length of a schedule, and so at least 1."""
        return max(1, self.updates_by(self.steps))

    def updates_by(self, step: int) -> int:
        return int(max(0, step - self.warmup) * self.updates_per_step)

    def for_many_envs(self, typed: Settings) -> Settings:
        """Fewer and larger updates, which see each step as often, and room for whole episodes."""
        if (factor := min(8, self.envs // _MANY_ENVS)) < 2:
            return {}
        larger = {"batch_size": factor * self.batch_size} if "batch_size" not in typed else {}
        least = {"steps": 500, "replay_size": 200, "warmup": 4, "eval_every": 50, "save_every": 50}
        return {
            **{name: max(getattr(self, name), rows * self.envs) for name, rows in least.items()},
            **larger,
            **({"updates_per_step": self.updates_per_step / factor} if larger else {}),
        }

    def check(self) -> None:
        if self.replay_size < 2 * self.envs:
            raise InputError(
                f"replay_size must be at least {2 * self.envs} for {self.envs} environments."
            )


@dataclass(frozen=True, kw_only=True)
class TransitionsConfig(OffPolicyConfig):
    """For an agent that can learn from anyone's transitions."""

    # Demonstrations or logs with rewards to learn from too, or runs whose replay holds them.
    data: Annotated[tuple[str, ...], LOCATION] = ()
    # The share of each batch that comes from --data.
    data_share: Annotated[float, Range(0, 1, exclusive=True)] = 0.5
    # Where the environment has goals, the share of a batch that gets one which it went on to reach.
    hindsight: Annotated[Share, NETWORK] = 0.8


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(TransitionsConfig):
    """For an agent that learns from logs alone, and may then go on by acting."""

    # The environment to score in, and with --online to act in. Without --data, its scripted expert
    # records some. With neither, it is deadreckon/PickAndPlace.
    env: str | None = None  # type: ignore[assignment]
    # Logs with rewards to learn from, in any format that we read, or runs whose replay holds them.
    data: Annotated[tuple[str, ...], LOCATION] = ()
    # Updates to train for, or with --online environment steps. A larger value extends a run.
    steps: Annotated[Count, FREE] = 20_000
    # Also act in the environment, and learn from that. It is the default with --pretrained.
    online: bool = False
    # The spaces that a pretrained policy took from its data, since it had no environment.
    spaces: Annotated[Arguments, HIDDEN] = field(default_factory=Arguments, hash=False)

    @property
    def subject(self) -> str:
        return subject_of(self.env) if self.env else Path(*self.data[:1]).absolute().stem

    @property
    def stride(self) -> int:
        return self.envs if self.online else 1

    def updates_by(self, step: int) -> int:
        return super().updates_by(step) if self.online else step

    def for_many_envs(self, typed: Settings) -> Settings:
        return super().for_many_envs(typed) if self.online else {}

    def following(self, typed: Settings) -> Settings:
        return dict(super().following(typed)) | ({} if self.env or self.data else {"env": BUILT_IN})

    def inherited(self, pretrained: Record, typed: Settings) -> Settings:
        before, spec = pretrained["config"], pretrained["spec"]
        found = {name: before[name] for name in ("data", "discount") if name in before}
        if typed.get("env", before.get("env")) == before.get("env"):
            found |= {k: before[k] for k in ("env", "env_kwargs", "wrappers") if k in before}
        if "from_data" in spec:
            found["spaces"] = {name: spec[name] for name in ("observation_space", "action_space")}
        return found | {"online": bool(typed.get("env", found.get("env")))}

    def check(self) -> None:
        super().check()
        if self.online and not self.env:
            raise InputError("--online needs an environment to act in. Name it with --env.")


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(RLConfig):
    """For an agent that learns from rollouts."""

    # Environment steps that are collected and then learned from, rounded up to a multiple of envs.
    # The default is at least 16 for each environment.
    rollout_size: Annotated[int, Range(2)] = 2_048

    @property
    def rollout_length(self) -> int:
        """The steps that each environment takes in a rollout."""
        return math.ceil(self.rollout_size / self.envs)

    @property
    def sizes(self) -> tuple[str, ...]:
        return *super().sizes, "rollout_size"

    @property
    def before_learning(self) -> str:
        return f"a rollout takes {self.rollout_size} steps"

    def updates_by(self, step: int) -> int:
        return math.ceil(step / self.envs) // self.rollout_length

    def for_many_envs(self, typed: Settings) -> Settings:
        """Rollouts stay long enough for advantages to look ahead, and have as many minibatches."""
        rollout = self.rollout_size
        if "rollout_size" not in typed:
            rollout = max(rollout, _SHORTEST_ROLLOUT * self.envs)
        if self.envs <= 2 * _MANY_ENVS:
            return {}
        least = {"steps": 100, "log_every": 1, "eval_every": 3, "save_every": 10}
        return {
            **{name: max(getattr(self, name), count * rollout) for name, count in least.items()},
            "rollout_size": rollout,
            "batch_size": max(self.batch_size, rollout // 16),
        }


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

OFF_POLICY_SMOKE = {**RL_SMOKE, "warmup": 40, "updates_per_step": 0.25, "replay_size": 160}
"""The same for those with replay, which is small enough to wrap around."""

ON_POLICY_SMOKE = {**RL_SMOKE, "rollout_size": 32}
"""The same for those with rollouts, in the middle of which most saves fall."""
