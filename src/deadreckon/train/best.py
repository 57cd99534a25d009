"""The policy with the best validation score, which a run keeps in best/."""

import contextlib
import copy
import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from deadreckon.errors import InputError
from deadreckon.policy.saved import fill, find_policy, read_weights, save_policy
from deadreckon.runtime.seeds import preserve_rng
from deadreckon.train.trainer import Outcome, Trainer
from deadreckon.types import Record, Settings, Values

_VALIDATION = "eval_episodes", "episode_limit", "mcts_simulations", "eval_env", "eval_env_kwargs"


class Validator:
    """The score to beat is in best/policy.json, and not in a checkpoint.

    A resume repeats the validations since its checkpoint. Of equal scores the later wins, so the
    run ends with the same best policy however often it was stopped.
    """

    def __init__(self, run: Path, trainer: Trainer, config: Settings) -> None:
        self._folder, self._trainer, self._config = run / "best", trainer, config
        self._set_aside = run / ".best"
        self._sign = -1 if trainer.lower_is_better else 1
        self._best: float | None = None
        self._latest: dict[int, Values] = {}  # One entry, under its step.

    def __call__(self, step: int, is_final: bool = False) -> Values:
        """Validate the policy, and keep it if none was better."""
        with preserve_rng():
            measured = self._trainer.validate()
        self._latest = {step: measured}
        if self._trainer.keeps_best and "score" in measured:
            self._best = self._earlier() if self._best is None else self._best
            if self._sign * (score := float(measured["score"])) >= self._best:
                if is_final and self._best > -math.inf:
                    shutil.copytree(self._folder, self._set_aside, dirs_exist_ok=True)
                self._keep(step, score, **{"final": True} if is_final else {})
        return measured

    def final(self, step: int) -> float | None:
        """The last policy's score. If no validation was due, it is one more."""
        measured = self._latest[step] if step in self._latest else self(step, is_final=True)
        return float(measured["score"]) if "score" in measured else None

    def clearly_better(self, last: float) -> Record | None:
        """The best policy's record, if it also beats the last on episodes that chose neither."""
        if self._best is None or self._best <= self._sign * last:
            return None
        with preserve_rng():
            ours = self._trainer.revalidate()
            with self.best_weights() as record:
                theirs = ours and self._trainer.revalidate()
        if not (ours and theirs and self._signed(theirs).is_clearly_above(self._signed(ours))):
            return None
        return record | {"validation_score": theirs.score}

    @contextlib.contextmanager
    def best_weights(self) -> Iterator[Record]:
        """Within this, the trainer's policy is the best one."""
        policy, (_, record) = self._trainer.policy, find_policy(self._folder)
        current = copy.deepcopy(policy.state_dict())
        try:
            fill(policy, *read_weights(self._folder, record), "The best policy does not fit")
            yield record
        finally:
            policy.load_state_dict(current)

    def _signed(self, outcome: Outcome) -> Outcome:
        interval = outcome.interval and tuple(sorted(self._sign * end for end in outcome.interval))
        return replace(outcome, score=self._sign * outcome.score, interval=interval)  # type: ignore[arg-type]

    def _keep(self, step: int, score: float, **about: object) -> None:
        policy, spec = self._trainer.policy, self._trainer.spec
        about |= {"step": step, "validation_score": score}
        save_policy(self._folder, policy, self._config, spec, **about)
        self._best = self._sign * score

    def _earlier(self) -> float:
        """The score of the policy in best/, measured again if validation has changed since."""
        with contextlib.suppress(InputError, LookupError, TypeError):  # It is absent or damaged.
            if find_policy(self._folder)[1].get("final"):
                # It was validated only because the run ended there, and now the run has gone on.
                if not self._set_aside.exists():
                    return -math.inf
                shutil.copytree(self._set_aside, self._folder, dirs_exist_ok=True)
            shutil.rmtree(self._set_aside, ignore_errors=True)
            with self.best_weights() as record:
                if all(record["config"].get(n) == self._config.get(n) for n in _VALIDATION):
                    return self._sign * record["validation_score"]
                with preserve_rng():
                    self._keep(record["step"], score := self._trainer.validate()["score"])
                return self._sign * score
        return -math.inf
