"""The module in the id `deadreckon.envs.meta_world:MetaWorld/TASK`, which runs store."""

from deadreckon.envs.suites.meta_world import MetaWorld as MetaWorld
