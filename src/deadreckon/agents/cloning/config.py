"""The settings of bc, diffusion-policy and act. The comment above a field is its help."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from deadreckon.config.imitation import AugmentConfig, HeadConfig, VisionConfig
from deadreckon.config.settings import (
    ENCODER,
    ENVIRONMENT,
    FREE,
    LEARNER,
    LOCATION,
    NETWORK,
    OBJECT,
    Arguments,
    Count,
    Natural,
    NonNegative,
    Positive,
    Share,
)
from deadreckon.config.training import TrainConfig, subject_of
from deadreckon.errors import InputError

BUILT_IN = "deadreckon/PickAndPlace"
FROM_DATA = "data"


@dataclass(frozen=True, kw_only=True)
class CloningConfig(TrainConfig):
    # Demonstrations in any format that we read. Without them, --env's scripted expert records some.
    data: Annotated[tuple[str, ...], LOCATION] = ()
    # The environment to score in: an id, module:id or module:factory, or "data" for the one that a
    # robomimic file names. With neither this nor --data, it is deadreckon/PickAndPlace.
    env: str | None = None
    # Arguments for the environment's constructor, as JSON.
    env_kwargs: Annotated[Arguments, ENVIRONMENT] = field(default_factory=Arguments, hash=False)
    # Gymnasium wrappers as module:name, from the inside out.
    wrappers: Annotated[tuple[str, ...], ENVIRONMENT, OBJECT] = ()
    # The fields to observe. The default is every observation that the environment gives too.
    inputs: Annotated[tuple[str, ...], NETWORK] = ()
    # New names for the data's fields, as OLD=NEW. OLD may be a slice, or several fields joined by
    # a plus: img=pixels 'state[:2]=agent_pos'.
    rename: Annotated[tuple[str, ...], NETWORK] = ()
    # The most episodes of --data to train on. Without it, the number to record, by default 200.
    demonstrations: Count | None = None

    # Recent observations that the policy sees.
    history: Annotated[Count, NETWORK] = 2
    # Actions that it predicts at once.
    chunk: Annotated[Count, NETWORK] = 16
    # Steps until it predicts again. The default is half a chunk.
    execute: Count | None = None
    # Temporal ensembling: act on the mean of all the chunks that cover a step, of which the i-th
    # oldest weighs exp(-ensembling * i). Without it, a new chunk replaces the old one.
    ensembling: NonNegative | None = None
    # Learn actions that are targets, such as joint positions, relative to the state they follow.
    relative: Annotated[bool, NETWORK] = True
    # Octaves of Fourier features of the state. The first lets an angle wrap around.
    octaves: Annotated[Natural, NETWORK] = 1
    # Also give the network the product of each pair of those features, at the newest step. One
    # object's position in another's frame is a sum of these. It suits a state of a few numbers.
    products: Annotated[bool, NETWORK] = False
    # words, one-hot, none, or a text model for embed_tasks: bert, clip, a name or a folder.
    language: Annotated[str, ENCODER] = "words"
    # Your own encoder of all the inputs, as module:name. It is called with their space.
    encoder: Annotated[str | None, ENCODER, OBJECT, NETWORK] = None
    # Your subclass of the agent, as module:name, for instance to add a term to its loss.
    learner: Annotated[str | None, LEARNER, OBJECT] = None

    # Updates to train for. A larger value extends a finished run.
    steps: Annotated[Count, FREE] = 20_000
    # Windows in an update, on each rank. The default is 256, or 64 with cameras.
    batch_size: Count | None = None
    # AdamW's peak learning rate.
    lr: Positive = 2e-3
    # Updates over which the learning rate rises, and falls to a hundredth. The default is --steps.
    lr_updates: Count = 20_000
    # AdamW's weight decay.
    weight_decay: NonNegative = 0.1
    # In training, shift each number of the state by Gaussian noise with this share of its range
    # as its deviation. The policy then does better between demonstrations, and is less precise.
    state_noise: Share = 0.0
    # The largest gradient norm.
    clip: Positive = 1.0
    # Decay of the exponential moving average of the weights, which is the policy.
    ema: Share = 0.999
    # mixed is bfloat16, or else float16, on a GPU, and float32 on a CPU.
    precision: Literal["fp32", "bf16", "fp16", "mixed"] = "mixed"

    # Megabytes of resized data to keep in memory. What is larger is read as it is needed.
    cache: Annotated[Natural, FREE] = 2_000
    # Megabytes of decoded video to keep in the user's cache folder, for data too large for memory.
    disk_cache: Annotated[Natural, FREE] = 10_000
    # Processes that load batches ahead, for data that is too large for memory.
    workers: Annotated[Natural, FREE] = 0
    # Steps between evaluations on validation starts. 0 turns them off.
    eval_every: Annotated[Natural, FREE] = 5_000
    # Episodes in each evaluation during training.
    eval_episodes: Annotated[Count, FREE] = 10
    # Episodes behind the final score.
    test_episodes: Annotated[Count, FREE] = 100
    # Evaluation cuts an episode after this many steps, as some environments never do.
    episode_limit: Annotated[Count, FREE] = 2_000
    # The part of the network that turns features into a chunk of actions.
    head: HeadConfig = HeadConfig()
    # How each camera is resized, cropped and encoded.
    vision: VisionConfig = VisionConfig()
    # Random changes to pictures in training.
    augment: AugmentConfig = AugmentConfig()

    @property
    def task(self) -> str | None:
        """The environment, if there is one."""
        return self.env or (None if self.data else BUILT_IN)

    @property
    def subject(self) -> str:
        if self.data and self.task in (None, FROM_DATA):
            return Path(self.data[0]).absolute().stem
        return subject_of(self.task or BUILT_IN)

    def check(self) -> None:
        self.head.check()
        if self.env == FROM_DATA and not self.data:
            raise InputError("--env data takes the environment that --data names, so give --data.")
        if (self.execute or 0) > self.chunk:
            raise InputError(f"execute is {self.execute}, and a chunk has only {self.chunk}.")
        if self.ensembling is not None and (self.execute or 1) == self.chunk:
            raise InputError(
                "ensembling needs chunks that overlap, so execute must be below chunk."
            )
