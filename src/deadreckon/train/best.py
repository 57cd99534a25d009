"""The policy with the best validation score, which a run keeps in best/."""

import contextlib
import copy
import math
from pathlib import Path

from deadreckon.errors import InputError
from deadreckon.policy.saved import fill, find_policy, save_policy
from deadreckon.run.weights import load_model
from deadreckon.runtime.seeds import preserve_rng
from deadreckon.train.protocols import Experiment
from deadreckon.types import Settings, Values

_VALIDATION = "eval_episodes", "episode_limit", "mcts_simulations"


class Validator:
    """The score to beat is in best/policy.json, and not in a checkpoint.

    A resume repeats the validations since its checkpoint. Of equal scores the later wins, so the
    run ends with the same best policy however often it was stopped.
    """

    def __init__(self, run: Path, experiment: Experiment, config: Settings) -> None:
        self._folder, self._experiment, self._config = run / "best", experiment, config
        self._keeps_best = getattr(experiment, "keeps_best", True)
        self._sign = -1 if getattr(experiment, "lower_is_better", False) else 1
        self._best: float | None = None
        self._latest: dict[int, Values] = {}  # One entry, under its step.

    def __call__(self, step: int) -> Values:
        """Validate the policy, and keep it if none was better."""
        with preserve_rng():
            measured = self._experiment.evaluate()
        self._latest = {step: measured}
        if self._keeps_best and "score" in measured:
            self._best = self._earlier() if self._best is None else self._best
            if self._sign * (score := float(measured["score"])) >= self._best:
                self._keep(step, score)
        return measured

    def final(self, step: int) -> Values:
        """What sweeps and reports choose on, for the summary. The last policy may be the best."""
        measured = self._latest[step] if step in self._latest else self(step)
        if "score" not in measured:
            return {}
        return {"validation_score": float(measured["score"]), "lower_is_better": self._sign < 0}

    def _keep(self, step: int, score: float) -> None:
        policy, spec = self._experiment.policy, self._experiment.spec
        save_policy(self._folder, policy, self._config, spec, step=step, validation_score=score)
        self._best = self._sign * score

    def _earlier(self) -> float:
        """The score of the policy in best/, measured again if validation has changed since."""
        with contextlib.suppress(InputError, LookupError, TypeError):  # It is absent or damaged.
            _, record = find_policy(self._folder)
            weights = load_model(self._folder / "weights.safetensors").weights
            if all(record["config"].get(name) == self._config.get(name) for name in _VALIDATION):
                return self._sign * record["validation_score"]
            policy = self._experiment.policy
            current = copy.deepcopy(policy.state_dict())
            try:
                fill(policy, weights, "The best policy does not fit")
                with preserve_rng():
                    self._keep(record["step"], score := self._experiment.evaluate()["score"])
            finally:
                policy.load_state_dict(current)
            return self._sign * score
        return -math.inf
