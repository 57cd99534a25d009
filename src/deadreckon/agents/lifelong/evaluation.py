"""How well a policy does its tasks: in their environments, or on episodes that it never saw."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from statistics import fmean

import gymnasium as gym
import numpy as np
import torch

from deadreckon import stats, viz
from deadreckon.agents.lifelong.batches import examples_of
from deadreckon.agents.lifelong.config import LIBERO_STARTS, LifelongConfig
from deadreckon.agents.lifelong.policy import Imitator
from deadreckon.agents.lifelong.tasks import Task, environments, load_tasks
from deadreckon.data.demos import resize
from deadreckon.envs.episodes import Episodes, Split
from deadreckon.envs.making import make_env
from deadreckon.envs.step import TimeStep
from deadreckon.errors import InputError
from deadreckon.imitation import datasets
from deadreckon.policy.saved import SavedPolicy
from deadreckon.run.media import Video
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import derive_seed, generator
from deadreckon.train.fingerprint import check_data
from deadreckon.train.media import optional
from deadreckon.train.trainer import Outcome
from deadreckon.viz.frames import to_rgb

_VIDEO_FPS, _VIDEO_SIDE = 20, 160


class SuccessRate:
    """Scores by rollouts. An episode ends at its first success."""

    name, sign = "success rate", 1

    def __init__(self, config: LifelongConfig, envs: Sequence[str], seed: int) -> None:
        self._config, self._seed = config, seed
        self.envs = {name: make_env(name) for name in dict.fromkeys(envs)}

    def evaluate(self, policy: Imitator, task: int, split: Split, count: int = 0) -> list[float]:
        """1 or 0 for each episode. The same task and split always have the same starts."""
        config, env = self._config, self.envs[policy.tasks[task]["env"]]
        count = count or (config.test_episodes if split == "test" else config.validation_episodes)
        with _acting(policy, task) as actor:
            return [float([*self._rollout(actor, env, task, split, n)][-1]) for n in range(count)]

    def interval(self, results: Sequence[float]) -> tuple[float, float] | None:
        return stats.success_interval(round(sum(results)), len(results))

    def video(self, policy: Imitator) -> Video | None:
        """Every task's first test episode, side by side."""
        clips = []
        with optional("video"):
            for task, listed in enumerate(policy.tasks):
                with make_env(listed["env"], render=True) as env, _acting(policy, task) as actor:
                    if env.render_mode != "rgb_array":
                        raise InputError(f"{listed['env']} has no 'rgb_array' render mode.")
                    rate = float(env.metadata.get("render_fps") or 30)
                    stride = max(1, round(rate / _VIDEO_FPS))
                    steps = enumerate(self._rollout(actor, env, task, "test", 0))
                    clips.append([_frame(env) for n, won in steps if won or n % stride == 0])
            return Video(viz.video_grid(clips, columns=min(len(clips), 5)), rate / stride)
        return None

    def close(self) -> None:
        for env in self.envs.values():
            env.close()

    def _rollout(
        self, policy: Imitator, env: gym.Env, task: int, split: Split, number: int
    ) -> Iterator[bool]:
        """Run an episode, yielding at the start and after each step whether it has succeeded."""
        listed = policy.tasks[task]
        if self._config.libero:  # Its protocol tests on the first states. The last ones validate.
            state = number if split == "test" else LIBERO_STARTS - 1 - number
            env.set_wrapper_attr("initial_state", state)
        keys = self._seed, derive_seed(listed["name"]), number
        episode, noise = Episodes(env, split, keys), generator(self._seed, split, *keys[1:])
        taught = list(policy.instructions.numbers)[listed["instructions"][0]]
        memory = None
        yield False
        while episode.length < self._config.episode_limit:
            observation, legal = nested.take((episode.observation, episode.legal), None)
            instruction = [episode.instruction or taught]
            timestep = TimeStep(observation, np.array([episode.length == 0]), legal, instruction)
            action, memory = policy.act(timestep, memory, noise)
            _, terminated, truncated = episode.step(action[0])
            yield bool(episode.success)
            if terminated or truncated:
                break
        if episode.success is None:
            warnings.warn(
                f"An episode of {listed['env']} ended with no info['success'] or "
                "info['is_success'], and such episodes count as failures.",
                stacklevel=1,
            )


class ActionError:
    """Scores by the error of actions: squared, in units of their deviation, or the share wrong.

    Of a chunk, only the first action counts, so that all heads are scored alike.
    """

    name, sign = "action error", -1

    def __init__(self, config: LifelongConfig, tasks: Sequence[Task]) -> None:
        self._tasks, self._batch_size, self._seed = tasks, config.batch_size, config.seed
        self.envs: dict[str, gym.Env] = {}

    @torch.no_grad()
    def evaluate(self, policy: Imitator, task: int, split: Split, count: int = 0) -> list[float]:
        """The mean error in each episode."""
        errors, discrete = [], isinstance(policy.actions, gym.spaces.Discrete)
        noise = generator(self._seed, split, task)
        with _acting(policy, task) as actor:
            for episode in getattr(self._tasks[task], split)[: count or None]:
                examples, total = examples_of(policy, [(self._tasks[task], episode)]), 0.0
                for steps in torch.arange(len(episode)).split(self._batch_size):
                    batch = nested.to_device(examples[steps.numpy()], policy.device)
                    gap = actor(batch, noise) - actor.target(
                        batch.actions[:, actor.earlier_actions]
                    )
                    total += float((gap != 0 if discrete else gap.square().mean(1)).sum())
                errors.append(total / len(episode))
        return errors

    def interval(self, results: Sequence[float]) -> tuple[float, float] | None:
        return datasets.error_interval(results)

    def video(self, policy: Imitator) -> None:
        pass

    def close(self) -> None:
        pass


def outcome(
    evaluator: SuccessRate | ActionError, policy: Imitator, row: Sequence[list[float]]
) -> Outcome:
    """The mean over tasks, each counting the same however many test episodes it has."""
    count = sum(map(len, row))
    weighted = [(count / (len(row) * len(cell)), result) for cell in row for result in cell]
    score = fmean([weight * result for weight, result in weighted])
    # Their plain mean is the score, and their spread gives its standard error.
    pooled = [weight * result + (1 - weight) * score for weight, result in weighted]
    episodes = f"{len(pooled)} unseen episode{'s' * (len(pooled) > 1)}"
    tasks = f"{len(row)} task{'s' * (len(row) > 1)}"
    by_task = {task["name"]: fmean(cell) for task, cell in zip(policy.tasks, row, strict=True)}
    measure = f"{evaluator.name} over {episodes} of {tasks}"
    return Outcome(score, evaluator.interval(pooled), measure, {"by_task": by_task})


def evaluate_saved(
    saved: SavedPolicy, *, episodes: int | None, seed: int | None, video: bool
) -> Outcome:
    """Score a saved policy on every task, with `episodes` of each."""
    config, policy = saved.config, saved.module
    envs = [task["env"] for task in policy.tasks if task["env"]]
    if strays := set(envs) - set(environments(config)):
        raise InputError(f"{saved.folder} has a task in {min(strays)!r}, which its config lacks.")
    if config.libero and (episodes or 0) > LIBERO_STARTS:
        raise InputError(f"A LIBERO task has only {LIBERO_STARTS} initial states to start from.")
    evaluator: SuccessRate | ActionError
    if envs:
        evaluator = SuccessRate(config, envs, config.seed if seed is None else seed)
    else:  # The seed stays the run's: any other would hold out episodes that it trained on.
        tasks, inputs = load_tasks(config)
        check_data(saved, datasets.fingerprint(tasks, inputs, from_files=bool(config.data)))
        evaluator = ActionError(config, tasks)
    with contextlib.closing(evaluator):
        numbers = range(len(policy.tasks))
        row = [evaluator.evaluate(policy, task, "test", episodes or 0) for task in numbers]
    media = {"tasks": lambda: evaluator.video(policy)} if video else {}
    return dataclasses.replace(outcome(evaluator, policy, row), media=media)


@contextlib.contextmanager
def _acting(policy: Imitator, task: int) -> Iterator[Imitator]:
    training = policy.training
    try:
        yield policy.eval().for_task(task)
    finally:
        policy.train(training)


def _frame(env: gym.Env) -> np.ndarray:
    frame = to_rgb([env.render()])
    size = [max(1, round(side * _VIDEO_SIDE / max(frame.shape[1:3]))) for side in frame.shape[1:3]]
    return resize(frame, size)[0]
