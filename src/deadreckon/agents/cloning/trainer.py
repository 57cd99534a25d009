"""A run of bc, diffusion-policy or act: train, then score."""

import contextlib
from operator import itemgetter
from pathlib import Path

import torch

from deadreckon.agents.cloning import evaluation
from deadreckon.agents.cloning.agent import Cloning
from deadreckon.agents.cloning.building import build_policy, fit_to_env
from deadreckon.agents.cloning.config import CloningConfig
from deadreckon.agents.cloning.corpus import load_corpus, maker_for
from deadreckon.data.batches import Batches
from deadreckon.imitation import datasets
from deadreckon.imitation.examples import Examples, RandomBatches
from deadreckon.policy.saved import SavedPolicy
from deadreckon.train.building import build_agent
from deadreckon.train.fingerprint import check_data
from deadreckon.train.offline import OfflineTrainer
from deadreckon.train.trainer import Outcome, revalidation_seed
from deadreckon.types import Values


class CloningTrainer(OfflineTrainer):
    def __init__(self, config: CloningConfig, device: torch.device) -> None:
        self._config, self._env = config, maker_for(config)
        self.lower_is_better = not self._env  # Without an environment, the score is an error.
        with self._env.make() if self._env else contextlib.nullcontext() as env:
            self._corpus = load_corpus(config, env)
            policy, self.spec = build_policy(config, self._corpus, env)
        examples = Examples(
            policy,
            self._corpus.train,
            policy.sized,
            history=config.history,
            chunk=config.chunk,
            cache=config.cache,
            disk_cache=config.disk_cache,
        )
        batches = Batches(
            RandomBatches(examples, config.batch_size or (64 if policy.images else 256)),
            1,
            seed=config.seed,
            shuffle=False,
            drop_last=True,
            workers=config.workers,
            collate=itemgetter(0),
            device=device,
        )
        agent = build_agent(Cloning, policy, config, device)
        data = datasets.fingerprint(
            [self._corpus], self._corpus.inputs, from_files=bool(config.data)
        )
        super().__init__(agent, batches, config.steps, data)

    def validate(self) -> Values:
        policy, config = self.policy, self._config
        if self._env:
            found = evaluation.rollouts(
                policy, self._env, "validation", config.eval_episodes, config.seed
            )
        else:
            found = evaluation.action_error(
                policy, self._corpus.validation, "validation", config.seed
            )
        return {"score": found.score, **found.metrics}

    def revalidate(self) -> Outcome | None:
        config, seed = self._config, revalidation_seed(self._config.seed)
        if self._env:
            return evaluation.rollouts(
                self.policy, self._env, "validation", 2 * config.eval_episodes, seed
            )
        return evaluation.action_error(self.policy, self._corpus.validation, "validation", seed)

    def test(self, folder: Path) -> Outcome:
        policy, config = self.policy, self._config
        if not self._env:
            return evaluation.action_error(policy, self._corpus.test, "test", config.seed)
        count = config.test_episodes
        return evaluation.rollouts(policy, self._env, "test", count, config.seed, config.video)


def evaluate_saved(
    saved: SavedPolicy, *, episodes: int | None, seed: int | None, video: bool
) -> Outcome:
    """With an environment, roll out. Without, measure the error on the held-out episodes."""
    config = saved.config
    saved.module.requires_grad_(False)  # Like the run's EMA, or torch would round differently.
    seed = config.seed if seed is None else seed
    if env := maker_for(config):
        with env.make() as sample:
            fit_to_env(saved.module, sample)
        count = episodes or config.test_episodes
        return evaluation.rollouts(saved.module, env, "test", count, seed, video)
    corpus = load_corpus(config, None)
    check_data(saved, datasets.fingerprint([corpus], corpus.inputs, from_files=bool(config.data)))
    return evaluation.action_error(saved.module, corpus.test[:episodes], "test", seed)
