"""Demonstrations and videos whose frames follow from their actions, for video-action."""

import numpy as np

import deadreckon as dr


def sliding(rng, length=8, size=(16, 16), channels=3, camera="front", speed=None):
    """A bright bar, which each action lengthens or shortens by a sixteenth of the picture."""
    action = np.full((length, 1), speed or rng.choice([-1, 1]), np.float32)
    end = rng.integers(7, 10) - 3 * action[:, 0] + np.arange(length) * action[:, 0]
    lit = np.arange(size[1]) * 16 // size[1] < end[:, None]
    frames = np.broadcast_to(lit[:, None, :, None], (length, *size, channels)) * np.uint8(255)
    return {camera: frames, "action": action}


def write(path, count=6, fps=None, more=lambda number: {}, **options):
    rng = np.random.default_rng(0)
    episodes = [sliding(rng, **options) for _ in range(count)]
    for number, episode in enumerate(episodes):
        episode[options.get("camera", "front")][0, -1, -1, 0] = number  # No two are copies.
        episode |= more(number)
    dr.demos.write(path, episodes, fps=fps, overwrite=True)
    return path


def write_videos(folder, count=3, fps=10):
    rng = np.random.default_rng(1)
    for number in range(count):
        dr.viz.write_video(f"{folder}/{number}.mp4", sliding(rng, size=(32, 32))["front"], fps=fps)
    return folder
