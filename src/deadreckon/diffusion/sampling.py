"""The reverse process. DDPM and DDIM are one update, with and without fresh noise."""

import itertools
import math
from collections.abc import Mapping

import torch

from deadreckon.diffusion.process import Denoiser, Diffusion, Projection, noise_like
from deadreckon.errors import InputError, unknown
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested

_METHODS = ("ddim", "ddpm")


@torch.no_grad()
def sample(
    diffusion: Diffusion,
    denoiser: Denoiser,
    noise: Nested,
    *,
    steps: int | None = None,
    method: str = "ddim",
    project: Projection | None = None,
    clip: float | None = None,
    held: Mapping[str, int] | None = None,
    generator: torch.Generator | None = None,
) -> Nested:
    """Turn `noise`, a tensor [B, ...] or a dict of them, into data.

    Args:
        steps: Calls of the denoiser, at evenly spaced levels. The default is every level.
        method: "ddim" draws nothing more. "ddpm" adds noise from `generator` at every step.
        project: Applied to the starting noise and after every step, so also to the result.
        clip: Keep each estimate of the clean data between -clip and clip.
        held: Modalities that stay as they were passed, each with the level to tell the denoiser:
            0 for data to condition on, `diffusion.levels` for noise that hides the modality.
    """
    steps = diffusion.levels if steps is None else steps
    if not 1 <= steps <= diffusion.levels:
        raise InputError(f"steps must be from 1 to the {diffusion.levels} levels, not {steps}.")
    if method not in _METHODS:
        raise unknown("method", method, _METHODS)
    modalities = noise if isinstance(noise, Mapping) else {}
    for name in held or ():
        if name not in modalities:
            raise unknown("modality", name, modalities)
    # Nested like the data: the level at which a modality is held, or None.
    pinned = {name: (held or {}).get(name) for name in modalities} if modalities else None

    def advance(state: Nested, now: int, then: int) -> Nested:
        def level(x: torch.Tensor, pin: int | None) -> torch.Tensor:
            return torch.full(x.shape[:1], now if pin is None else pin, device=x.device)

        def step(x: torch.Tensor, prediction: torch.Tensor, pin: int | None) -> torch.Tensor:
            if pin is not None:
                return x
            clean = diffusion.estimate(prediction, x, now)
            clean = clean if clip is None else clean.clamp(-clip, clip)
            of_clean, of_noisy, of_fresh = _coefficients(diffusion, now, then, method == "ddpm")
            x = (of_noisy * x).add_(clean, alpha=of_clean)
            return x.add_(noise_like(x, generator), alpha=of_fresh) if of_fresh else x

        answer = denoiser(state, nested.apply(level, state, pinned))
        return nested.apply(step, state, answer, pinned)

    project = project or (lambda state: state)
    state, levels = project(noise), [diffusion.levels * k // steps for k in range(steps, -1, -1)]
    for now, then in itertools.pairwise(levels):
        state = project(advance(state, now, then))
    return state


def _coefficients(
    diffusion: Diffusion, level: int, next_level: int, stochastic: bool
) -> tuple[float, float, float]:
    """Of the clean estimate, the noisy data and new noise, in DDIM's step with eta 0 or 1."""
    alpha_bar, next_bar = diffusion._alpha_bars[level], diffusion._alpha_bars[next_level]
    variance = (1 - next_bar) / (1 - alpha_bar) * (1 - alpha_bar / next_bar) if stochastic else 0.0
    of_noisy = math.sqrt(max(1 - next_bar - variance, 0) / (1 - alpha_bar))
    return math.sqrt(next_bar) - of_noisy * math.sqrt(alpha_bar), of_noisy, math.sqrt(variance)
