"""Small data sets, and tasks whose experts are a line long.

Use the tasks as "support.demonstrations:NAME-v0".
"""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import av
import gymnasium as gym
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from gymnasium import spaces

from deadreckon.data import demos
from deadreckon.envs.experts import expert_of, record

SAMPLES = Path(__file__).parents[1] / "data" / "demos" / "samples"


def sample(name):
    """A copy, to damage, of a data set that its format's own library wrote."""
    return Path(shutil.copytree(SAMPLES / name, name))


def robomimic(path, lengths=(4, 6, 5), first=0, **attributes):
    """At step t of demo e the state is (e, t), the action (t, -e), and the top row of pixels t."""
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs.update(total=sum(lengths), **attributes)
        for number, length in enumerate(lengths, first):
            steps, demo = np.arange(length), data.create_group(f"demo_{number}")
            frames = np.zeros((length, 16, 20, 3), np.uint8)
            frames[:, 0] = steps[:, None, None]
            demo["obs/state"] = np.stack([steps * 0.0 + number, steps], axis=1)
            demo["obs/front"], demo["next_obs/front"] = frames, frames
            demo["actions"] = np.stack([steps, steps * 0.0 - number], axis=1)
            demo["states"], demo["rewards"] = np.zeros((length, 9)), np.zeros(length)
    return Path(path)


def libero(path, instruction):
    problem = json.dumps({"language_instruction": instruction})
    return robomimic(path, problem_info=problem, macros_image_convention="opengl")


def lerobot(folder, episodes, cameras=None, tasks=("wipe the tray",)):
    """LeRobot 2.1 at 10 steps a second, from a dict of columns for each episode.

    The video of the camera C is to be written to FOLDER/C-N.mp4.
    """
    for name in "meta", "data/chunk-000":
        Path(folder, name).mkdir(parents=True)
    for number, columns in enumerate(episodes):
        steps = np.arange(len(next(iter(columns.values()))))
        zeros = np.zeros_like(steps)
        counters = {"frame_index": steps, "episode_index": zeros + number, "task_index": zeros}
        table = {**counters, "timestamp": steps / 10, **columns}
        table = pa.table({key: np.asarray(values).tolist() for key, values in table.items()})
        pq.write_table(table, f"{folder}/data/chunk-000/episode_{number:06d}.parquet")
    features = {key: {"dtype": "float64"} for key in episodes[0]}
    features |= {key: {"dtype": "video", "info": info} for key, info in (cameras or {}).items()}
    info = {"codebase_version": "v2.1", "fps": 10, "features": features}
    info["video_path"] = "{video_key}-{episode_index}.mp4"
    Path(folder, "meta/info.json").write_text(json.dumps(info))
    lines = (json.dumps({"task_index": n, "task": text}) for n, text in enumerate(tasks))
    Path(folder, "meta/tasks.jsonl").write_text("\n".join(lines))
    return Path(folder)


def encode(path, frames, codec="libx264", *, rate=10, times=None, pixels="yuv420p", **options):
    """A video of RGB arrays or of PyAV's frames, evenly spaced or at `times`."""
    quiet = "log-level=none:pools=none:frame-threads=1:" + options.pop("x265", "")
    options |= {"x265-params": quiet} if codec == "libx265" else {"threads": "1"}
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate=rate, options=options)
        if times is not None:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        for number, frame in enumerate(frames):
            if isinstance(frame, np.ndarray):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")
            if not number:
                stream.height, stream.width, stream.pix_fmt = frame.height, frame.width, pixels
            if times is not None:
                frame.pts, frame.time_base = round(times[number] * 1000), Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return Path(path)


def shown(name, episodes=20):
    """Record a task's expert, and return the file and the task's id."""
    path, env_id = Path(f"{name}.hdf5"), f"{__name__}:{name}-v0"
    with gym.make(env_id) as env:
        demos.write(path, record(env, expert_of(env, name), episodes, seed=0), overwrite=True)
    return path, env_id


class Reach(gym.Env):
    """Move a point to a corner that only the instruction names."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    observation_space = spaces.Box(-9, 9, (2,))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, goal, instruction, render_mode=None):
        self.goal, self.instruction, self.render_mode = np.float32(goal), instruction, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.point, {"instruction": self.instruction}

    def step(self, action):
        self.point = self.point + np.float32(action) / 2
        success = bool(np.abs(self.point - self.goal).max() < 0.6)
        return self.point, 0.0, success, False, {"success": success}

    def expert_action(self):
        return np.clip(self.goal - self.point, -1, 1)

    def render(self):
        return np.full((20, 20, 3), 100 + 10 * self.point[0], np.uint8)


class Recall(gym.Env):
    """Name, at the third step, which of four corners was lit at the first. Chance is 1 in 4."""

    action_space = spaces.Discrete(4, start=1)

    def __init__(self, pixels=False):
        self.pixels = pixels
        picture = spaces.Box(0, 255, (24, 24, 3), np.uint8)
        self.observation_space = spaces.Dict(seen=picture if pixels else spaces.Box(0, 1, (4,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.corner, self.wait = int(self.np_random.integers(4)), 0 if self.pixels else 2
        lit = np.eye(4, dtype=np.float32)[self.corner]
        if self.pixels:
            noise = self.np_random.integers(100, size=(24, 24, 3))
            lit = (np.kron(lit.reshape(2, 2), np.full((12, 12), 150))[..., None] + noise).astype(
                "u1"
            )
        return {"seen": lit}, {}

    def step(self, action):
        ended, self.wait = self.wait == 0, self.wait - 1
        dark = np.zeros_like(self.observation_space["seen"].low)
        return {"seen": dark}, 0.0, ended, False, {"success": ended and action == self.corner + 1}

    def expert_action(self):
        return self.corner + 1


for _name, _goal in {"Left": (-2, 1), "Right": (2, 1), "Down": (0, -2)}.items():
    _options = {"goal": _goal, "instruction": f"go {_name.lower()}"}
    gym.register(f"{_name}-v0", Reach, max_episode_steps=12, kwargs=_options)
gym.register("Recall-v0", Recall)
gym.register("Look-v0", Recall, kwargs={"pixels": True})
