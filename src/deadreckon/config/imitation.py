"""The groups of settings that the agents which learn from demonstrations share.

The comment above a field is its help on the command line.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from deadreckon.config.settings import (
    ENCODER,
    LEARNER,
    NETWORK,
    OBJECT,
    Count,
    Natural,
    NonNegative,
    Range,
    Share,
)
from deadreckon.errors import InputError

NOISE_LEVELS = 100
ATTENTION_WIDTH = 32


@dataclass(frozen=True)
class VisionConfig:
    """The encoder of each camera."""

    # small, which suits a CPU, or resnet18. Both train from scratch. Any other name is that of a
    # pretrained backbone on Hugging Face, such as facebook/dinov2-small, or of its folder.
    backbone: Annotated[str, ENCODER] = "small"
    # Train a pretrained backbone too, at a hundredth of the learning rate, instead of freezing it.
    fine_tune: Annotated[bool, NETWORK] = False
    # A camera is shrunk until its longer side fits this, and keeps its aspect ratio. The default
    # is 96 for the small backbone, and 224 for the others.
    size: Annotated[int | None, Range(16), NETWORK] = None
    # The share of each side that the encoder sees: a random crop in training, and then the centre.
    crop: Annotated[float, Range(0.5, 1), NETWORK] = 0.875
    # Spatial-softmax keypoints for each camera.
    keypoints: Annotated[Count, NETWORK] = 32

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

    # A Gaussian mixture, Diffusion Policy's denoiser, or ACT's transformer.
    kind: Annotated[Literal["mixture", "diffusion", "act"], NETWORK] = "diffusion"
    # The width of its hidden layers.
    width: Annotated[Count, NETWORK] = 256
    # Residual blocks of an MLP, levels of a U-Net, or encoder layers of a transformer.
    layers: Annotated[Count, NETWORK] = 3
    # mixture: the number of Gaussians.
    modes: Annotated[Count, NETWORK] = 5
    # diffusion: an MLP suits a CPU. The U-Net is the paper's, and doubles its width at each level.
    denoiser: Annotated[Literal["mlp", "unet"], NETWORK] = "mlp"
    # diffusion: DDIM steps for each chunk.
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

    def check(self) -> None:
        if self.width % ATTENTION_WIDTH:
            raise InputError(f"head.width must be a multiple of {ATTENTION_WIDTH}.")
