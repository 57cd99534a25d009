"""A policy's score in its environment, or else its error on demonstrations that it never saw."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean

import gymnasium as gym
import numpy as np

from deadreckon import stats
from deadreckon.agents.cloning.policy import ChunkPolicy
from deadreckon.data.demos import Episode
from deadreckon.envs.episodes import Split
from deadreckon.envs.making import EnvMaker
from deadreckon.imitation import datasets
from deadreckon.imitation.examples import Examples
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import generator
from deadreckon.train.episodes import record_video, run_episodes
from deadreckon.train.trainer import Outcome

_WINDOWS = {"validation": 256, "test": 2_048}
_BATCH = 64
_COPIES = 10  # Simulators are heavy.


def rollouts(
    policy: ChunkPolicy, env: EnvMaker, split: Split, count: int, seed: int, video: bool = False
) -> Outcome:
    """The score is what the metadata "score" names, or else success, or else the return."""
    limit = policy.config.episode_limit
    with env.make() as sample:
        by_best_reward = sample.metadata.get("score") == "best_reward"
    found = run_episodes(policy, env, count, split=split, seed=seed, limit=limit, copies=_COPIES)
    wins, over = int(found.successes.sum()), f"over {count} episode{'s' * (count > 1)}"
    metrics = {"mean_return": found.returns.mean(), "mean_length": found.lengths.mean()}
    metrics |= {"success_rate": wins / count} if found.reports_success else {}
    media = {"episode": partial(record_video, policy, env, seed=seed, limit=limit)} if video else {}
    outcome = partial(Outcome, metrics={k: float(v) for k, v in metrics.items()}, media=media)
    if found.reports_success and not by_best_reward:
        return outcome(wins / count, stats.success_interval(wins, count), f"success rate {over}")
    scores, name = (
        (found.best_rewards, "best reward") if by_best_reward else (found.returns, "return")
    )
    interval = stats.mean_interval(scores) if count > 1 else None
    return outcome(float(scores.mean()), interval, f"mean {name} {over}")


def action_error(
    policy: ChunkPolicy, episodes: Sequence[Episode], split: Split, seed: int
) -> Outcome:
    """The mean squared error of whole chunks, in the actions' own units, beside a baseline.

    For discrete actions, it is the share that are wrong.
    """
    config, chunks, rng = policy.config, policy.chunks, generator(seed, "errors")
    errors: list[np.ndarray] = []
    for episode in episodes:
        examples = Examples(
            policy, [episode], policy.sized, history=config.history, chunk=config.chunk
        )
        whole = max(1, len(episode) - config.chunk + 1)
        steps = np.arange(0, whole, -(-whole // max(1, _WINDOWS[split] // len(episodes))))
        gaps = []
        for start in range(0, len(steps), _BATCH):
            batch = examples[steps[start : start + _BATCH]]
            observation, number, _ = nested.to_device(batch, policy.device)
            predicted = policy.predict(batch.observation, policy.instructions.table[number], rng)
            usual = chunks.decode(0 * chunks.centre, policy.newest_state(observation))
            answers = chunks.as_actions(np.stack([predicted, usual.numpy(force=True)]))
            gaps.append(answers - batch.actions.reshape(answers.shape[1:]).astype(float))
        # A chunk that is longer than its episode ends in padding.
        gap = np.concatenate(gaps, axis=1)[:, :, : len(episode)].reshape(2, -1)
        errors.append(
            (gap != 0 if isinstance(policy.actions, gym.spaces.Discrete) else gap**2).mean(1)
        )
    ours, baseline = np.transpose(errors).tolist()
    measure = f"action error over {len(ours)} unseen episode{'s' * (len(ours) > 1)}"
    metrics = {"error_of_the_mean_chunk": fmean(baseline)}
    return Outcome(fmean(ours), datasets.error_interval(ours), measure, metrics)
