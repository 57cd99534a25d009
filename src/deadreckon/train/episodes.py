"""Playing whole episodes that training never saw, for a score or a video."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import PIL.Image
import torch

from deadreckon.arrays import host
from deadreckon.envs.episodes import Split
from deadreckon.envs.making import EnvSource
from deadreckon.envs.simulator import attribute, copies_in
from deadreckon.envs.vector import Envs
from deadreckon.run.media import Video
from deadreckon.runtime import nested
from deadreckon.runtime.draws import per_row
from deadreckon.runtime.seeds import generator, preserve_rng, seed_all
from deadreckon.train.collector import Collector
from deadreckon.viz.frames import to_rgb

_USUAL_LIMIT, _FAR_LIMIT = 10_000, 100_000
_MOST_FRAMES, _LARGEST_SIDE, _SMALLEST_SIDE = 1_000, 400, 120


@dataclass(frozen=True)
class Played:
    """One entry for each episode."""

    starts: np.ndarray  # A hash of the first observation.
    returns: np.ndarray
    best_rewards: np.ndarray
    lengths: np.ndarray
    successes: np.ndarray  # What info["success"] or info["is_success"] said last.
    says: np.ndarray  # Whether an info had one of those two.
    cut: np.ndarray  # Whether the limit ended it.
    info: dict[str, np.ndarray]  # The sum of each of `log_info`, or NaN if no info had it.
    scored_by: str | None = None  # What the environment's metadata "score" names.

    @property
    def reports_success(self) -> bool:
        return bool(self.says.any())


def run_episodes(
    policy: Any,
    env: EnvSource | Envs,
    episodes: int,
    *,
    split: Split,
    seed: int,
    limit: int | None = None,
    workers: int = 0,
    copies: int = 50,
    sample: bool = False,
    log_info: Sequence[str] = (),
    before: Callable[[range], None] | None = None,
) -> Played:
    """Play `episodes` episodes, `copies` at a time. (split, seed, number) decides each one.

    Every row of a batched simulator plays equally many, so that no task is left out. That may make
    more than `episodes`.

    Without a `limit`, an episode runs to the environment's own. If none is declared, it is cut
    after 10,000 steps, unless a trial shows that test episodes end by themselves within 100,000.

    `env` may be open already. `before` is called with the numbers of the episodes to come.
    """
    with _opened(env, min(episodes, copies), split, seed, workers) as envs:

        def play(numbers: range, most: int) -> Played:
            if before:
                before(numbers)
            return _play(policy, envs, split, seed, sample, log_info, numbers, most)

        total = -(-episodes // len(envs)) * len(envs) if envs.is_batched else episodes
        rounds = [range(total)[first : first + len(envs)] for first in range(0, total, len(envs))]
        declared = envs.inspect(declared_limit)
        most = limit or max(declared or 0, _USUAL_LIMIT)
        found = nested.concatenate([play(numbers, most) for numbers in rounds])
        if found.cut.any() and split == "test" and not (limit or declared):
            first = int(found.cut.argmax())
            trial = rounds[first // len(envs)] if envs.is_batched else range(first, first + 1)
            if not play(trial, _FAR_LIMIT).cut[first - trial.start]:
                found = nested.concatenate([play(numbers, _FAR_LIMIT) for numbers in rounds])
        return replace(found, scored_by=envs.inspect(partial(_metadata, "score")))


def record_video(
    policy: Any,
    env: EnvSource,
    *,
    seed: int,
    limit: int | None = None,
    workers: int = 0,
    sample: bool = False,
    fps: float | None = None,
) -> Video:
    """An episode from the first test start, at about `fps` at most. Raises if it cannot draw."""
    frames: list[np.ndarray] = []
    with _opened(env, 1, "test", seed, workers, render=True) as envs:
        rate, steps = float(envs.inspect(partial(_metadata, "render_fps")) or 30), itertools.count()
        stride = max(1, round(rate / fps)) if fps else 1

        def capture(over: np.ndarray) -> None:
            if not (over[0] or next(steps) % stride):
                frames.append(_fit_to_watch(envs.frame(), *frames[:1]))

        most = min(limit or _MOST_FRAMES, _MOST_FRAMES)
        _play(policy, envs, "test", seed, sample, (), range(len(envs)), most, capture)
        return Video(frames, rate / stride)


@contextlib.contextmanager
def _opened(
    env: EnvSource | Envs,
    count: int,
    split: Split,
    seed: int,
    workers: int = 0,
    render: bool = False,
) -> Iterator[Envs]:
    with preserve_rng():
        seed_all(seed)  # A constructor that draws from the global streams makes the same each time.
        if isinstance(env, Envs):
            yield env
            return
        with Envs(env, count, seed=seed, workers=workers, split=split, render=render) as envs:
            yield envs


def _play(
    policy: Any,
    envs: Envs,
    split: Split,
    seed: int,
    sample: bool,
    log_info: Sequence[str],
    numbers: range,
    limit: int,
    before_step: Callable[[np.ndarray], None] | None = None,
) -> Played:
    """The episodes of these `numbers`, side by side."""
    envs.begin(numbers)
    first = [*map(host, nested.leaves(envs.timestep.observation))]
    starts = [hash(tuple(leaf[row].tobytes() for leaf in first)) for row in range(len(numbers))]
    # A batched simulator's rows are always played together, so they can share a stream.
    rng = generator(seed, "play", split, numbers.start)
    streams = (
        rng if envs.is_batched else per_row([generator(seed, "play", split, n) for n in numbers])
    )
    act = partial(policy.act, sample=True) if sample else policy.act
    collector = Collector(envs, act, streams, getattr(policy, "device", _CPU), log_info)
    best_rewards, over = np.full(len(numbers), -np.inf), np.zeros(len(numbers), bool)
    for _ in range(limit):
        if before_step:
            before_step(over)
        rows = np.array(envs.rows) if not envs.is_batched else np.s_[:]
        step, _ = collector.step()
        reward = np.where(over[rows], -np.inf, host(step.reward))
        best_rewards[rows] = np.maximum(best_rewards[rows], reward)
        if step.finished:
            over[np.arange(len(over))[rows][step.finished]] = True
            if over.all():
                break
    scores, lengths, successes = zip(*envs.progress()[: len(numbers)], strict=True)
    sums = {
        name: each[: len(numbers)] * (1 if name in collector.found_info else np.nan)
        for name, each in collector.episode_sums.items()
    }
    said = np.array([success is not None for success in successes])
    return Played(
        np.array(starts),
        np.array(scores),
        best_rewards,
        np.array(lengths),
        np.array(successes, bool),
        said,
        ~over,
        sums,
    )


_CPU = torch.device("cpu")


def declared_limit(env: gym.Env) -> int | None:
    """The longest, where the rows have different ones."""
    limits = []
    for each in copies_in(env) or [env]:
        names = "_max_episode_steps", "max_episode_steps", "max_episode_length"
        limits += [attribute(each, name) for name in names]
        limits.append(getattr(getattr(each, "spec", None), "max_episode_steps", None))
    return max(
        (int(limit) for limit in limits if isinstance(limit, int | np.integer)), default=None
    )


def _metadata(name: str, env: gym.Env) -> Any:
    return (attribute(env, "metadata") or {}).get(name)


def _fit_to_watch(frame: Any, first: np.ndarray | None = None) -> np.ndarray:
    """Of a size that is cheap to keep and large enough to see, which the `first` frame sets."""
    image = PIL.Image.fromarray(to_rgb([frame])[0])
    side = max(image.size)
    zoom, small = max(1, _SMALLEST_SIDE // side), image.reduce(-(-side // _LARGEST_SIDE))
    size = (zoom * small.width, zoom * small.height) if first is None else first.shape[1::-1]
    return np.asarray(small.resize(size, PIL.Image.Resampling.NEAREST))
