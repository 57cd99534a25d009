"""Lifelong training, a step at a time: learn, validate, keep the best, test every task so far."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from deadreckon import files
from deadreckon.agents.lifelong import results
from deadreckon.agents.lifelong.agent import Lifelong
from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.policy import LifelongPolicy
from deadreckon.agents.lifelong.schedule import Curriculum, Stage, TaskSchedule
from deadreckon.agents.lifelong.scoring import Scorer, pooled
from deadreckon.agents.lifelong.tasks import environments, load_tasks, maker_of, paired
from deadreckon.errors import InputError
from deadreckon.imitation.corpus import Corpus, Task
from deadreckon.imitation.evaluation import Scores
from deadreckon.imitation.examples import Examples, distinct_instructions
from deadreckon.imitation.trainer import ImitationTrainer
from deadreckon.nn.cost import model_cost
from deadreckon.nn.instructions import words_of
from deadreckon.optim.parameters import frozen
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import nested, ranks
from deadreckon.train.trainer import Outcome
from deadreckon.types import Record, Spec, StateDict, Values


@dataclasses.dataclass
class Measurements:
    """What has been measured so far. The lists have an entry for each stage."""

    curves: list[list[float]] = dataclasses.field(default_factory=list)
    chosen: list[int] = dataclasses.field(default_factory=list)  # A place on the curve.
    rows: list[list[list[float]]] = dataclasses.field(default_factory=list)  # [task][episode]
    best: dict[str, torch.Tensor] | None = None  # The chosen weights, while a stage lasts.

    def state_dict(self) -> StateDict:
        return dict(vars(self))

    def load_state_dict(self, state: StateDict) -> None:
        vars(self).update(state)


class LifelongTrainer(ImitationTrainer):
    config: LifelongConfig
    policy: LifelongPolicy
    policy_kind, agent_kind = LifelongPolicy, Lifelong
    keeps_best = False  # A later score is a mean over more tasks.

    def __init__(self, config: LifelongConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self.spec, self._history = _without_folder_words(self.spec), Measurements()
        self._scorer = Scorer(self.policy, self.corpus.tasks, config.seed)
        self._sign = -1 if self.lower_is_better else 1

    @classmethod
    def load(cls, config: LifelongConfig, earlier: Spec | None) -> Corpus:
        corpus = load_tasks(config, earlier)
        _ = corpus.fingerprint  # It is of the episodes as they were read.
        corpus.instruct_by_task()
        return corpus

    def complete(self, spec: Record) -> Record:
        numbers = {text: number for number, text in enumerate(spec["instructions"]["known"])}
        tasks = [
            {
                "name": task.name,
                "env": task.env and task.env.source,
                "instructions": [numbers[text] for text in distinct_instructions(task.episodes)],
            }
            for task in self.corpus.tasks
        ]
        return spec | {"tasks": tasks}

    def draws(self, examples: Examples, size: int) -> Curriculum:
        self._schedule = TaskSchedule(self.config, len(self.corpus.tasks))
        self._example = examples[np.zeros(1, int)]
        counts = [len(task.train) for task in self.corpus.tasks]
        return Curriculum(self.config, examples, size, counts, self._schedule)

    def parts(self) -> StateDict:
        return super().parts() | {"record": self._history}

    def advance(self, step: int) -> Values:
        at, history = self._schedule.at(step), self._history
        if at.starts_stage:
            history.curves.append([self._validate(self._schedule.learning(at.stage))])
            history.chosen.append(0)
        self.agent.at = at
        values = {"stage": at.stage, **super().advance(step)}
        if at.validates:
            values["validation"] = self._select(at)
        if at.ends_stage:
            history.rows.append([[*scores.values] for scores in self._test(at.stage)])
            values["test"] = fmean(map(fmean, history.rows[-1]))
        return values

    def validate(self) -> Values:
        stage = len(self._history.curves) - 1
        return {"score": self._validate(range(self._schedule.learning(stage).stop))}

    def test(self, folder: Path) -> Outcome:
        self.write_split(folder)
        history, names = self._history, [task.name for task in self.corpus.tasks]
        together, last_stage = self.config.method == "multitask", self._schedule.stages - 1
        is_whole = len(history.rows) > last_stage  # Unless a hook has stopped the run.
        row = self._scorer.like(history.rows[-1]) if is_whole else self._test(last_stage)

        def matrix(of: Callable[[list[float]], object]) -> list[list[object]]:
            return [[*map(of, row), *[None] * (len(names) - len(row))] for row in history.rows]

        table = {
            "measure": row[0].name,
            "tasks": names,
            "after": ["all tasks"] if together else names,
            "scores": matrix(fmean),
            "intervals": matrix(lambda values: Scores(values, row[0].name).interval),
            "episodes": matrix(len),
            "curves": history.curves,
            "chosen": history.chosen,
        }
        files.write_json(folder / "matrix.json", table)
        transfer: Values = dict.fromkeys(["fwt", "nbt", "auc"])
        if is_whole and not together:
            transfer = results.transfer(history.rows, history.curves, history.chosen, self._sign)
        policy, seen = self.policy, nested.to_device(self._example[:2], self.policy.device)
        noise = seen[1].new_zeros(1, *policy.noise_shape) if policy.noise_shape else None
        with frozen(policy):  # The counter cannot follow ACT's queries, a view of a weight.
            cost = model_cost(policy, *seen, noise)
        media = {"matrix": lambda: results.heat_map(table) if is_whole else None}
        outcome = pooled(row, names, **media, **self._scorer.media if self.config.video else {})
        return outcome.with_metrics(**transfer, parameters=cost.parameters, flops=cost.flops)

    def close(self) -> None:
        super().close()
        self._scorer.close()

    @classmethod
    def simulated_tasks(cls, saved: SavedPolicy) -> list[Task]:
        config, tasks = saved.config, saved.module.tasks
        if "env" in saved.changed and config.env:
            pairs = zip(tasks, paired(config, len(tasks)), strict=True)
            return [Task(task["name"], maker_of(config, env)) for task, env in pairs]
        listed = [task for task in tasks if task["env"]]
        if strays := {task["env"] for task in listed} - {*environments(config)}:
            raise InputError(
                f"{saved.folder} has a task in {min(strays)!r}, which its config lacks."
            )
        return [Task(t["name"], maker_of(config, t["env"])) for t in listed]

    @classmethod
    def final(
        cls,
        policy: LifelongPolicy,
        tasks: Sequence[Task],
        episodes: int | None,
        seed: int,
        video: bool,
    ) -> Outcome:
        with contextlib.closing(Scorer(policy, tasks, seed)) as scorer:
            row = [scorer(number, "test", episodes) for number in range(len(tasks))]
        return pooled(row, [task.name for task in tasks], **scorer.media if video else {})

    def _validate(self, tasks: range) -> float:
        return fmean(fmean(self._scorer(number, "validation").values) for number in tasks)

    def _test(self, stage: int) -> list[Scores]:
        """Every task so far. Retests are most of the matrix, so they run fewer episodes."""
        config, learned = self.config, self._schedule.learning(stage)
        brief = not self.lower_is_better and stage + 1 < self._schedule.stages
        few = min(config.retest_episodes, config.test_episodes) if brief else None
        return [self._scorer(n, "test", None if n in learned else few) for n in range(learned.stop)]

    def _select(self, at: Stage) -> float:
        """Validate, and in the end return to the best weights. Of equals, the latest win."""
        history, network, sign = self._history, self.policy.network, self._sign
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


def _without_folder_words(spec: Spec) -> Spec:
    """The spec to publish. A task may be named by its file's path, whose words are then tokens."""
    language = spec["instructions"]
    if not (paths := [text for text in language["known"] if Path(text).is_absolute()]):
        return spec
    home = os.path.commonpath([Path(path).parent for path in paths])
    texts = " ".join(text.removeprefix(home) for text in language["known"])
    private = {*words_of(home)} - {*words_of(texts)}
    tokens = [f"<{n}>" if word in private else word for n, word in enumerate(language["tokens"])]
    return {**spec, "instructions": language | {"tokens": tokens}}
