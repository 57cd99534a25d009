"""What follows each validation: the user's `callback`, `stop_at` and `stop_when_solved`."""

import contextlib

import torch

from deadreckon import imports
from deadreckon.compat import SCHEMA
from deadreckon.config.training import TrainConfig
from deadreckon.errors import InputError
from deadreckon.run.config import flatten
from deadreckon.train.trainer import Trainer
from deadreckon.types import StateDict, Values


class Hooks:
    """It joins the checkpoint, with the callback's own state if that has a `state_dict`."""

    def __init__(self, config: TrainConfig, trainer: Trainer) -> None:
        self._config, self._trainer = config, trainer
        found = imports.resolve(config.callback, "callback") if config.callback else None
        self._callback = found() if isinstance(found, type) else found
        if config.callback and not callable(self._callback):
            raise InputError(f"callback must be a function of the trainer, and is {found!r:.60}.")
        self._latest: dict[str, object] = {}
        self._stopped_under: list[object] | None = None  # The settings at the time.
        self.owed: int | None = None
        """The step of a call that raised, which a resume makes again."""

    @property
    def stopped(self) -> bool:
        """A stopped run goes on with more steps or another `stop_at`, if it is short of that."""
        if self._stopped_under is None:
            return False
        return self._stopped_under == self._limits or self._has_reached_its_score()

    def see(self, values: Values) -> None:
        if self._callback:
            self._latest |= values

    def after_validation(self, step: int, measured: Values) -> None:
        kept = {name: v for name, v in self._latest.items() if not name.startswith("eval/")}
        self._latest = kept | {f"eval/{name}": v for name, v in flatten(measured).items()}
        self.call(step)

    def call(self, step: int) -> None:
        trainer, self.owed = self._trainer, step
        trainer.step, trainer.metrics, trainer.stopping = step, self._numbers(), False
        if self._callback:
            self._callback(trainer)
        stops = trainer.stopping or self._has_reached_its_score() or "eval/solved" in self._latest
        self.owed, self._stopped_under = None, self._limits if stops else None

    def state_dict(self) -> StateDict:
        has_state = hasattr(self._callback, "state_dict")
        return {
            "schema": SCHEMA,
            "metrics": self._numbers(),
            "owed": self.owed,
            "stopped_under": self._stopped_under,
            "callback": self._callback.state_dict() if has_state else None,  # type: ignore[union-attr]
        }

    def load_state_dict(self, state: StateDict) -> None:
        self._latest, self.owed = dict(state["metrics"]), state.get("owed")
        self._stopped_under = state.get("stopped_under")
        if state.get("callback") is not None and hasattr(self._callback, "load_state_dict"):
            self._callback.load_state_dict(state["callback"])  # type: ignore[union-attr]

    @property
    def _limits(self) -> list[object]:
        return [self._config.steps, self._config.stop_at]

    def _has_reached_its_score(self) -> bool:
        goal, score = self._config.stop_at, self._numbers().get("eval/score")
        if goal is None or score is None:
            return False
        return score <= goal if self._trainer.lower_is_better else score >= goal

    def _numbers(self) -> dict[str, float]:
        numbers = {}
        for name, value in self._latest.items():
            with contextlib.suppress(TypeError, ValueError):  # Text and media are left out.
                numbers[name] = float(value.detach() if torch.is_tensor(value) else value)  # type: ignore[arg-type]
        return numbers
