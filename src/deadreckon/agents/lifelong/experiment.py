"""Lifelong training, a step at a time: learn, validate, keep the best, test every task so far."""

import dataclasses
import operator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from deadreckon import files
from deadreckon.agents.lifelong import results
from deadreckon.agents.lifelong.building import build_policy
from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.lessons import Lessons
from deadreckon.agents.lifelong.methods import LEARNERS, Learner
from deadreckon.agents.lifelong.schedule import Position, Schedule
from deadreckon.agents.lifelong.scoring import HeldOut, Rollouts, outcome
from deadreckon.agents.lifelong.tasks import load_tasks, split_digest
from deadreckon.data.batches import Batches
from deadreckon.errors import InputError
from deadreckon.models.cost import model_cost
from deadreckon.runtime import nested, ranks
from deadreckon.train.protocols import Outcome, Values


@dataclasses.dataclass
class Record:
    """What has been measured so far. The lists have an entry for each stage."""

    data: str  # A digest of the tasks, which must not change under a run.
    curves: list[list[float]] = dataclasses.field(default_factory=list)
    chosen: list[int] = dataclasses.field(default_factory=list)  # A place on the curve.
    rows: list[list[list[float]]] = dataclasses.field(default_factory=list)  # [task][episode]
    best: dict[str, torch.Tensor] | None = None  # The chosen weights, while a stage lasts.

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["data"] != self.data:
            raise InputError("the demonstrations have changed since the run began. Use --fresh.")
        vars(self).update(state)


class Lifelong:
    stride = 1

    def __init__(self, config: LifelongConfig, device: torch.device) -> None:
        self._config, self._device, self.total = config, device, config.steps
        tasks, inputs = load_tasks(config)
        self._schedule = Schedule(config, len(tasks))
        envs = [task.env for task in tasks if task.env]
        self._judge = Rollouts(config, envs, config.seed) if envs else HeldOut(config, tasks)
        policy, self.spec = build_policy(config, tasks, inputs, self._judge.envs)
        self.policy = policy.to(device)
        self._learner = LEARNERS.get(config.method, Learner)(config, self.policy)
        self._lessons = Lessons(config, tasks, self.policy, self._schedule)
        self._batches = Batches(
            self._lessons,
            batch_size=1,
            shuffle=False,
            workers=config.workers,
            collate=operator.itemgetter(0),
            device=device,
        )
        self.spec["digest"] = split_digest(tasks)
        self._record = Record(self.spec["digest"])

    def parts(self) -> dict[str, Any]:
        ours = {"policy": self.policy, "batches": self._batches, "record": self._record}
        return {**ours, "learner": self._learner}

    def advance(self, step: int) -> Values:
        at, record = self._schedule.at(step), self._record
        values: dict[str, Any] = {"stage": at.stage}
        if at.opens:
            record.curves.append([self._validate(self._schedule.learning(at.stage))])
            record.chosen.append(0)
        values |= self._learner.advance(next(self._batches), at)
        if at.validates:
            values["validation"] = self._check(at)
        if at.closes:
            record.rows.append(self._test(at.stage))
            values["test"] = fmean(map(fmean, record.rows[-1]))
        return values

    def evaluate(self) -> Values:
        stage = len(self._record.curves) - 1
        return {"score": self._validate(range(self._schedule.learning(stage).stop))}

    def conclude(self, folder: Path) -> Outcome:
        record, judge = self._record, self._judge
        names = [task["name"] for task in self.spec["tasks"]]
        matrix = [[fmean(cell) for cell in row] for row in record.rows]
        together = self._config.method == "multitask"

        def filled(rows: Any) -> list[list[Any]]:
            return [[*row, *[None] * (len(names) - len(row))] for row in rows]

        table = {
            "measure": judge.name,
            "tasks": names,
            "after": ["all tasks"] if together else names,
            "scores": filled(matrix),
            "intervals": filled([judge.interval(cell) for cell in row] for row in record.rows),
            "episodes": filled([len(cell) for cell in row] for row in record.rows),
            "curves": record.curves,
            "chosen": record.chosen,
        }
        files.write_json(folder / "matrix.json", table)
        transfer: Values = dict.fromkeys(["fwt", "nbt", "auc"])
        if not together:
            transfer = results.transfer(record.rows, record.curves, record.chosen, judge.sign)
        one = nested.to_device(self._lessons.examples[np.zeros(1, int)], self._device)
        cost = model_cost(self.policy, one)
        final = outcome(judge, self.policy, record.rows[-1])
        metrics = {**transfer, "parameters": cost.parameters, "flops": cost.flops, **final.metrics}
        videos = judge.film(self.policy) if self._config.video else {}
        media = {"matrix": results.heat_map(table), **videos}
        return dataclasses.replace(final, metrics=metrics, media=media)

    def close(self) -> None:
        self._batches.close()
        self._judge.close()

    def _validate(self, tasks: range) -> float:
        return fmean(fmean(self._judge.measure(self.policy, n, "validation")) for n in tasks)

    def _test(self, stage: int) -> list[list[float]]:
        """Every task so far. Retests are most of the matrix, so they play fewer episodes."""
        config, learned = self._config, self._schedule.learning(stage)
        brief = bool(self._judge.envs) and stage + 1 < self._schedule.stages
        few = min(config.retest_episodes, config.test_episodes) if brief else 0
        return [
            self._judge.measure(self.policy, task, "test", 0 if task in learned else few)
            for task in range(learned.stop)
        ]

    def _check(self, at: Position) -> float:
        """Validate, and in the end return to the best weights. Of equals, the latest win."""
        record, network, sign = self._record, self.policy.network, self._judge.sign
        score = self._validate(self._schedule.learning(at.stage))
        score = ranks.on_main(lambda: score)  # All ranks must choose alike.
        curve = record.curves[-1]
        curve.append(score)
        if at.settles and (record.best is None or sign * score >= sign * curve[record.chosen[-1]]):
            record.best = {key: value.clone() for key, value in network.state_dict().items()}
            record.chosen[-1] = len(curve) - 1
        if at.settles and at.ends_phase:
            network.load_state_dict(record.best or {})
            record.best = None
        return score
