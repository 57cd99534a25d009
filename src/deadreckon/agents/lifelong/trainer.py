"""Lifelong training, a step at a time: learn, validate, keep the best, test every task so far."""

import dataclasses
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from deadreckon import files
from deadreckon.agents.lifelong import results
from deadreckon.agents.lifelong.batches import Curriculum
from deadreckon.agents.lifelong.building import build_policy, without_folder_words
from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.evaluation import ActionError, SuccessRate, outcome
from deadreckon.agents.lifelong.methods import LEARNERS, Learner
from deadreckon.agents.lifelong.schedule import Position, Schedule
from deadreckon.agents.lifelong.tasks import load_tasks
from deadreckon.data.batches import Batches
from deadreckon.imitation import datasets
from deadreckon.nn.cost import model_cost
from deadreckon.optim.parameters import frozen
from deadreckon.runtime import nested, ranks
from deadreckon.train.trainer import Outcome, Trainer
from deadreckon.types import StateDict, Values


@dataclasses.dataclass
class History:
    """What has been measured so far. The lists have an entry for each stage."""

    curves: list[list[float]] = dataclasses.field(default_factory=list)
    chosen: list[int] = dataclasses.field(default_factory=list)  # A place on the curve.
    rows: list[list[list[float]]] = dataclasses.field(default_factory=list)  # [task][episode]
    best: dict[str, torch.Tensor] | None = None  # The chosen weights, while a stage lasts.

    def state_dict(self) -> StateDict:
        return dict(vars(self))

    def load_state_dict(self, state: StateDict) -> None:
        vars(self).update(state)


class LifelongTrainer(Trainer):
    keeps_best = False  # A later score is a mean over more tasks.

    def __init__(self, config: LifelongConfig, device: torch.device) -> None:
        self._config, self.total = config, config.steps
        tasks, inputs = load_tasks(config)
        self._schedule = Schedule(config, len(tasks))
        envs = [task.env for task in tasks if task.env]
        evaluator = SuccessRate(config, envs, config.seed) if envs else ActionError(config, tasks)
        self._evaluator, self.lower_is_better = evaluator, evaluator.sign < 0
        policy, spec = build_policy(config, tasks, inputs, evaluator.envs)
        self.policy, self.spec = policy.to(device), without_folder_words(spec)
        self._learner = LEARNERS.get(config.method, Learner)(config, self.policy)
        data = Curriculum(config, tasks, self.policy, self._schedule)  # Each item is a batch.
        self._batches = Batches(
            data, 1, shuffle=False, workers=config.workers, collate=itemgetter(0), device=device
        )
        self._example = nested.to_device(data.examples[np.zeros(1, int)], device)
        self.fingerprint = datasets.fingerprint(tasks, inputs, from_files=bool(config.data))
        self._history = History()

    def parts(self) -> dict[str, object]:
        ours = {"policy": self.policy, "batches": self._batches, "record": self._history}
        return {**ours, "learner": self._learner}

    def advance(self, step: int) -> Values:
        at, history = self._schedule.at(step), self._history
        values: dict[str, object] = {"stage": at.stage}
        if at.starts_stage:
            history.curves.append([self._validate(self._schedule.learning(at.stage))])
            history.chosen.append(0)
        values |= self._learner.learn(next(self._batches), at)
        if at.validates:
            values["validation"] = self._select(at)
        if at.ends_stage:
            history.rows.append(self._test(at.stage))
            values["test"] = fmean(map(fmean, history.rows[-1]))
        return values

    def validate(self) -> Values:
        stage = len(self._history.curves) - 1
        return {"score": self._validate(range(self._schedule.learning(stage).stop))}

    def test(self, folder: Path) -> Outcome:
        history, evaluator = self._history, self._evaluator
        names = [task["name"] for task in self.spec["tasks"]]
        together = self._config.method == "multitask"

        def matrix(of: Callable[[list[float]], object]) -> list[list[object]]:
            return [[*map(of, row), *[None] * (len(names) - len(row))] for row in history.rows]

        table = {
            "measure": evaluator.name,
            "tasks": names,
            "after": ["all tasks"] if together else names,
            "scores": matrix(fmean),
            "intervals": matrix(evaluator.interval),
            "episodes": matrix(len),
            "curves": history.curves,
            "chosen": history.chosen,
        }
        files.write_json(folder / "matrix.json", table)
        transfer: Values = dict.fromkeys(["fwt", "nbt", "auc"])
        last_stage = self._schedule.stages - 1
        is_whole = len(history.rows) > last_stage  # Unless a hook has stopped the run.
        if is_whole and not together:
            rows, curves, chosen = history.rows, history.curves, history.chosen
            transfer = results.transfer(rows, curves, chosen, evaluator.sign)
        with frozen(self.policy):  # The counter cannot follow ACT's queries, a view of a weight.
            cost = model_cost(self.policy, self._example)
        row = history.rows[-1] if is_whole else self._test(last_stage)
        final = outcome(evaluator, self.policy, row)
        metrics = {**transfer, "parameters": cost.parameters, "flops": cost.flops, **final.metrics}
        videos = {"tasks": lambda: evaluator.video(self.policy)} if self._config.video else {}
        media = {"matrix": lambda: results.heat_map(table) if is_whole else None, **videos}
        return dataclasses.replace(final, metrics=metrics, media=media)

    def close(self) -> None:
        self._batches.close()
        self._evaluator.close()

    def _validate(self, tasks: range) -> float:
        return fmean(fmean(self._evaluator.evaluate(self.policy, n, "validation")) for n in tasks)

    def _test(self, stage: int) -> list[list[float]]:
        """Every task so far. Retests are most of the matrix, so they run fewer episodes."""
        config, learned = self._config, self._schedule.learning(stage)
        brief = bool(self._evaluator.envs) and stage + 1 < self._schedule.stages
        few = min(config.retest_episodes, config.test_episodes) if brief else 0
        return [
            self._evaluator.evaluate(self.policy, task, "test", 0 if task in learned else few)
            for task in range(learned.stop)
        ]

    def _select(self, at: Position) -> float:
        """Validate, and in the end return to the best weights. Of equals, the latest win."""
        history, network, sign = self._history, self.policy.network, self._evaluator.sign
        score = self._validate(self._schedule.learning(at.stage))
        score = ranks.on_main(lambda: score)  # All ranks must choose alike.
        curve = history.curves[-1]
        curve.append(score)
        is_best = history.best is None or sign * score >= sign * curve[history.chosen[-1]]
        if at.selects and is_best:
            history.best = {key: value.clone() for key, value in network.state_dict().items()}
            history.chosen[-1] = len(curve) - 1
        if at.selects and at.ends_phase:
            network.load_state_dict(history.best or {})
            history.best = None
        return score
