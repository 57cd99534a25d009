"""The four uses on episodes that training never saw, each beside a baseline."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from deadreckon import viz
from deadreckon.agents.video_action.examples import Example, Examples
from deadreckon.agents.video_action.policy import WorldPolicy
from deadreckon.data import demos
from deadreckon.run.media import Video
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import generator

_BATCH = 32
_VIDEO_STEPS, _VIDEO_SIDE = 200, 128


def errors(
    policy: WorldPolicy, episodes: Sequence[demos.Episode], seed: int, windows: int
) -> dict[str, list[float]]:
    """Mean squared errors by name, one for each episode, from about `windows` windows in all.

    Actions are in the data's own units, and pixels run from 0 to 1.
    """
    examples, rng = Examples(policy, episodes, policy.config.cache), generator(seed, "errors")
    # Shuffled, because wrong_actions gives each window the actions of its neighbour in the batch.
    chosen = rng.permutation(_whole(examples.windows.starts, policy.config.chunk))[:windows]
    episode_of = np.searchsorted(examples.windows.starts, chosen, side="right") - 1
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((2, len(episodes))))
    for part in np.array_split(np.arange(len(chosen)), -(-len(chosen) // _BATCH)):
        for name, error, known in _compare(policy, examples[chosen[part]], rng):
            for total, values in zip(sums[name], (error * known, known), strict=True):
                np.add.at(total, episode_of[part], values.sum(1))
    return {
        name: (total[count > 0] / count[count > 0]).tolist()
        for name, (total, count) in sums.items()
        if count.any()
    }


def _whole(starts: np.ndarray, chunk: int) -> np.ndarray:
    """The windows that end within their episode, or the first of one too short for any."""
    pairs = itertools.pairwise(starts)
    return np.concatenate([np.arange(start, max(start + 1, stop - chunk)) for start, stop in pairs])


def _compare(
    policy: WorldPolicy, example: Example[np.ndarray], rng: np.random.Generator
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """A name, errors [B, chunk or cameras], and which of those count."""
    present = example.present
    frames = {
        "video_prediction": policy.sample("frame", present, rng),
        "last_frame": {name: present.observation[name][:, -1] for name in policy.images},
    }
    actions = {}
    if policy.acts:
        frames["forward_dynamics"] = policy.sample("frame", present, rng, example.actions)
        wrong = np.roll(example.actions, 1, 0)
        frames["wrong_actions"] = policy.sample("frame", present, rng, wrong)
        actions["policy"] = policy.sample("actions", present, rng)
        actions["inverse_dynamics"] = policy.sample("actions", present, rng, example.future)
        actions["mean_action"] = nested.to_numpy(policy.action_normaliser.centre)
        if policy.anchor:
            actions["held_state"] = present.observation[policy.anchor][:, -1:]
    for name, chunk in actions.items():
        squares = np.square(chunk - example.actions).reshape(*example.has_action.shape, -1)
        yield f"action_error/{name}", squares.mean(2), example.has_action
    for name, frame in frames.items():
        gaps = (frame[camera] / 255 - example.future[camera] / 255 for camera in policy.images)
        means = np.stack([np.square(gap).mean((1, 2, 3)) for gap in gaps], axis=1)
        yield f"frame_error/{name}", means, example.has_future


def prediction_video(policy: WorldPolicy, episode: demos.Episode, seed: int) -> Video:
    """For each camera a row: the true future, video prediction, and forward dynamics."""
    examples, rng = Examples(policy, [episode], cache=0), generator(seed, "film")
    steps = np.arange(max(1, len(episode) - policy.config.chunk))[:_VIDEO_STEPS]
    parts = []
    for start in steps[::_BATCH]:
        example = examples[steps[start : start + _BATCH]]
        given = [None, example.actions] if policy.acts else [None]
        predicted = [policy.sample("frame", example.present, rng, actions) for actions in given]
        parts.append([example.future, *predicted])
    columns, zoom = (
        nested.concatenate(parts),
        max(1, _VIDEO_SIDE // policy.config.model.shape.image_size),
    )
    clips = [c[name].repeat(zoom, 1).repeat(zoom, 2) for name in policy.images for c in columns]
    return Video(viz.video_grid(clips, columns=len(columns)), episode.fps or 10)
