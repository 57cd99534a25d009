"""An agent whose scores are known, for testing searches: "support.hill_agent:HILL".

Validation is best at x = 0.3, and the test score says the opposite. A run crawls after its first
quarter while a file in the working directory names its x, such as "slow-0.5".
"""

import math
import time
from dataclasses import dataclass
from pathlib import Path

from deadreckon.config.recipe import Recipe
from deadreckon.config.settings import Count, Share
from deadreckon.config.training import TrainConfig
from deadreckon.errors import InputError
from deadreckon.train.trainer import Outcome, Trainer


@dataclass(frozen=True)
class HillConfig(TrainConfig):
    x: Share = 0.5
    width: Count = 1
    note: str | None = None
    inverted: bool = False
    validates: bool = True
    diverges_above: float = 1.0

    def check(self):
        if self.width * self.x > 50:
            raise InputError("width times x must be at most 50.")


class Hill(Trainer):
    def __init__(self, config, device):
        import torch

        self._config, self.total, self.spec = config, config.steps, {}
        self.lower_is_better = config.inverted
        self.policy = torch.nn.Linear(1, 1).requires_grad_(False)
        self.policy.bias.zero_()

    def parts(self):
        return {"policy": self.policy}

    def advance(self, step):
        if step > self.total / 4 and Path(f"slow-{self._config.x}").exists():
            time.sleep(0.2)
        self.policy.bias += 1
        return {"loss": math.inf if self._config.x > self._config.diverges_above else 0.0}

    def validate(self):
        return {"score": self._height()} if self._config.validates else {}

    def test(self, folder):
        return Outcome(-self._height(), None, "depth")

    def close(self):
        pass

    def _height(self):
        config = self._config
        height = self.policy.bias.item() / self.total - abs(config.x - 0.3) + config.seed
        return -height if config.inverted else height


HILL = Recipe(
    summary="Climbs a hill.",
    defaults=HillConfig(steps=80, eval_every=20, log_every=1),
    trainer=Hill,
    policy_in={"": "policy."},
    policy=lambda config, spec: Hill(config, None).policy,
)
