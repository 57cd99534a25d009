"""The public import path of `deadreckon.config.settings`."""

from deadreckon.config.settings import *  # noqa: F403
