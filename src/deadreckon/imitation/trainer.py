"""A run that learns from demonstrations: read them, fit a policy, train it, and score it."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deadreckon import files
from deadreckon.data.batches import Batches
from deadreckon.data.demos.gathering import expert_demonstrations, read_all
from deadreckon.envs.episodes import Split
from deadreckon.errors import InputError
from deadreckon.imitation import building, evaluation, pretrained
from deadreckon.imitation.agent import Cloning
from deadreckon.imitation.corpus import Corpus, Task, instructed, load_corpus, maker_for
from deadreckon.imitation.evaluation import Scores
from deadreckon.imitation.examples import Draws, Examples
from deadreckon.imitation.fitting import fit_to_env, read_for
from deadreckon.imitation.heads.video import VideoHead
from deadreckon.imitation.policy import ChunkPolicy
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import nested
from deadreckon.train.building import build_agent
from deadreckon.train.episodes import record_video, run_episodes
from deadreckon.train.fingerprint import check_data
from deadreckon.train.offline import OfflineTrainer
from deadreckon.train.trainer import Outcome, revalidation_seed
from deadreckon.types import Record, Spec, Values

_RECORDED = 200
_COPIES = 10  # Simulators are heavy.
_log = logging.getLogger("deadreckon")


class ImitationTrainer(OfflineTrainer):
    """For bc, diffusion-policy and act. The other two override what they do differently."""

    policy: ChunkPolicy
    policy_kind: type[ChunkPolicy] = ChunkPolicy
    agent_kind: type[Cloning] = Cloning

    def __init__(self, config: Any, device: torch.device) -> None:
        self.config, earlier = config, pretrained.read_earlier(config, self.policy_kind)
        is_own = bool(pretrained.resumed_run(config))
        spec = earlier.spec if earlier else {}
        self.corpus = self.load(config, spec.get("inherited") if is_own else spec)
        for note in self.corpus.split_notes if config.data else ():
            _log.warning("%s", note)
        self.lower_is_better = not self.corpus.tasks[0].env  # The score is then an error.
        policy = earlier if earlier and is_own else self.build_policy(earlier)
        self.spec, policy = policy.spec, policy.to(device)
        examples = self.examples(policy)
        if isinstance(head := policy.network.head, VideoHead):
            head.motion = _motion(policy, head, examples)
        draws = self.draws(examples, config.batch_size or (64 if policy.views else 256))
        loading: Record = {"workers": config.workers, "collate": itemgetter(0), "device": device}
        agent = build_agent(self.agent_kind, policy, config, device)
        batches = Batches(draws, 1, seed=config.seed, shuffle=False, **loading)
        super().__init__(agent, batches, config.steps, self.corpus.fingerprint)

    @classmethod
    def load(cls, config: Any, earlier: Spec | None) -> Corpus:
        """The corpus, with its tasks. `earlier` is the spec of the policy that is fine-tuned."""
        maker = maker_for(config)
        if maker and not config.data:
            episodes = expert_demonstrations(maker, config.demonstrations or _RECORDED)
        else:
            episodes = read_all(config.data)
        corpus = load_corpus(config, episodes, maker, earlier)
        corpus.require_actions()
        corpus.add_task(config.subject, maker, corpus.episodes)
        return corpus

    def build_policy(self, earlier: ChunkPolicy | None) -> ChunkPolicy:
        with contextlib.ExitStack() as closing:
            makers = {str(task.env.source): task.env for task in self.corpus.tasks if task.env}
            envs = {name: closing.enter_context(maker.make()) for name, maker in makers.items()}
            spec = building.describe(self.corpus, envs, earlier)
            policy = self.policy_kind(self.config, self.complete(spec))
            building.fit(policy, self.corpus.train, earlier)
            for name, env in envs.items():
                fit_to_env(policy, name, env)
        return policy

    def complete(self, spec: Record) -> Record:
        """The policy's spec, with anything that this agent adds."""
        return spec

    def examples(self, policy: Any) -> Examples:
        return Examples(policy, self.corpus.train, training=True)

    def draws(self, examples: Examples, size: int) -> Draws:
        return Draws(self.config, examples, size)

    def validate(self) -> Values:
        (task,), config = self.corpus.tasks, self.config
        if not (task.env or task.validation):
            return {}
        found = self.score(self.policy, task, "validation", config.eval_episodes, config.seed)
        return {"score": found.outcome().score, **found.metrics}

    def revalidate(self) -> Outcome | None:
        (task,), config = self.corpus.tasks, self.config
        count, seed = 2 * config.eval_episodes, revalidation_seed(config.seed)
        return self.score(self.policy, task, "validation", count, seed).outcome()

    def test(self, folder: Path) -> Outcome:
        self.write_split(folder)
        return self.final(self.policy, self.corpus.tasks, None, self.config.seed, self.config.video)

    def write_split(self, folder: Path) -> None:
        def listed(part: str) -> list[list[str]]:
            episodes = (each for task in self.corpus.tasks for each in getattr(task, part))
            return [[str(each.source), each.name] for each in episodes]

        if self.config.data:
            parts = {part: listed(part) for part in ("train", "validation", "test")}
            files.write_json(folder / "split.json", parts)

    @classmethod
    def score(cls, policy: Any, task: Task, split: Split, count: int, seed: int) -> Scores:
        """By `count` rollouts, or else on the held-out episodes."""
        if not task.env:
            episodes, of = task.scored(split)
            return evaluation.action_errors(policy, episodes, split, seed, of)
        limit = policy.config.episode_limit
        played = run_episodes(
            policy, task.env, count, split=split, seed=seed, limit=limit, copies=_COPIES
        )
        return evaluation.of_rollouts(played)

    @classmethod
    def final(
        cls, policy: Any, tasks: Sequence[Task], episodes: int | None, seed: int, video: bool
    ) -> Outcome:
        """The test, with as many `episodes` as the config says unless that is given."""
        task = dataclasses.replace(tasks[0], test=tasks[0].test[:episodes])
        scores = cls.score(policy, task, "test", episodes or policy.config.test_episodes, seed)
        return scores.outcome(**cls.media(policy, task, seed) if video else {})

    @classmethod
    def media(cls, policy: Any, task: Task, seed: int) -> dict[str, Callable[[], object]]:
        if task.env:
            limit = policy.config.episode_limit
            return {"episode": partial(record_video, policy, task.env, seed=seed, limit=limit)}
        episodes, _ = task.scored("test")
        return {"actions": partial(evaluation.draw_actions, policy, episodes[0], seed)}

    @classmethod
    def evaluate_saved(
        cls, saved: SavedPolicy, *, episodes: int | None, seed: int | None, video: bool
    ) -> Outcome:
        """Repeat the run's test. Given other `data` and no `env`, measure the error on that."""
        config, policy = saved.config, saved.module
        policy.requires_grad_(False)  # Like the run's EMA, or torch would round differently.
        seed, is_other = config.seed if seed is None else seed, "data" in saved.changed
        tasks = [] if is_other and "env" not in saved.changed else cls.simulated_tasks(saved)
        for task in tasks:
            assert task.env
            with task.env.make() as env:
                fit_to_env(policy, task.name, env)
        if not (tasks or (is_other and policy.spec.get("trained_on"))):
            with contextlib.suppress(*[InputError] * is_other):  # Or else it is other data.
                tasks = cls._own_tasks(saved)
        if tasks:
            return cls.final(policy, tasks, episodes, seed, video)
        return cls._on_other_data(saved, episodes, seed, video)

    @classmethod
    def simulated_tasks(cls, saved: SavedPolicy) -> list[Task]:
        maker = maker_for(saved.config)
        return [Task(saved.config.subject, maker)] if maker else []

    @classmethod
    def _own_tasks(cls, saved: SavedPolicy) -> list[Task]:
        corpus = cls.load(saved.config, saved.spec.get("inherited"))
        check_data(saved, corpus.fingerprint)
        return [] if corpus.tasks[0].env else corpus.tasks

    @classmethod
    def _on_other_data(
        cls, saved: SavedPolicy, count: int | None, seed: int, video: bool
    ) -> Outcome:
        config, policy = saved.config, saved.module
        typed = config if "rename" in saved.changed else dataclasses.replace(config, rename=())
        corpus = read_for(policy, typed)
        if "tasks" in policy.spec and len(policy.taught) > 1:  # Each may be named by its file.
            corpus.episodes = [instructed(e, e.source.absolute().stem) for e in corpus.episodes]
        unseen = [each for each in corpus.episodes if corpus.digest(each) not in corpus.seen]
        if 0 < len(unseen) < len(corpus.episodes):
            with contextlib.suppress(InputError):  # It may be the run's own data, in another place.
                if tasks := cls._own_tasks(saved):
                    return cls.final(policy, tasks, count, seed, video)
            seen = len(corpus.episodes) - len(unseen)
            _log.warning("Leaving out %d episodes that the policy was trained on.", seen)
        task = Task(config.subject, None, corpus.episodes[:count], (), unseen[:count])
        scores = cls.score(policy, task, "test", 0, seed)
        return scores.outcome(**cls.media(policy, task, seed) if video else {})


@torch.no_grad()
def _motion(policy: ChunkPolicy, head: VideoHead, examples: Examples) -> float:
    """The mean squared change of the frames, as they are diffused."""
    sample = np.arange(0, len(examples), 1 + len(examples) // 256)
    batch = nested.to_device(examples[sample], policy.device)
    now, future = policy.centred(batch.observation), policy.centred(batch.future)
    change = head.images([*future.values()]) - head.images([now[name][:, -1] for name in future])
    return max(float(change.square().mean()), 1e-5)
