"""Pretrained vision backbones, from frames to features."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from pickle import UnpicklingError

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from deadreckon.errors import MALFORMED, InputError, require
from deadreckon.files import PathLike
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import preserve_rng

DEFAULT_BACKBONE = "facebook/dinov2-small"
"""Saved policies that name no backbone mean this one, so it cannot change."""

_UNUSED = "pooler.", "mask_token", "num_batches_tracked"  # Weights that a file may lack.


class VisionEncoder(nn.Module):
    """A Hugging Face vision backbone with its own preprocessing, in evaluation mode.

    It maps RGB frames to features [B, `width`]: the model's pooled output or, if it has no trained
    one, the mean of its last hidden states. No code from the model's repository is run.

    Args:
        name: A name on the Hugging Face Hub, or a local folder. Of a model for images and text,
            such as CLIP, the vision tower is used.

    Attributes:
        fingerprint: Features of a fixed picture, by which `matches` knows this encoder again.
    """

    def __init__(self, name: PathLike = DEFAULT_BACKBONE) -> None:
        super().__init__()
        self.name = str(name)
        with loading_pretrained(self.name, "vision encoder", DEFAULT_BACKBONE), torch.no_grad():
            self._load()
            (probed,) = self.eval()([_test_card()])
        self.width = len(probed)
        self.fingerprint: list[float] = [float(part.mean()) for part in probed.chunk(16)]

    @property
    def pixel_statistics(self) -> tuple[list[float], list[float]]:
        """The mean and deviation that standardise each channel, for pixels from 0 to 1."""
        if not getattr(self._processor, "do_normalize", False):
            return [0.0], [1.0]
        return list(self._processor.image_mean), list(self._processor.image_std)

    def preprocess(self, frames: Iterable[np.ndarray | Tensor]) -> Tensor:
        """uint8 frames [H, W, 3] of any sizes, as the pixels [B, 3, h, w] that `encode` takes."""
        pictures = [nested.to_numpy(frame) for frame in frames]
        for picture in pictures:
            if picture.dtype != np.uint8 or picture.shape[2:] != (3,):
                raise InputError(
                    f"A frame must be uint8 [height, width, 3], not {picture.dtype} "
                    f"{list(picture.shape)}."
                )
        layout = {"input_data_format": "channels_last", "return_tensors": "pt"}
        return self._processor(pictures, **layout)["pixel_values"]

    def encode(self, pixels: Tensor) -> Tensor:
        """Features [B, width]. This half is differentiable, and stays on the device."""
        output = self.backbone(pixel_values=pixels)
        if self._has_pooler and (pooled := output.get("pooler_output")) is not None:
            return pooled.flatten(1)
        states = output["last_hidden_state"]  # Tokens [B, N, F], or a feature map [B, F, h, w].
        return states.mean(1 if states.ndim == 3 else (2, 3))

    def forward(self, frames: Iterable[np.ndarray | Tensor]) -> Tensor:
        return self.encode(self.preprocess(frames).to(next(self.parameters()).device))

    def matches(self, fingerprint: Iterable[float]) -> bool:
        """Whether that encoder had these weights and this preprocessing, up to rounding."""
        ours, theirs = np.array(self.fingerprint), np.array(list(fingerprint))
        if ours.shape != theirs.shape:
            return False
        return bool(np.linalg.norm(ours - theirs) <= 0.01 * np.linalg.norm(ours))

    def _load(self) -> None:
        transformers, safely = require("transformers", "vision"), {"trust_remote_code": False}
        # transformers would print a table of the classifier's weights, which no backbone uses.
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            config = transformers.AutoConfig.from_pretrained(self.name, **safely)
            if hasattr(config, "mask_ratio"):
                config.mask_ratio = 0.0  # A masked autoencoder would hide most of each frame.
            self._processor = transformers.AutoImageProcessor.from_pretrained(self.name, **safely)
            model, loading = transformers.AutoModel.from_pretrained(
                self.name, config=config, output_loading_info=True, **safely
            )
        finally:
            transformers.logging.set_verbosity(verbosity)
        missing = sorted(loading["missing_keys"])
        if needed := [key for key in missing if not any(part in key for part in _UNUSED)]:
            raise InputError(f"The vision encoder {self.name!r} has no weights for {needed[0]}.")
        self._has_pooler = not any("pooler." in key for key in missing)
        self.backbone = getattr(model, "vision_model", model).float()


@contextlib.contextmanager
def loading_pretrained(name: str, kind: str, example: str) -> Iterator[None]:
    """Around loading a Hugging Face model of some `kind`, so that a failure says what to do."""
    if (name.startswith(".") or Path(name).is_absolute()) and not Path(name).is_dir():
        raise InputError(f"There is no folder {name}, which should hold a {kind}.")
    try:
        with preserve_rng():  # Layers that the file lacks are drawn at random.
            yield
    except InputError:
        raise
    except (OSError, ImportError, SafetensorError, UnpicklingError, *MALFORMED) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load the {kind} {name!r}: {reason} Give the Hugging Face name of one, such "
            f"as {example}, or a folder that holds one."
        ) from error


def _test_card() -> np.ndarray:
    """Smooth waves of colour, which every library resizes nearly alike."""
    y, x, channel = np.ogrid[:240, :320, 1:4]
    return (128 + 127 * np.sin(x * channel / 40) * np.cos(y / channel / 10)).astype(np.uint8)
