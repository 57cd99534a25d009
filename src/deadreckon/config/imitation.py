"""The settings of the agents that learn from demonstrations.

The comment above a field is its help on the command line.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from deadreckon.config.settings import (
    ENCODER,
    ENVIRONMENT,
    FREE,
    LEARNER,
    LOCATION,
    NETWORK,
    OBJECT,
    OF_THE_DATA,
    Arguments,
    Count,
    Natural,
    NonNegative,
    Positive,
    Range,
    Share,
)
from deadreckon.config.training import BUILT_IN, TrainConfig, subject_of
from deadreckon.errors import InputError

FROM_DATA = "data"
NOISE_LEVELS = 100
ATTENTION_WIDTH = 32


@dataclass(frozen=True)
class VisionConfig:
    """The encoder of each camera."""

    # small, which suits a CPU, or resnet18. Both train from scratch. Any other name is that of a
    # pretrained backbone on Hugging Face, such as facebook/dinov2-small, or of its folder. With
    # None, lifelong and video-action use a few convolutions of their own.
    backbone: Annotated[str | None, ENCODER] = "small"
    # Train a pretrained backbone too, at a hundredth of the learning rate, instead of freezing it.
    fine_tune: Annotated[bool, NETWORK] = False
    # A camera is shrunk until its longer side fits this, and keeps its aspect ratio. The default
    # is --model.image-size where there is one, and else 96 for small and 224 for other backbones.
    size: Annotated[int | None, Range(16), NETWORK] = None
    # The share of each side that the encoder sees: a random crop in training, and then the centre.
    crop: Annotated[float, Range(0.5, 1), NETWORK] = 0.875
    # Spatial-softmax keypoints for each camera.
    keypoints: Annotated[Count, NETWORK] = 32
    # How many of resnet18's four stages to keep.
    stages: Annotated[int, Range(1, 4), NETWORK] = 4

    @property
    def longest_side(self) -> int:
        return self.size or (96 if self.backbone == "small" else 224)


@dataclass(frozen=True)
class AugmentConfig:
    """Random changes to pictures in training. All the frames of a window change alike."""

    # The furthest that a picture moves each way, in pixels. Its edges repeat to fill the gap.
    shift: Natural = 0
    # Colour jitter: brightness, contrast and saturation each change by up to this share.
    jitter: Share = 0.0
    # Your own function, as module:name, which runs last. It takes one camera's pictures as a uint8
    # tensor [batch, frames, height, width, 3], and returns the like.
    hook: Annotated[str | None, LEARNER, OBJECT] = None


@dataclass(frozen=True)
class HeadConfig:
    """The part of the network that turns features into a chunk of actions."""

    # A Gaussian mixture, Diffusion Policy's denoiser, ACT's transformer, or a diffusion
    # transformer that also predicts video. step is one linear layer, for a chunk of one action.
    kind: Annotated[Literal["step", "mixture", "diffusion", "act", "video"], NETWORK] = "diffusion"
    # The width of its hidden layers.
    width: Annotated[Count, NETWORK] = 256
    # Residual blocks of an MLP, levels of a U-Net, or encoder layers of a transformer.
    layers: Annotated[Count, NETWORK] = 3
    # mixture: the number of Gaussians.
    modes: Annotated[Count, NETWORK] = 5
    # mixture and step: a Gaussian's smallest deviation, in deviations of the actions. The default
    # is 0.1, or 0.5 for step. With less, an expert's constant actions draw all of the gradient.
    least_deviation: Annotated[Positive | None, NETWORK] = None
    # mixture and step: draw each action, instead of taking the mean of the heaviest Gaussian.
    sample: bool = False
    # diffusion: an MLP suits a CPU. The U-Net is the paper's, and doubles its width at each level.
    denoiser: Annotated[Literal["mlp", "unet"], NETWORK] = "mlp"
    # diffusion and video: DDIM steps for each chunk.
    sampling_steps: Annotated[int, Range(1, NOISE_LEVELS)] = 10
    # diffusion: scales the noise that sampling starts from. Below 1, chunks are more typical.
    temperature: NonNegative = 0.7
    # diffusion: noisy copies of each chunk in an update. They share one pass through the encoder.
    # The default is 1, or 4 with cameras.
    draws: Count | None = None
    # act: the size of the latent that explains a demonstrator's style.
    latent: Annotated[Count, NETWORK] = 32
    # act: the weight of the latent's KL divergence.
    kl_weight: NonNegative = 10.0
    # video: the side of a patch of a frame, in pixels. Each patch is a token.
    patch: Annotated[Count, NETWORK] = 16
    # video: the weight of the frame's loss. That of the actions weighs 1.
    frame_weight: NonNegative = 0.5

    def check(self) -> None:
        if self.width % ATTENTION_WIDTH:
            raise InputError(f"head.width must be a multiple of {ATTENTION_WIDTH}.")


@dataclass(frozen=True, kw_only=True)
class ImitationConfig(TrainConfig):
    """What all of them have. Each recipe sets its own defaults."""

    shares: ClassVar[tuple[float, float, float]] = 0.9, 0.05, 0.05
    """Of the episodes: for training, validation and test, where some are held out."""
    keeps_every_step: ClassVar[bool] = False
    """Whether cleaning leaves padding and pauses in."""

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
    inputs: Annotated[tuple[str, ...], NETWORK, OF_THE_DATA] = ()
    # New names for the data's fields, as OLD=NEW. OLD may be a slice, or several fields joined by
    # a plus: img=pixels 'state[:2]=agent_pos'.
    rename: Annotated[tuple[str, ...], NETWORK, OF_THE_DATA] = ()
    # The most episodes of --data to train on, for each task. Without it, the number to record.
    demonstrations: Count | None = None
    # Keep some episodes out of training, to score the policy on. --no-holdout trains on all.
    holdout: bool = True
    # Bring data sets to one order and unit of joints, mend sentinel readings, unwrap angles, and
    # leave out padding and pauses.
    clean: bool = True
    # Train only on the steps where these fields are true, such as intervention. A success label
    # counts for its whole episode. An episode without the field is used whole.
    select: tuple[str, ...] = ()
    # Draw the steps where a field is true this many times as often, as in intervention=5.
    weight: tuple[str, ...] = ()
    # A run of this agent, its policy folder or hf://OWNER/NAME, to fine-tune.
    pretrained: Annotated[str | None, LOCATION] = None
    # Your own encoder of all the inputs, as module:name. It is called with their space.
    encoder: Annotated[str | None, ENCODER, OBJECT, NETWORK] = None
    # Your subclass of the agent, as module:name, for instance to add a term to its loss.
    learner: Annotated[str | None, LEARNER, OBJECT] = None

    # Actions that the policy predicts at once. The default is 16, or 1 for the step head, and for
    # data whose actions are discrete or change quickly.
    chunk: Annotated[Count | None, NETWORK] = None
    # Steps until it predicts again. The default is half a chunk.
    execute: Count | None = None
    # Temporal ensembling: act on the mean of all the chunks that cover a step, of which the i-th
    # oldest weighs exp(-ensembling * i). Without it, a new chunk replaces the old one.
    ensembling: NonNegative | None = None
    # Learn actions that are targets, such as joint positions, relative to the state they follow.
    relative: Annotated[bool, NETWORK] = True
    # Keep such a target as near to the present state as the demonstrations' were.
    limit_jumps: bool = True

    # Windows in an update, on each rank. The default is 256, or 64 with cameras.
    batch_size: Count | None = None
    # AdamW's peak learning rate.
    lr: Positive = 2e-3
    # AdamW's weight decay.
    weight_decay: NonNegative = 0.1
    # In training, shift each number of the state by Gaussian noise with this share of its range
    # as its deviation. The policy then does better between demonstrations, and is less precise.
    state_noise: Share = 0.0
    # The largest gradient norm.
    clip: Positive = 1.0
    # mixed is bfloat16 on a GPU that has it, and float16 on another. On a processor that has
    # bfloat16, it is that for the cameras' backbones and for large products.
    precision: Literal["fp32", "bf16", "fp16", "mixed"] = "mixed"
    # With --device cuda: run updates as CUDA graphs. This has not yet run on a GPU.
    graphs: Annotated[bool, FREE] = False

    # Megabytes of resized data to keep in memory. What is larger is read as it is needed.
    cache: Annotated[Natural, FREE] = 2_000
    # Megabytes of decoded video to keep in the user's cache folder, for data too large for memory.
    disk_cache: Annotated[Natural, FREE] = 10_000
    # Windows in the shuffle buffer. Training data with more, and with video files, is drawn from
    # stretches of 128 steps that take turns in it, so that decoding is fast. 0 is a full shuffle.
    shuffle_buffer: Natural = 0
    # Processes that load batches ahead, for data that is too large for memory.
    workers: Annotated[Natural, FREE] = 0
    # Episodes behind the final score.
    test_episodes: Annotated[Count, FREE] = 100
    # Evaluation cuts an episode after this many steps, as some environments never do.
    episode_limit: Annotated[Count, FREE] = 2_000
    # How each camera is resized, cropped and encoded.
    vision: VisionConfig = VisionConfig()
    # Random changes to pictures in training.
    augment: AugmentConfig = AugmentConfig()

    if TYPE_CHECKING:  # Each is a setting, or follows from some.

        @property
        def head(self) -> HeadConfig: ...
        @property
        def history(self) -> int: ...
        @property
        def language(self) -> str: ...

    @property
    def task(self) -> str | None:
        """The environment, if there is one."""
        return self.env or (None if self.data else BUILT_IN)

    @property
    def env_follows_data(self) -> bool:
        """robosuite is set up as the data was recorded, since actions depend on its controller."""
        name = self.task or ""
        return bool(self.data) and (name == FROM_DATA or name.startswith("robosuite/"))

    @property
    def subject(self) -> str:
        if self.data and self.task in (None, FROM_DATA):
            return Path(self.data[0]).absolute().stem
        return subject_of(self.task or BUILT_IN)

    @property
    def chunk_length(self) -> int:
        return self.chunk or (1 if self.head.kind == "step" else 16)

    @property
    def keeps_aspect(self) -> bool:
        return True

    def camera_size(self, height: int, width: int) -> tuple[int, int]:
        """What frames of this size are resized to, before the crop."""
        return shrunk(height, width, self.vision.longest_side)

    def check(self) -> None:
        self.head.check()
        chunk = self.chunk_length
        if self.env == FROM_DATA and not self.data:
            raise InputError("--env data takes the environment that --data names, so give --data.")
        if self.rename and not self.data:
            raise InputError("--rename changes the fields of --data, so give --data.")
        if self.head.kind == "step" and chunk > 1:
            raise InputError("--chunk needs --head.kind mixture, diffusion, act or video.")
        if (self.execute or 0) > chunk:
            raise InputError(f"execute is {self.execute}, and a chunk has only {chunk}.")
        if self.ensembling is not None and (self.execute or 1) == chunk:
            raise InputError("ensembling needs chunks that overlap: execute must be below chunk.")
        if self.vision.fine_tune and not self.vision.backbone:
            raise InputError("vision.fine_tune needs a pretrained vision.backbone.")


@dataclass(frozen=True, kw_only=True)
class SingleTaskConfig(ImitationConfig):
    """For an agent that learns from all of its data at once, and acts with averaged weights."""

    # Recent observations that the policy sees.
    history: Annotated[Count, NETWORK] = 2
    # Updates over which the learning rate rises, and falls to a hundredth. The default is --steps.
    lr_updates: Count = 20_000
    # Decay of the exponential moving average of the weights, which is the policy.
    ema: Share = 0.999
    # Episodes in each evaluation during training.
    eval_episodes: Annotated[Count, FREE] = 10


@dataclass(frozen=True, kw_only=True)
class CloningConfig(SingleTaskConfig):
    """The settings of bc, diffusion-policy and act."""

    # Octaves of Fourier features of the state. The first lets an angle wrap around.
    octaves: Annotated[Natural, NETWORK] = 1
    # Also give the network the product of each pair of those features, at the newest step. One
    # object's position in another's frame is a sum of these. It suits a state of a few numbers.
    products: Annotated[bool, NETWORK] = False
    # words, one-hot, none, or a text model for embed_tasks: bert, clip, a name or a folder.
    language: Annotated[str, ENCODER] = "words"
    # The part of the network that turns features into a chunk of actions.
    head: HeadConfig = HeadConfig()

    def check(self) -> None:
        super().check()
        if not self.vision.backbone:
            raise InputError("This agent needs a vision.backbone, such as small or resnet18.")


SINGLE_TASK_SMOKE = {
    "demonstrations": 4,
    "steps": 24,
    "lr_updates": 24,
    "batch_size": 4,
    "eval_episodes": 1,
    "test_episodes": 2,
    "episode_limit": 8,
    "log_every": 2,
    "eval_every": 12,
    "save_every": 4,
    "keep": 6,
}
"""The part of `--smoke` that the agents with a `SingleTaskConfig` share."""


def shrunk(height: int, width: int, longest: int) -> tuple[int, int]:
    """Within `longest`, at the same aspect ratio."""
    scale = min(1, longest / max(height, width))
    return max(16, round(height * scale)), max(16, round(width * scale))
