"""The public name in `suites/libero_observations.py`."""

from deadreckon.envs.suites.libero_observations import as_recorded as as_recorded
