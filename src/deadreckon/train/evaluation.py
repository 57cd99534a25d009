"""Playing episodes that training never saw, and filming one of them."""

import contextlib
import dataclasses
import logging
from typing import Any

import gymnasium as gym
import numpy as np
import PIL.Image

from deadreckon.envs.batch import situation_of
from deadreckon.envs.episodes import Episodes, Split
from deadreckon.envs.making import EnvSource, make_env
from deadreckon.run.media import Video
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import generator
from deadreckon.stats import mean_interval
from deadreckon.train.protocols import Outcome, Policy
from deadreckon.viz.frames import to_rgb

_AT_ONCE = 50
_VIDEO_FRAMES, _VIDEO_SIDE = 1_000, 400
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
    instruction: str | None = None,
) -> Played:
    """Play `episodes` whole episodes, many at a time. (split, seed, number) decides each start."""
    zeros = np.zeros(episodes)
    played = Played(zeros, zeros.astype(int), zeros.astype(bool), zeros.astype(bool))
    rng, camera = generator(seed, "play", split), _Camera() if video else None
    with contextlib.ExitStack() as closing:
        envs = [
            closing.enter_context(make_env(env, render=video and index == 0))
            for index in range(min(episodes, _AT_ONCE))
        ]
        for first in range(0, episodes, len(envs)):
            numbers = range(first, min(first + len(envs), episodes))
            running = {n: Episodes(envs[n - first], split, (seed, n)) for n in numbers}
            memory = None
            while running:
                if camera and 0 in running:
                    camera.capture(envs[0])
                situation = situation_of(list(running.values()))
                if instruction is not None:
                    situation = dataclasses.replace(
                        situation, instruction=[instruction] * len(running)
                    )
                action, memory = policy.act(situation, memory, rng)
                going_on = [
                    _step(episode, nested.take(action, index), played, number, limit)
                    for index, (number, episode) in enumerate(running.items())
                ]
                running = dict(
                    item for item, on in zip(running.items(), going_on, strict=True) if on
                )
                memory = nested.take(memory, np.flatnonzero(going_on))
        played.video = camera.video(envs[0]) if camera else None
    return played


def _step(episode: Episodes, action: Any, played: Played, number: int, limit: int) -> bool:
    """Take a step, keep the tally, and return whether the episode goes on."""
    result = episode.step(action)
    if episode.info.get("success") or episode.info.get("is_success"):
        played.successes[number] = True
    ended = result.terminated or result.truncated
    if not ended and episode.length < limit:
        return True
    played.returns[number], played.lengths[number] = episode.score, episode.length
    played.cut[number] = not ended
    return False


class _Camera:
    """Keeps small frames, and gives up if the environment cannot draw."""

    def __init__(self) -> None:
        self._frames: list[np.ndarray] | None = []

    def capture(self, env: gym.Env) -> None:
        if self._frames is None or len(self._frames) >= _VIDEO_FRAMES:
            return
        try:
            if env.render_mode != "rgb_array":
                raise ValueError("it has no 'rgb_array' render mode")
            image = PIL.Image.fromarray(to_rgb([env.render()])[0])
            self._frames.append(np.asarray(image.reduce(-(-max(image.size) // _VIDEO_SIDE))))
        except Exception as error:
            _log.warning("No video: the environment cannot render (%s).", error)
            self._frames = None

    def video(self, env: gym.Env) -> Video | None:
        fps = env.metadata.get("render_fps") or 30
        return Video(np.stack(self._frames), fps) if self._frames else None
