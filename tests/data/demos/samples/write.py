"""Writes a sample data set with the format's own library, which must be installed.

python write.py lerobot FOLDER    lerobot 0.3.3 wrote lerobot-2.1, and 0.4.1 wrote lerobot-3.0
python write.py minari FOLDER     minari 0.5.4 wrote minari

At step t of episode e the state is (e, t), the action is (t, -e), and the pictures are a flat
grey of 80 e + 10 t.
"""

import os
import sys
from pathlib import Path

import numpy as np

LENGTHS = 5, 7, 6
TASKS = "open the drawer", "stack the cups", "open the drawer"


def picture(episode, step):
    return np.full((32, 48, 3), 80 * episode + 10 * step, np.uint8)


def lerobot(folder):
    from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

    pair = {"dtype": "float32", "shape": (2,), "names": None}
    camera = {"shape": (32, 48, 3), "names": ["height", "width", "channels"]}
    features = {
        "observation.state": pair,
        "action": pair,
        "observation.images.front": {"dtype": "video", **camera},
        "observation.images.wrist": {"dtype": "image", **camera},
    }
    data = LeRobotDataset.create("local/sample", 30, features, folder, video_backend="pyav")
    for episode, (length, task) in enumerate(zip(LENGTHS, TASKS, strict=True)):
        for step in range(length):
            frame = {
                "observation.state": np.float32([episode, step]),
                "action": np.float32([step, -episode]),
                "observation.images.front": picture(episode, step),
                "observation.images.wrist": picture(episode, step),
            }
            if CODEBASE_VERSION == "v3.0":
                data.add_frame({**frame, "task": task})
            else:
                data.add_frame(frame, task=task)
        data.save_episode()
    if CODEBASE_VERSION == "v3.0":
        data.finalize()


def minari(folder):
    os.environ["MINARI_DATASETS_PATH"] = folder

    from gymnasium import spaces
    from minari import create_dataset_from_buffers
    from minari.data_collector import EpisodeBuffer

    pair = spaces.Box(-9, 9, (2,))
    camera = spaces.Box(0, 255, (32, 48, 3), np.uint8)
    mission = spaces.Text(20, charset="abcdefghijklmnopqrstuvwxyz ")
    buffers = [
        EpisodeBuffer(
            observations={
                "state": np.float32([[episode, step] for step in range(length + 1)]),
                "front": np.stack([picture(episode, step) for step in range(length + 1)]),
                "mission": [task] * (length + 1),
            },
            actions=np.float32([[step, -episode] for step in range(length)]),
            rewards=[0.0] * length,
            terminations=[False] * (length - 1) + [True],
            truncations=[False] * length,
        )
        for episode, (length, task) in enumerate(zip(LENGTHS, TASKS, strict=True))
    ]
    observations = spaces.Dict(state=pair, front=camera, mission=mission)
    create_dataset_from_buffers(
        "sample-v0", buffers, observation_space=observations, action_space=pair
    )


if __name__ == "__main__":
    {"lerobot": lerobot, "minari": minari}[sys.argv[1]](str(Path(sys.argv[2]).absolute()))
