"""Settings, their files, and the recipe that makes an agent known to the commands."""

from deadreckon.config.recipe import Recipe, lazy
from deadreckon.config.settings import (
    FREE,
    LOCATION,
    NETWORK,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Range,
    Share,
)
from deadreckon.config.training import (
    OFF_POLICY_SMOKE,
    ON_POLICY_SMOKE,
    OfflineConfig,
    OffPolicyConfig,
    OnPolicyConfig,
    TrainConfig,
    TransitionsConfig,
)

__all__ = [
    *("FREE", "LOCATION", "NETWORK", "OFF_POLICY_SMOKE", "ON_POLICY_SMOKE"),
    *("Count", "Fraction", "Natural", "NonNegative", "Positive", "Range", "Share"),
    *("OffPolicyConfig", "OfflineConfig", "OnPolicyConfig", "TrainConfig", "TransitionsConfig"),
    *("Recipe", "lazy"),
]
