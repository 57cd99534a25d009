"""The module in the id `deadreckon.envs.babyai:BabyAI/LEVEL`, which runs store."""

from deadreckon.envs.suites.babyai import BabyAI as BabyAI
