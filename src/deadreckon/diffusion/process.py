"""The forward process, and what a denoiser is trained to predict."""

from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import torch
from numpy.typing import ArrayLike

from deadreckon.errors import InputError, unknown
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested

Prediction = Literal["clean", "noise", "velocity"]

Denoiser = Callable[[Nested, Nested], Nested]
"""(noisy, level) -> its prediction. Each is a tensor, or a dict with one for every modality."""

Projection = Callable[[Nested], Nested]
"""Returns its argument with whatever is known written back into it."""


class Corrupted(NamedTuple):
    """A training example. Each field is nested like the clean data."""

    noisy: Nested
    level: Nested
    target: Nested  # What the denoiser should answer.


class Diffusion:
    """Data at `level` is `signal * clean + spread * noise`. Level 0 is clean, `levels` is noise.

    Data is a tensor [B, ...], or a dict of them, one for each modality. A level is an integer
    tensor that covers some leading axes: [B] gives each example its own, [B, T] each token.
    There is no state here to save or to move to a device.

    Args:
        betas: A schedule, such as `cosine_schedule(100)`.
        predicts: What the denoiser answers: the clean data, the noise, or the velocity
            `signal * noise - spread * clean`.
    """

    def __init__(self, betas: ArrayLike, predicts: Prediction = "clean") -> None:
        betas = torch.as_tensor(betas, dtype=torch.float64, device="cpu")
        if betas.ndim != 1 or not len(betas) or not ((betas > 0) & (betas < 1)).all():
            raise InputError("A schedule is a list of betas, each strictly between 0 and 1.")
        if predicts not in get_args(Prediction):
            raise unknown("prediction", predicts, get_args(Prediction))
        self.levels, self.predicts = len(betas), predicts
        self.alpha_bar = torch.cat([betas.new_ones(1), (1 - betas).cumprod(0)])
        """The signal's share of the variance at each level, [levels + 1]."""
        self._alpha_bars = self.alpha_bar.tolist()  # As numbers, which tracing leaves as constants.
        table = torch.stack([self.alpha_bar, 1 - self.alpha_bar]).sqrt().float()
        self._tables = {table.device: table}

    def scales(
        self, level: torch.Tensor | int, like: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The signal and the spread at `level`, shaped to multiply `like`."""
        level = torch.as_tensor(level, device=like.device)
        if level.is_floating_point() or level.shape != like.shape[: level.ndim]:
            raise InputError(
                f"Levels must be integers that cover the leading axes of {tuple(like.shape)}. "
                f"These are {level.dtype} of shape {tuple(level.shape)}."
            )
        # Elsewhere, looking would make the host wait for the device.
        can_look = level.is_cpu and not torch.compiler.is_compiling()
        if can_look and ((level < 0) | (level > self.levels)).any():
            raise InputError(f"Levels run from 0 to {self.levels}.")
        if like.device not in self._tables:
            self._tables[like.device] = self._tables[torch.device("cpu")].to(like.device)
        both = self._tables[like.device][:, level.long()]
        signal, spread = both.reshape(*both.shape, *[1] * (like.ndim - level.ndim))
        return signal, spread

    def draw_levels(self, data: Nested, generator: torch.Generator | None = None) -> Nested:
        """A level from 1 to `levels` for each example, drawn afresh for each modality."""
        return nested.apply(
            lambda x: torch.randint(
                1, self.levels + 1, x.shape[:1], generator=generator, device=x.device
            ),
            data,
        )

    def corrupt(
        self,
        clean: Nested,
        level: Nested = None,
        *,
        noise: Nested = None,
        generator: torch.Generator | None = None,
    ) -> Corrupted:
        """Add `noise` at `level`, both nested like `clean`. What is not given is drawn."""
        level = self.draw_levels(clean, generator) if level is None else level
        if noise is None:
            noise = nested.apply(lambda x: noise_like(x, generator), clean)
        noisy = nested.apply(self._blend, clean, noise, level)
        if self.predicts == "velocity":
            velocity = nested.apply(lambda x, e, at: self._blend(e, -x, at), clean, noise, level)
            return Corrupted(noisy, level, velocity)
        return Corrupted(noisy, level, clean if self.predicts == "clean" else noise)

    def loss(
        self,
        denoiser: Denoiser,
        clean: Nested,
        level: Nested = None,
        *,
        project: Projection | None = None,
        generator: torch.Generator | None = None,
    ) -> Nested:
        """The squared error of every element, shaped like `clean`: weigh or mask it, then average.

        `project` is applied to the denoiser's input, as it is in sampling.
        """
        noisy, level, target = self.corrupt(clean, level, generator=generator)
        answer = denoiser(project(noisy) if project else noisy, level)
        return nested.apply(
            lambda want, got: (_checked_shape(got, want) - want).square(), target, answer
        )

    def estimate(
        self, answer: torch.Tensor, noisy: torch.Tensor, level: torch.Tensor | int
    ) -> torch.Tensor:
        """The clean data that a denoiser's answer implies, for one modality."""
        if self.predicts == "clean":
            return _checked_shape(answer, noisy)
        signal, spread = self.scales(level, noisy)
        if self.predicts == "noise":
            return (noisy - spread * _checked_shape(answer, noisy)) / signal
        return signal * noisy - spread * _checked_shape(answer, noisy)

    def _blend(
        self, clean: torch.Tensor, noise: torch.Tensor, level: torch.Tensor | int
    ) -> torch.Tensor:
        signal, spread = self.scales(level, clean)
        return (signal * clean + spread * noise).to(clean.dtype)


def noise_like(data: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
    if not data.is_floating_point():
        raise InputError(f"Diffusion needs floating-point data, not {data.dtype}.")
    return torch.randn(data.shape, generator=generator, dtype=data.dtype, device=data.device)


def _checked_shape(answer: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Broadcasting would hide a wrong shape, and train on nonsense."""
    if answer.shape != data.shape:
        raise InputError(
            f"The denoiser answered with shape {tuple(answer.shape)} for data of shape "
            f"{tuple(data.shape)}."
        )
    return answer.to(data.dtype)
