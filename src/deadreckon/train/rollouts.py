"""Running a policy through whole episodes that training never saw."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import numpy as np

from deadreckon.envs.batch import timestep_of
from deadreckon.envs.episodes import Episodes, Split, Status, open_episodes
from deadreckon.envs.making import EnvSource, maker_of
from deadreckon.envs.pool import Pool
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.seeds import generator
from deadreckon.train.protocols import Policy


@dataclass(frozen=True)
class Rollouts:
    """One entry for each episode."""

    returns: np.ndarray
    best_rewards: np.ndarray
    lengths: np.ndarray
    successes: np.ndarray  # Whether info["success"] or info["is_success"] was ever set.
    cut: np.ndarray  # Whether the limit ended it.
    reports_success: bool  # Whether any info had one of those two.


def run_episodes(
    policy: Policy,
    env: EnvSource,
    episodes: int,
    *,
    split: Split,
    seed: int,
    limit: int,
    workers: int = 0,
    copies: int = 50,
    camera: Callable[[Pool], None] | None = None,
) -> Rollouts:
    """Run `episodes` episodes, `copies` at a time. (split, seed, number) decides each start.

    With a `camera`, the environments can render, and it is called before each step.
    """
    rng, copies = generator(seed, "play", split), min(episodes, copies)
    opener = partial(open_episodes, maker_of(env), split, render=camera is not None)
    last: dict[int, tuple[Status, bool]] = {}
    best_rewards = np.full(episodes, -np.inf)
    makers = [partial(opener, (seed, index), index=index) for index in range(copies)]
    with Pool(makers, workers, (seed,)) as pool:
        for first in range(0, episodes, copies):
            keys = {index: (seed, first + index) for index in range(min(copies, episodes - first))}
            if first:
                pool.call(Episodes.begin, {index: (key,) for index, key in keys.items()})
            running, memory = pool.call(attrgetter("status"), dict.fromkeys(keys, ())), None
            while running:
                if camera:
                    camera(pool)
                action, memory = policy.act(timestep_of([*running.values()]), memory, rng)
                actions = {index: (nested.take(action, i),) for i, index in enumerate(running)}
                steps, running = pool.call(_step, actions), {}
                for index, (status, reward, ended) in steps.items():
                    best_rewards[first + index] = max(best_rewards[first + index], reward)
                    last[first + index] = status, ended
                    if not ended and status.length < limit:
                        running[index] = status
                if len(running) < len(steps):
                    memory = nested.take(memory, np.flatnonzero([i in running for i in steps]))
    return Rollouts(
        returns=np.array([status.score for status, _ in last.values()]),
        best_rewards=best_rewards,
        lengths=np.array([status.length for status, _ in last.values()]),
        successes=np.array([bool(status.success) for status, _ in last.values()]),
        cut=np.array([not ended for _, ended in last.values()]),
        reports_success=any(status.success is not None for status, _ in last.values()),
    )


def _step(episodes: Episodes, action: Nested) -> tuple[Status, float, bool]:
    result = episodes.step(action)
    return episodes.status, result.reward, result.terminated or result.truncated
