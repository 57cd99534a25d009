"""How well a policy does each of its tasks, and all of them together."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np

from deadreckon import viz
from deadreckon.agents.lifelong.config import LIBERO_STARTS
from deadreckon.agents.lifelong.policy import LifelongPolicy
from deadreckon.compat.demonstrations import as_first_steps
from deadreckon.data.demos import resize
from deadreckon.envs.episodes import Split
from deadreckon.envs.step import TimeStep
from deadreckon.envs.vector import Envs
from deadreckon.errors import InputError
from deadreckon.imitation import evaluation
from deadreckon.imitation.corpus import Task
from deadreckon.imitation.evaluation import Scores
from deadreckon.imitation.policy import ChunkPolicy
from deadreckon.run.media import Video
from deadreckon.runtime.draws import Rng
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.seeds import derive_seed, preserve_rng, seed_all
from deadreckon.train.episodes import record_video, run_episodes
from deadreckon.train.trainer import Outcome
from deadreckon.types import Record
from deadreckon.wording import BASELINES

_VIDEO_FPS, _VIDEO_SIDE = 20, 160


class Scorer:
    """The same task and split always have the same starts. Their environments stay open."""

    def __init__(self, policy: LifelongPolicy, tasks: Sequence[Task], seed: int) -> None:
        self._policy, self._tasks, self._seed = policy, tasks, seed
        self._open: dict[tuple[int, Split], Envs] = {}
        self._closing = contextlib.ExitStack()
        self.media = {"tasks": self._video} if tasks[0].env else {}

    def __call__(self, number: int, split: Split, count: int | None = None) -> Scores:
        task, config = self._tasks[number], self._policy.config
        if not task.env:
            episodes, of = task.scored(split)
            policy = self._policy.for_task(number)
            scores = evaluation.action_errors(policy, episodes[:count], split, self._seed, of)
            return as_first_steps(config, scores, self._tasks)
        count = count or (config.test_episodes if split == "test" else config.validation_episodes)
        if config.libero and count > LIBERO_STARTS:
            raise InputError(
                f"A LIBERO task has only {LIBERO_STARTS} initial states to start from."
            )
        if (number, split) not in self._open:
            first = {"initial_state": _start(split, 0)} if config.libero else {}
            maker = dataclasses.replace(task.env, kwargs={**task.env.kwargs, **first})
            with preserve_rng():  # Opening them begins the first episode.
                seed_all(self._seed)
                envs = Envs(maker, 1, seed=self._seed_of(task), split=split)
            self._open[number, split] = self._closing.enter_context(envs)
        envs = self._open[number, split]
        played = run_episodes(
            self._instructed(number),
            envs,
            count,
            split=split,
            seed=self._seed_of(task),
            limit=config.episode_limit,
            before=partial(_pick_start, envs, split) if config.libero else None,
        )
        return evaluation.of_rollouts(played)

    def like(self, row: Sequence[list[float]]) -> list[Scores]:
        """Test scores that were measured earlier, with their names and their baselines."""
        count = 1 if self._tasks[0].env else None
        return [dataclasses.replace(self(n, "test", count), values=v) for n, v in enumerate(row)]

    def close(self) -> None:
        self._closing.close()

    def _seed_of(self, task: Task) -> int:
        return derive_seed(self._seed, task.name) % 2**63

    def _instructed(self, number: int) -> "_Instructed":
        texts = [*self._policy.instructions.numbers]
        first = texts[self._policy.tasks[number]["instructions"][0]]
        return _Instructed(self._policy.for_task(number), first)

    def _video(self) -> Video:
        """Every task's first test episode, side by side."""
        clips, limit = [], self._policy.config.episode_limit
        for number, task in enumerate(self._tasks):
            assert task.env
            policy, seed = self._instructed(number), self._seed_of(task)
            clip = record_video(policy, task.env, seed=seed, limit=limit, fps=_VIDEO_FPS)
            clips.append([*map(_small, np.asarray(clip.frames))])
        return Video(viz.video_grid(clips, columns=min(len(clips), 5)), clip.fps)


def pooled(row: Sequence[Scores], names: Sequence[str], **media: Callable[[], object]) -> Outcome:
    """The mean over tasks, each counting the same however many test episodes it has."""
    count, means = sum(len(cell.values) for cell in row), [fmean(cell.values) for cell in row]
    weighted = [(count / (len(row) * len(c.values)), value) for c in row for value in c.values]
    # Their plain mean is the score, and their spread gives its standard error.
    values = [weight * value + (1 - weight) * fmean(means) for weight, value in weighted]
    errors = (name for name in BASELINES.values() if name in row[0].metrics)
    metrics: Record = {name: fmean(cell.metrics[name] for cell in row) for name in errors}
    metrics["by_task"] = dict(zip(names, means, strict=True))
    of = "training " if any(cell.of == "training " for cell in row) else "unseen "
    outcome = Scores(values, row[0].name, of, metrics).outcome(**media)
    tasks = f"{len(row)} task{'s' * (len(row) > 1)}"
    return dataclasses.replace(outcome, measure=f"{outcome.measure} of {tasks}")


class _Instructed(NamedTuple):
    """A policy that has its task's instruction wherever the environment gives none."""

    policy: ChunkPolicy
    text: str

    def act(self, timestep: TimeStep, carry: Nested, rng: Rng) -> tuple[np.ndarray, Nested]:
        texts = timestep.instruction or [self.text] * len(timestep.first)
        return self.policy.act(timestep._replace(instruction=texts), carry, rng)


def _start(split: Split, episode: int) -> int:
    """LIBERO's protocol tests on a task's first initial states. The last ones validate."""
    return episode if split == "test" else LIBERO_STARTS - 1 - episode


def _pick_start(envs: Envs, split: Split, numbers: range) -> None:
    envs.inspect(lambda env: env.set_wrapper_attr("initial_state", _start(split, numbers[0])))


def _small(frame: np.ndarray) -> np.ndarray:
    size = [max(1, round(side * _VIDEO_SIDE / max(frame.shape[:2]))) for side in frame.shape[:2]]
    return resize(frame[None], size)[0]
