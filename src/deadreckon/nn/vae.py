"""A pretrained VAE, whose latents are diffused in place of pixels."""

from typing import TYPE_CHECKING, Self

import torch
import xxhash
from torch import Tensor, nn

from deadreckon.errors import InputError, require
from deadreckon.nn.vision import loading_pretrained

if TYPE_CHECKING:
    from diffusers import AutoencoderKL, AutoencoderTiny

_KINDS = "AutoencoderKL", "AutoencoderTiny"
_AT_ONCE = 32  # Pictures. A VAE's activations are hundreds of times their size.
_PROBE = 64


class Vae(nn.Module):
    """A frozen diffusers autoencoder. Its latents are scaled as its config says, to about N(0, 1).

    Args:
        name: A name on the Hugging Face Hub, or a folder. No code from there is run.

    Attributes:
        channels: Of a latent.
        stride: The pixels to a side of one latent.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        with loading_pretrained(name, "VAE", "stabilityai/sdxl-vae"):
            self.model = _load(name)
            self._shift = getattr(self.model.config, "shift_factor", None) or 0
            self._scale = self.model.config.scaling_factor
            _, self.channels, side, _ = self.encode(torch.zeros(1, 3, _PROBE, _PROBE)).shape
        self.stride = _PROBE // side

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # It never changes, so a network's moving average shares it.

    @torch.no_grad()
    def encode(self, pictures: Tensor) -> Tensor:
        """The mean latents [..., channels, h, w] of pictures [..., 3, H, W] from 0 to 1."""
        found = (self.model.encode(2 * part - 1) for part in _parts(pictures))
        means = [each.latents if "latents" in each else each.latent_dist.mode() for each in found]
        return ((torch.cat(means) - self._shift) * self._scale).unflatten(0, pictures.shape[:-3])

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        parts = _parts(latents / self._scale + self._shift)
        pictures = torch.cat([self.model.decode(part).sample for part in parts])
        return ((pictures + 1) / 2).unflatten(0, latents.shape[:-3])

    def fingerprint(self) -> str:
        """Changes with the encoder's weights, or with the scale of the latents."""
        digest = xxhash.xxh3_64(repr((self._shift, self._scale)).encode())
        for weight in self.model.encoder.parameters():
            digest.update(weight.numpy(force=True).tobytes())
        return digest.hexdigest()


class SameVae:
    """A part of a checkpoint. It holds no weights, since a resume reads the VAE by its name."""

    def __init__(self, vae: Vae) -> None:
        self._name, self._fingerprint = vae.name, vae.fingerprint()

    def state_dict(self) -> dict[str, str]:
        return {"fingerprint": self._fingerprint}

    def load_state_dict(self, state: dict[str, str]) -> None:
        if state["fingerprint"] != self._fingerprint:
            raise InputError(
                f"The VAE {self._name} has changed since this run began. Restore it, or add "
                "--fresh."
            )


def _load(name: str) -> "AutoencoderKL | AutoencoderTiny":
    diffusers = require("diffusers", "vae")
    kind = diffusers.AutoencoderKL.load_config(name).get("_class_name")
    if kind not in _KINDS:
        raise InputError(f"model.vae takes an {' or '.join(_KINDS)}, and {name} holds {kind}.")
    model, loading = getattr(diffusers, kind).from_pretrained(
        name, use_safetensors=True, low_cpu_mem_usage=False, output_loading_info=True
    )
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"The VAE {name!r} has no weights for {missing[0]}.")
    return model.requires_grad_(False).eval()


def _parts(images: Tensor) -> tuple[Tensor, ...]:
    return images.flatten(0, -4).split(_AT_ONCE)
