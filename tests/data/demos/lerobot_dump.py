"""python lerobot_dump.py FOLDER OUT: what lerobot finds in a data set, as OUT.npz and OUT.json.

It runs in an environment of lerobot's own.
"""

import json
import sys
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.utils.feature_utils import dataset_to_policy_features

folder, out = sys.argv[1:]
dataset = LeRobotDataset("local/set", root=folder, video_backend="pyav")
frames = [dataset[number] for number in range(len(dataset))]
np.savez(out, **{key: np.stack([np.asarray(frame[key]) for frame in frames]) for key in frames[0]})

ahead = {"action": [step / dataset.fps for step in range(3)]}
second = LeRobotDataset(
    "local/set", root=folder, episodes=[1], delta_timestamps=ahead, video_backend="pyav"
)
meta = {
    "names": dataset.meta.names,
    "stats": dataset.meta.stats,
    "policy_features": list(dataset_to_policy_features(dataset.features)),
    "chunk": second[1]["action"].ravel(),
}
Path(f"{out}.json").write_text(json.dumps(meta, default=lambda array: array.tolist()))
