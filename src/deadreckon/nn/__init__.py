"""Encoders, blocks and distributions, from which the agents' networks are made."""

from deadreckon.nn.blocks import Residual, mlp
from deadreckon.nn.distributions import Categorical, Gaussian, SquashedGaussian
from deadreckon.nn.encoders import build_encoder
from deadreckon.nn.ensemble import MLPEnsemble
from deadreckon.nn.normalisers import STATISTICS, ReturnScale

__all__ = [
    "STATISTICS",
    "Categorical",
    "Gaussian",
    "MLPEnsemble",
    "Residual",
    "ReturnScale",
    "SquashedGaussian",
    "build_encoder",
    "mlp",
]
