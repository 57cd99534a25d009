"""IQL's settings, and its entry in the catalogue. The comment above a field is its help."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from deadreckon.config import (
    NETWORK,
    OFF_POLICY_SMOKE,
    Count,
    OfflineConfig,
    Positive,
    Range,
    Recipe,
    Share,
    lazy,
)

# The policy is good already, so it moves gently.
_ONLINE = {"steps": 100_000, "lr": 3e-4, "eval_every": 10_000, "save_every": 10_000}


@dataclass(frozen=True, kw_only=True)
class IQLConfig(OfflineConfig):
    # The width of each hidden layer.
    hidden: Annotated[tuple[Count, ...], NETWORK] = (256, 256)
    # Which expectile of its actions' Q values a state's value is. 0.5 is their mean.
    expectile: Annotated[float, Range(0, 1, exclusive=True)] = 0.7
    # An action is imitated with the weight exp(greed * advantage), in deviations of the advantage.
    greed: Positive = 2.0
    # Polyak averaging: the share of the way that the target critics move in each update.
    tau: Share = 0.02
    # Updates over which the learning rate falls to a hundredth. The default is all of the run's.
    lr_updates: Count | None = None

    def following(self, typed: Mapping[str, Any]) -> Mapping[str, Any]:
        gentle = _ONLINE if self.online and self.pretrained else {}
        return {**gentle, **super().following(typed)}


IQL = Recipe(
    summary="Implicit Q-learning. From logs alone, with discrete or continuous actions.",
    defaults=IQLConfig(batch_size=256, return_steps=3, eval_every=5_000, save_every=5_000),
    policy=lazy("deadreckon.agents.iql.agent:IQLPolicy"),
    agent="deadreckon.agents.iql.agent:IQL",
    smoke={**OFF_POLICY_SMOKE, "batch_size": 16, "hidden": (32, 32), "lr_updates": 240},
)
