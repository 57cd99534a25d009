"""A run of video-action diffusion: train, then score in the environment and on held-out data."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from deadreckon import stats
from deadreckon.agents.video_action import evaluation
from deadreckon.agents.video_action.agent import VideoAction
from deadreckon.agents.video_action.building import build_policy, measure_motion
from deadreckon.agents.video_action.config import VideoActionConfig
from deadreckon.agents.video_action.corpus import Corpus, load_corpus
from deadreckon.agents.video_action.examples import Examples, Mixture
from deadreckon.agents.video_action.policy import WorldPolicy
from deadreckon.data.batches import Batches
from deadreckon.data.demos import Episode
from deadreckon.envs.episodes import Split
from deadreckon.envs.making import make_env
from deadreckon.errors import InputError
from deadreckon.imitation import datasets
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import ranks
from deadreckon.train.episodes import record_video, run_episodes
from deadreckon.train.fingerprint import check_data
from deadreckon.train.offline import OfflineTrainer
from deadreckon.train.trainer import Outcome, revalidation_seed
from deadreckon.types import Values

_VALIDATION_WINDOWS, _TEST_WINDOWS = 64, 1_024
_AT_ONCE = 10  # Environments that draw pictures are heavy.


class VideoActionTrainer(OfflineTrainer):
    def __init__(self, config: VideoActionConfig, device: torch.device) -> None:
        self._config, self._corpus = config, load_corpus(config)
        self.lower_is_better = not config.task  # Without an environment, the score is an error.
        policy, self.spec = build_policy(config, self._corpus)
        _check_scorable(policy, self._corpus.test)
        examples = Examples(policy, self._corpus.train, config.cache, config.disk_cache)
        fewest = config.batch_size * ranks.world_size()
        mixture = Mixture(examples, config.video_share, fewest, config.shuffle_buffer, config.seed)
        batches = Batches(
            mixture,
            config.batch_size,
            seed=config.seed,
            shuffle=not mixture.is_shuffled,
            drop_last=True,
            workers=config.workers,
            collate=mixture.collate,
            device=device,
        )
        agent = VideoAction(policy.to(device), measure_motion(policy, examples))
        data = datasets.fingerprint(
            [self._corpus], self._corpus.inputs, from_files=bool(config.data)
        )
        super().__init__(agent, batches, config.steps, data)

    def validate(self) -> Values:
        config, policy = self._config, self.policy
        found = evaluation.errors(policy, self._corpus.validation, config.seed, _VALIDATION_WINDOWS)
        means = {name: fmean(values) for name, values in found.items()}
        if config.task:
            wins = _successes(policy, config.eval_episodes, "validation", config.seed)
            return {"score": wins / config.eval_episodes, **means}
        name = _score_name(policy)
        return {"score": means[name], **means} if name in means else means

    def revalidate(self) -> Outcome | None:
        if not self._config.task:
            return None
        count, seed = 2 * self._config.eval_episodes, revalidation_seed(self._config.seed)
        wins = _successes(self.policy, count, "validation", seed)
        return Outcome(wins / count, stats.success_interval(wins, count), "success rate")

    def test(self, folder: Path) -> Outcome:
        return _evaluate(self.policy, self._corpus, None, self._config.seed, self._config.video)


def evaluate_saved(
    saved: SavedPolicy, *, episodes: int | None, seed: int | None, video: bool
) -> Outcome:
    """With an environment, roll out, which needs no data. Without, measure the held-out errors."""
    config, corpus = saved.config, None
    saved.module.requires_grad_(False)  # Like the run's EMA, or torch would round differently.
    if config.task:
        if not saved.module.acts:
            raise InputError(
                f"This model saw only video, so it cannot act in {config.task}. Fine-tune it on "
                "demonstrations with --pretrained."
            )
        with make_env(config.task) as env:
            saved.module.orient_to(env)
    else:
        corpus = load_corpus(config)
        check_data(
            saved, datasets.fingerprint([corpus], corpus.inputs, from_files=bool(config.data))
        )
    return _evaluate(saved.module, corpus, episodes, config.seed if seed is None else seed, video)


def _evaluate(
    policy: WorldPolicy, corpus: Corpus | None, episodes: int | None, seed: int, video: bool
) -> Outcome:
    config, test = policy.config, corpus.test[:episodes] if corpus else []
    _check_scorable(policy, test)
    found = evaluation.errors(policy, test, seed, _TEST_WINDOWS) if test else {}
    errors: dict[str, dict[str, float]] = defaultdict(dict)
    for name, values in found.items():
        kind, _, use = name.partition("/")
        errors[kind][use] = fmean(values)
    metrics = {**errors, "parameters": sum(p.numel() for p in policy.network.parameters())}
    media: dict[str, object] = {}
    if video and test:
        media["predictions"] = partial(evaluation.prediction_video, policy, test[0], seed)
    if config.task:
        count = episodes or config.test_episodes
        wins, limit = _successes(policy, count, "test", seed), config.episode_limit
        if video:
            media["episode"] = partial(record_video, policy, config.task, seed=seed, limit=limit)
        measure = f"success rate over {_episodes(count)}"
        return Outcome(wins / count, stats.success_interval(wins, count), measure, metrics, media)
    values = found[_score_name(policy)]
    measure = f"{'action' if policy.acts else 'frame'} error over {_episodes(len(values))}"
    return Outcome(fmean(values), datasets.error_interval(values), measure, metrics, media)


def _check_scorable(policy: WorldPolicy, test: Sequence[Episode]) -> None:
    if not policy.acts and all(len(episode) <= policy.config.chunk for episode in test):
        raise InputError(f"The held-out videos end within a chunk of {policy.config.chunk} steps.")


def _successes(policy: WorldPolicy, count: int, split: Split, seed: int) -> int:
    env, limit = policy.config.subject, policy.config.episode_limit
    found = run_episodes(policy, env, count, split=split, seed=seed, limit=limit, copies=_AT_ONCE)
    if not found.reports_success:
        warnings.warn(
            f"{env} gives no info['success'] or info['is_success'], so every episode counts as a "
            "failure. Have its step return one of them.",
            stacklevel=1,
        )
    return int(found.successes.sum())


def _score_name(policy: WorldPolicy) -> str:
    return "action_error/policy" if policy.acts else "frame_error/video_prediction"


def _episodes(count: int) -> str:
    return f"{count} unseen episode{'s' * (count > 1)}"
