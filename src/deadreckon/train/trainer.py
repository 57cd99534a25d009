"""What the driver runs, and what a callback is given."""

import abc
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deadreckon.errors import InputError
from deadreckon.types import Record, Spec, StateDict, Values

if TYPE_CHECKING:
    from deadreckon.envs.vector import Envs


@dataclass(frozen=True)
class Outcome:
    """A held-out result. All but the media goes into summary.json."""

    score: float
    interval: tuple[float, float] | None  # 95%. None where one sample allows none.
    measure: str  # What the score is, such as "mean return over 100 episodes".
    metrics: Values = field(default_factory=dict)
    # Videos and pictures, or functions that return one or None. Those are called once the result
    # is safe, and their failure is only a warning.
    media: Values = field(default_factory=dict)
    warnings: tuple[str, ...] = ()  # What casts doubt on the score. They are said at the end.

    def warning(self, text: str) -> "Outcome":
        return replace(self, warnings=(*self.warnings, text))

    def with_metrics(self, **more: object) -> "Outcome":
        return replace(self, metrics={**self.metrics, **more})

    def is_clearly_above(self, other: "Outcome") -> bool:
        """Whether the 95% interval of the difference of the two scores lies above 0."""
        if self.interval is None or other.interval is None:
            return False
        noise = math.hypot(self.score - self.interval[0], other.interval[1] - other.score)
        return self.score - other.score > noise + 1e-9 * abs(self.score)


class Trainer(abc.ABC):
    """Collects, makes the updates that are due, and validates.

    Its whole position is the step and the state of its parts, so it has no loops of its own.
    Building one checks its inputs and writes nothing: the run's folder does not exist yet.
    """

    total: int
    """The step at which training ends."""
    stride = 1
    """How many steps one call of `advance` covers."""
    policy: Any
    """The module to save under policy/."""
    spec: Spec
    """The JSON that the recipe needs, besides the config, to build that module again."""
    fingerprint: Record = {}  # noqa: RUF012
    """Of the data that it learns from."""
    env_resolved: Record | None = None
    """What its environment was made with."""
    lower_is_better = False
    keeps_best = True
    """Whether scores at different steps compare, so that the best policy can be kept."""

    step = 0
    """For a callback: the steps completed."""
    metrics: Values = {}  # noqa: RUF012
    """For a callback: the latest value of each number that has been logged, by name."""
    stopping = False

    @property
    def envs(self) -> "Envs":
        """The environments that it trains in."""
        raise InputError("This agent learns from data, so it has no environments in training.")

    def stop(self) -> None:
        """End training after this step. The run is then tested, and finishes as usual."""
        self.stopping = True

    @abc.abstractmethod
    def parts(self) -> StateDict:
        """Everything that `advance` changes, by name."""

    @abc.abstractmethod
    def advance(self, step: int) -> Values:
        """Do the stride that ends at `step`."""

    @abc.abstractmethod
    def validate(self) -> Values:
        """Measure progress on validation data, as "score" and more. It may change no part."""

    def revalidate(self) -> Outcome | None:
        """A score on validation episodes that `validate` never uses, if there are such.

        The best of many noisy scores is too high, so two policies are compared on these.
        """
        return None

    @abc.abstractmethod
    def test(self, folder: Path) -> Outcome:
        """Measure the final result on test data. Files of the family's own go into `folder`."""

    @abc.abstractmethod
    def close(self) -> None: ...


def estimated(values: Any, of: str) -> Outcome:
    """For want of an environment: a critic's `values` of the data's first states."""
    measure = f"discounted {of} that the critic expects from the data's starts"
    return Outcome(float(values.mean()), None, measure).warning(
        "No environment was given, so the score is only the agent's own estimate. Measure it with "
        "deadreckon eval RUN --env ID."
    )


def revalidation_seed(seed: int) -> int:
    """For episodes that no run with a small seed validates on."""
    return seed ^ 2**62
