"""Video-action diffusion's settings. The comment above a field is its help on the command line."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from deadreckon.config.imitation import AugmentConfig
from deadreckon.config.settings import (
    ENCODER,
    FREE,
    LOCATION,
    NETWORK,
    OBJECT,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Range,
    Share,
)
from deadreckon.config.training import TrainConfig
from deadreckon.errors import InputError

BUILT_IN = "deadreckon/PickAndPlace"
LEVELS = 100
HEAD_WIDTH = 32


class Shape(NamedTuple):
    width: int
    layers: int
    image_size: int
    patch: int
    channels: int


_SIZES = {
    "small": Shape(width=96, layers=3, image_size=64, patch=16, channels=16),
    "medium": Shape(width=384, layers=8, image_size=128, patch=16, channels=32),
    "large": Shape(width=768, layers=12, image_size=224, patch=16, channels=64),
}


@dataclass(frozen=True)
class ModelConfig:
    """The transformer, and the encoders of what it is conditioned on."""

    # A preset for width, layers, image-size, patch and channels. small suits a CPU, and the others
    # a GPU.
    size: Literal["small", "medium", "large"] = "small"
    # The width of a token's embedding.
    width: Count | None = None
    # Transformer blocks.
    layers: Count | None = None
    # The longer side of each camera's frames as the model sees them, in pixels.
    image_size: Annotated[int, Range(16)] | None = None
    # The side of an image patch, in pixels. Each patch is a token.
    patch: Count | None = None
    # Channels in the first layer of the default camera encoder.
    channels: Count | None = None
    # none, words, one-hot, or a text model for embed_tasks: bert, clip, a name or a folder.
    language: Annotated[str, ENCODER] = "words"
    # Cameras keep their aspect ratio. Without this, each is squashed to a square.
    keep_aspect: Annotated[bool, NETWORK] = True
    # Learned tokens without input or loss, through which actions and patches can share
    # information. The paper has 8.
    registers: Annotated[Natural, NETWORK] = 0
    # Diffuse the latents of this pretrained VAE instead of pixels: a diffusers AutoencoderKL or
    # AutoencoderTiny, by its name on Hugging Face, such as stabilityai/sdxl-vae, or its folder.
    vae: Annotated[str | None, ENCODER] = None

    @property
    def shape(self) -> Shape:
        preset = _SIZES[self.size]._asdict()
        return Shape(*(getattr(self, name) or value for name, value in preset.items()))


@dataclass(frozen=True)
class CameraConfig:
    """How the model looks at each camera's recent frames."""

    # small or resnet18, which train from scratch, or a pretrained backbone on Hugging Face, such as
    # facebook/dinov2-small, or its folder. The default is a few convolutions for all the cameras.
    backbone: Annotated[str | None, ENCODER] = None
    # Train a pretrained backbone too, at a hundredth of the learning rate, instead of freezing it.
    fine_tune: Annotated[bool, NETWORK] = False
    # The share of each side that the model sees and predicts: a random crop in training, and then
    # the centre.
    crop: Annotated[float, Range(0.5, 1), NETWORK] = 1.0
    # Spatial-softmax keypoints for each camera, on top of a backbone.
    keypoints: Annotated[Count, NETWORK] = 32


@dataclass(frozen=True)
class VideoActionConfig(TrainConfig):
    # Demonstrations in any format that we read. Without them, --env's expert records some.
    data: Annotated[tuple[str, ...], LOCATION] = ()
    # More to train on, whose actions are absent or ignored: video files, folders or data sets.
    videos: Annotated[tuple[str, ...], LOCATION] = ()
    # The environment to score in, as id or module:id. With neither this nor --data, it is
    # deadreckon/PickAndPlace.
    env: str | None = None
    # The cameras and robot state to use. The default is all but labels and depth maps.
    inputs: tuple[str, ...] = ()
    # New names for the fields of --data and --videos, as OLD=NEW. OLD may be a slice, or several
    # fields joined by a plus: img=pixels 'state[:2]=agent_pos'.
    rename: Annotated[tuple[str, ...], NETWORK] = ()
    # The most episodes of --data to train on. Without --data, the number to record, of which a
    # tenth is held out: by default 600, or 80 in Meta-World.
    demonstrations: Count | None = None
    # The steps a second that episodes are resampled to. The default is the most common rate.
    fps: Positive | None = None
    # A video-action run, or its policy/ folder, whose weights to start from.
    pretrained: Annotated[str | None, LOCATION] = None
    # Your own encoder of the recent observations, as module:name. It is called with their space.
    encoder: Annotated[str | None, ENCODER, OBJECT, NETWORK] = None
    # Recent steps that the model sees.
    history: Count = 2
    # Actions in a chunk. The predicted frame is the one after all of them.
    chunk: Count = 8
    # Actions of a chunk that the policy executes before it plans again.
    execute: Count = 4
    # Temporal ensembling: act on the mean of all the chunks that cover a step, of which the i-th
    # oldest weighs exp(-ensembling * i). Without it, a new chunk replaces the old one.
    ensembling: NonNegative | None = None
    # DDIM steps for each sample.
    sampling_steps: Annotated[int, Range(1, LEVELS)] = 10
    # Updates to train for. A larger value extends a finished run.
    steps: Annotated[Count, FREE] = 4_000
    # Windows in an update, on each rank.
    batch_size: Count = 32
    # The share of each batch that comes from video without actions, if there is any.
    video_share: Fraction = 0.5
    # Windows in the shuffle buffer. Training data with more, and with video files, is drawn from
    # stretches of 128 steps that take turns in it, so that decoding is fast. 0 is a full shuffle.
    shuffle_buffer: Natural = 16_384
    # Weight of the frame's loss. That of the actions weighs 1.
    frame_weight: NonNegative = 0.5
    # AdamW's peak learning rate.
    lr: Positive = 2e-3
    # Updates over which the learning rate rises, and falls to a tenth. The default is --steps.
    lr_updates: Count = 4_000
    # AdamW's weight decay.
    weight_decay: NonNegative = 1e-2
    # The largest gradient norm.
    clip: Positive = 1.0
    # Decay of the exponential moving average of the weights, which is the policy.
    ema: Share = 0.99
    # mixed is bfloat16, or else float16, on a GPU, and float32 on a CPU.
    precision: Literal["fp32", "bf16", "fp16", "mixed"] = "mixed"
    # Megabytes of resized data to keep in memory. What is larger is read as it is needed.
    cache: Annotated[Natural, FREE] = 2_000
    # Megabytes of decoded video to keep in the user's cache folder, for data too large for memory.
    disk_cache: Annotated[Natural, FREE] = 10_000
    # Processes that load batches ahead, for data that is too large for memory.
    workers: Annotated[Natural, FREE] = 0
    # Episodes in each evaluation during training.
    eval_episodes: Annotated[Count, FREE] = 10
    # Episodes behind the final score.
    test_episodes: Annotated[Count, FREE] = 100
    # An episode that has not succeeded after this many steps has failed.
    episode_limit: Annotated[Count, FREE] = 1_000
    # The transformer, and the encoders of what it is conditioned on.
    model: ModelConfig = ModelConfig()
    # How each camera is resized, cropped and encoded.
    vision: CameraConfig = CameraConfig()
    # Random changes to pictures in training.
    augment: AugmentConfig = AugmentConfig()

    @property
    def task(self) -> str | None:
        """The environment, if there is one."""
        return self.env or (None if self.data else BUILT_IN)

    @property
    def subject(self) -> str:
        return self.task or Path(self.data[0]).absolute().stem

    def check(self) -> None:
        shape = self.model.shape
        if self.execute > self.chunk:
            raise InputError(f"execute is {self.execute}, and a chunk has only {self.chunk}.")
        if self.ensembling is not None and self.execute == self.chunk:
            raise InputError(
                "ensembling needs chunks that overlap, so execute must be below chunk."
            )
        if shape.image_size % shape.patch:
            raise InputError(f"model.image_size must be a multiple of the patch, {shape.patch}.")
        if self.encoder and self.vision.backbone:
            raise InputError("encoder takes the place of vision.backbone, so give only one.")
        if self.vision.fine_tune and not self.vision.backbone:
            raise InputError("vision.fine_tune needs a pretrained vision.backbone.")
        if shape.width % HEAD_WIDTH:
            raise InputError(f"model.width must be a multiple of {HEAD_WIDTH}, a head's width.")
