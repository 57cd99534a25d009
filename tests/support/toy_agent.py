"""An agent that costs nothing to train, for testing what surrounds training.

Use it as "support.toy_agent:TOY". While a file named "slow" lies in the working directory, runs
of seeds above 0 crawl, so that a test can catch them midway.
"""

import time
from dataclasses import dataclass
from pathlib import Path

from deadreckon.config.recipe import Recipe
from deadreckon.config.training import TrainConfig
from deadreckon.errors import RunError
from deadreckon.train.trainer import Outcome, Trainer


@dataclass(frozen=True)
class ToyConfig(TrainConfig):
    steps: int = 1_000
    env: str = "flat"
    rate: float = 0.1
    note: str | None = None
    sizes: tuple[int, ...] = (1,)
    fails: bool = False

    @property
    def subject(self):
        return self.env


class Walk(Trainer):
    """A random walk, which ends elsewhere if a resume loses or repeats a step."""

    def __init__(self, config, device):
        import torch

        self._config, self.total, self.spec = config, config.steps, {}
        self.policy = torch.nn.Linear(1, 1).requires_grad_(False)

    def parts(self):
        return {"policy": self.policy}

    def advance(self, step):
        if self._config.fails:
            raise RunError("The toy was told to fail.")
        if self._config.seed and Path("slow").exists():
            time.sleep(0.2)
        self.policy.bias += self._config.rate * self.policy.bias.clone().normal_()
        return {"place": self.policy.bias}

    def validate(self):
        return {"score": self.policy.bias.item()}

    def test(self, folder):
        return Outcome(self.policy.bias.item(), None, "place")

    def close(self):
        pass


TOY = Recipe(
    summary="Walks at random.",
    defaults=ToyConfig(log_every=1),
    trainer=Walk,
    policy_in={"": "policy."},
    policy=lambda config, spec: Walk(config, None).policy,
    tuned={"steep": {"rate": 0.5}},
    extendable=False,
)
