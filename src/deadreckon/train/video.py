"""Recording a video of one episode, in a separate copy of the environment."""

from operator import attrgetter

import numpy as np
import PIL.Image

from deadreckon.envs.episodes import Episodes
from deadreckon.envs.making import EnvSource
from deadreckon.envs.pool import Pool
from deadreckon.errors import RunError
from deadreckon.run.media import Video
from deadreckon.train.protocols import Policy
from deadreckon.train.rollouts import run_episodes
from deadreckon.viz.frames import to_rgb

_MOST_FRAMES, _LARGEST_SIDE, _SMALLEST_SIDE = 1_000, 400, 120


def record_video(
    policy: Policy, env: EnvSource, *, seed: int, limit: int, workers: int = 0
) -> Video:
    """An episode from the first test start. Raises if the environment cannot draw."""
    frames, metadata = [], {}

    def capture(pool: Pool) -> None:
        frames.append(pool.call(_frame, {0: ()})[0])
        metadata.update(pool.call(attrgetter("env.metadata"), {0: ()})[0])

    limit = min(limit, _MOST_FRAMES)
    run_episodes(
        policy, env, 1, split="test", seed=seed, limit=limit, workers=workers, camera=capture
    )
    return Video(frames, metadata.get("render_fps") or 30)


def _frame(episodes: Episodes) -> np.ndarray:
    """A frame of a size that is cheap to keep and fit to watch."""
    if episodes.env.render_mode != "rgb_array":
        raise RunError("the environment has no 'rgb_array' render mode.")
    image = PIL.Image.fromarray(to_rgb([episodes.env.render()])[0])
    side = max(image.size)
    zoom = max(1, _SMALLEST_SIDE // side)
    frame = np.asarray(image.reduce(-(-side // _LARGEST_SIDE)))
    return frame if zoom == 1 else frame.repeat(zoom, 0).repeat(zoom, 1)
