"""Playing episodes that training never saw, and filming one of them."""

import dataclasses
import logging
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import PIL.Image

from deadreckon.envs.batch import timestep_of
from deadreckon.envs.episodes import Episodes, Moment, Split, open_episodes
from deadreckon.envs.experts import succeeded
from deadreckon.envs.making import EnvSource
from deadreckon.envs.pool import Pool
from deadreckon.run.media import Video
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import generator
from deadreckon.stats import mean_interval
from deadreckon.train.protocols import Outcome, Policy
from deadreckon.viz.frames import to_rgb

_VIDEO_FRAMES, _VIDEO_SIDE, _SMALLEST_SIDE = 1_000, 400, 120
_log = logging.getLogger("deadreckon")


@dataclasses.dataclass
class Played:
    """One entry for each episode."""

    returns: np.ndarray
    lengths: np.ndarray
    successes: np.ndarray  # Whether info["success"] or info["is_success"] was ever set.
    cut: np.ndarray  # Whether the limit ended it.
    video: Video | None = None  # Of the first.

    def outcome(self) -> Outcome:
        """The mean return, as a score."""
        count = len(self.returns)
        metrics = {"episodes": count, "mean_length": float(self.lengths.mean())}
        return Outcome(
            score=float(self.returns.mean()),
            interval=mean_interval(self.returns) if count > 1 else None,
            measure=f"mean return over {count} episode{'s' * (count > 1)}",
            metrics={**metrics, "episodes_cut": int(self.cut.sum())},
            media={} if self.video is None else {"episode": self.video},
        )


def play(
    policy: Policy,
    env: EnvSource,
    episodes: int,
    *,
    split: Split,
    seed: int,
    limit: int,
    video: bool = False,
    workers: int = 0,
    at_once: int = 50,
) -> Played:
    """Play `episodes` whole episodes, many at a time. (split, seed, number) decides each start."""
    zeros = np.zeros(episodes)
    played = Played(zeros, zeros.astype(int), zeros.astype(bool), zeros.astype(bool))
    rng, seats = generator(seed, "play", split), min(episodes, at_once)
    makers = [partial(open_episodes, env, split, (seed, n), video and n == 0) for n in range(seats)]
    with Pool(makers, workers, (seed,)) as pool:
        camera = _Camera(pool) if video else None
        for first in range(0, episodes, seats):
            keys = {seat: (seed, first + seat) for seat in range(min(seats, episodes - first))}
            if first:
                pool.call(Episodes.begin, {seat: (key,) for seat, key in keys.items()})
            running, memory = pool.call(attrgetter("moment"), dict.fromkeys(keys, ())), None
            while running:
                if camera and first == 0 and 0 in running:
                    camera.capture()
                action, memory = policy.act(timestep_of([*running.values()]), memory, rng)
                actions = {seat: (nested.take(action, i),) for i, seat in enumerate(running)}
                steps, running = pool.call(_step, actions), {}
                for seat, (moment, score, success, ended) in steps.items():
                    number = first + seat
                    played.returns[number], played.lengths[number] = score, moment.length
                    played.successes[number] |= success
                    played.cut[number] = not ended
                    if not ended and moment.length < limit:
                        running[seat] = moment
                memory = nested.take(memory, np.flatnonzero([seat in running for seat in steps]))
        played.video = camera.video() if camera else None
    return played


def _step(episode: Episodes, action: Any) -> tuple[Moment, float, bool, bool]:
    """Where the episode now stands, its return so far, and whether it succeeded and ended."""
    result = episode.step(action)
    ended = result.terminated or result.truncated
    return episode.moment, episode.score, succeeded(episode.info), ended


class _Camera:
    """Films the pool's first environment, and gives up if that cannot draw."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._frames: list[np.ndarray] | None = []

    def capture(self) -> None:
        if self._frames is None or len(self._frames) >= _VIDEO_FRAMES:
            return
        frame = self._pool.call(_draw, {0: ()})[0]
        if isinstance(frame, str):
            _log.warning("No video: the environment cannot render (%s).", frame)
            self._frames = None
        else:
            self._frames.append(frame)

    def video(self) -> Video | None:
        fps = self._pool.call(attrgetter("env.metadata"), {0: ()})[0].get("render_fps") or 30
        return Video(np.stack(self._frames), fps) if self._frames else None


def _draw(episode: Episodes) -> np.ndarray | str:
    """A frame of a size that is cheap to keep and fit to watch, or why there is none."""
    if episode.env.render_mode != "rgb_array":
        return "it has no 'rgb_array' render mode"
    try:
        image = PIL.Image.fromarray(to_rgb([episode.env.render()])[0])
    except Exception as error:
        return str(error)
    side = max(image.size)
    zoom = max(1, _SMALLEST_SIDE // side)
    frame = np.asarray(image.reduce(-(-side // _VIDEO_SIDE)))
    return frame if zoom == 1 else frame.repeat(zoom, 0).repeat(zoom, 1)
