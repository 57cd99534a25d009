"""The public name in `suites/libero_suites.py`."""

from deadreckon.envs.suites.libero_suites import tasks as tasks
