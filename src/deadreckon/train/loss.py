"""What an agent's `loss` returns."""

from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor

from deadreckon.errors import InputError


@dataclass(frozen=True)
class Loss:
    """The scalar that an update minimises, and what to log beside it."""

    total: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    errors: Tensor | None = None  # [B]: each example's error, which sets its priority in replay.

    def plus(self, **terms: Tensor) -> Self:
        """This loss with more terms, which are logged as loss/NAME."""
        for name, term in terms.items():
            if not isinstance(term, Tensor) or term.ndim:
                raise InputError(f"The loss term {name} must be a scalar tensor. Take its mean.")
        logged = {f"loss/{name}": term for name, term in terms.items()}
        return replace(self, total=sum(terms.values(), self.total), metrics=self.metrics | logged)
