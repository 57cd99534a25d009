"""Gaussian diffusion for any denoiser: schedules, objectives, and sampling with a projection."""

from deadreckon.diffusion.process import Corrupted, Diffusion
from deadreckon.diffusion.sampling import sample
from deadreckon.diffusion.schedules import cosine_schedule, linear_schedule

__all__ = ["Corrupted", "Diffusion", "cosine_schedule", "linear_schedule", "sample"]
