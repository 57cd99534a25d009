"""The public import path of `deadreckon.config.training`."""

from deadreckon.config.training import ONLINE_SMOKE, OnlineConfig, TrainConfig

__all__ = ["ONLINE_SMOKE", "OnlineConfig", "TrainConfig"]
