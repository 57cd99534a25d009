"""Video-action diffusion's settings. The comment above a field is its help on the command line."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from deadreckon.config.imitation import ATTENTION_WIDTH, NOISE_LEVELS, HeadConfig, SingleTaskConfig
from deadreckon.config.settings import (
    ENCODER,
    LOCATION,
    NETWORK,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Range,
)
from deadreckon.errors import InputError

_NARROWEST = 4  # The most that one side of a frame may be of the other.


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
    size: Annotated[Literal["small", "medium", "large"], NETWORK] = "small"
    # The width of a token's embedding.
    width: Annotated[Count | None, NETWORK] = None
    # Transformer blocks.
    layers: Annotated[Count | None, NETWORK] = None
    # The longer side of each camera's frames as the model sees them, in pixels.
    image_size: Annotated[Annotated[int, Range(16)] | None, NETWORK] = None
    # The side of an image patch, in pixels. Each patch is a token.
    patch: Annotated[Count | None, NETWORK] = None
    # Channels in the first layer of the default camera encoder.
    channels: Annotated[Count | None, NETWORK] = None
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


@dataclass(frozen=True, kw_only=True)
class VideoActionConfig(SingleTaskConfig):
    # More to train on, whose actions are absent or ignored: video files, folders or data sets.
    videos: Annotated[tuple[str, ...], LOCATION] = ()
    # The share of each batch that comes from video without actions, if there is any.
    video_share: Fraction = 0.5
    # Updates of an inverse-dynamics model, which then guesses the actions in the video. Use it if
    # the video shows the same robot through the same cameras. With 0, video teaches only frames.
    labelling: Natural = 0
    # The steps a second that episodes are resampled to. The default is the most common rate.
    fps: Positive | None = None
    # DDIM steps for each sample.
    sampling_steps: Annotated[int, Range(1, NOISE_LEVELS)] = 10
    # Weight of the frame's loss. That of the actions weighs 1.
    frame_weight: NonNegative = 0.5
    # The transformer, and the encoders of what it is conditioned on.
    model: ModelConfig = ModelConfig()

    @property
    def shape(self) -> Shape:
        preset = _SIZES[self.model.size]._asdict()
        shape = Shape(*(getattr(self.model, name) or value for name, value in preset.items()))
        return shape._replace(image_size=self.vision.size or shape.image_size)

    @property
    def head(self) -> HeadConfig:
        width, layers, _, patch, _ = self.shape
        return HeadConfig(
            "video",
            width,
            layers,
            sampling_steps=self.sampling_steps,
            temperature=1,
            patch=patch,
            frame_weight=self.frame_weight,
        )

    @property
    def language(self) -> str:
        return self.model.language

    @property
    def keeps_aspect(self) -> bool:
        return self.model.keep_aspect

    def camera_size(self, height: int, width: int) -> tuple[int, int]:
        """After the crop, the longer side is the model's image size."""
        longest, sides = self.shape.image_size, (height, width) if self.keeps_aspect else (1, 1)
        scaled = (max(longest // _NARROWEST, round(side * longest / max(sides))) for side in sides)
        height, width = (round(side / self.vision.crop) for side in scaled)
        return height, width

    def check(self) -> None:
        if (shape := self.shape).width % ATTENTION_WIDTH:
            raise InputError(
                f"model.width must be a multiple of {ATTENTION_WIDTH}, a head's width."
            )
        if shape.image_size % shape.patch:
            raise InputError(f"model.image_size must be a multiple of the patch, {shape.patch}.")
        if self.encoder and self.vision.backbone:
            raise InputError("encoder takes the place of vision.backbone, so give only one.")
        super().check()
